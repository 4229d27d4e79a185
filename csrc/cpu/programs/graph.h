// The values of a routine in the making. Adding one folds it if its bounds allow, and shares it if
// it exists.
#pragma once

#include <map>
#include <tuple>

#include "cpu/programs/bounds.h"
#include "cpu/programs/routine.h"

namespace sdpa::cpu {

class Graph {
 public:
  using Node = int32_t;

  Graph(Extents extents, bool is_wide) : extents_(extents), is_wide_(is_wide) {}

  Node index(Op op);      // kBatch, kHead, kRow or kKey.
  Node per_score(Op op);  // kScore or kGrad.
  Node integer(int64_t number);
  Node real(double number);
  Node load(int64_t capture, Type type, Node offset, Bounds bounds);
  void accumulate(int64_t capture, Node offset, Node term);
  void write_memo(Node value);
  Node where(Node condition, Node if_true, Node if_false);
  Node on_integers(Op op, Node a, Node b = kNone);
  Node on_reals(Op op, Type type, Node a, Node b = kNone);
  Node cast(Node value, Type from, Type to);

  bool is(Node node, double number) const {
    return !values_[node].is_real && values_[node].bounds.is(number);
  }

  // Drops what is not needed and assigns registers. False if the lanes are too narrow for it.
  bool schedule(Node result, Routine& routine);

 private:
  struct Value {
    Bounds bounds;
    Stage stage;
    bool is_real, follows_score;
    // If it is an integer of the form origin + per_row * row + per_key * key.
    Node origin = kNone;
    int64_t per_row = 0, per_key = 0;
  };

  Node add(Step step, bool gives_real, Bounds bounds, Stage stage = kPerHead);
  Node counter(Op op, Stage stage, Bounds bounds, int64_t per_row, int64_t per_key);
  Node follow_slopes(Node result, Op op, Node a, Node b);
  Node rounded(Node value, Type type);
  Node wrapped(Node value, Type type);

  Extents extents_;
  bool is_wide_;
  std::vector<Step> steps_;  // With nodes in the place of registers.
  std::vector<Value> values_;
  std::map<std::tuple<Op, Type, Node, Node, Node, int64_t>, Node> known_;
};

}  // namespace sdpa::cpu
