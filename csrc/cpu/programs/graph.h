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

  explicit Graph(bool is_wide) : is_wide_(is_wide) {}

  Node input(Op op, Type type, Stage stage, Bounds bounds = {});
  Node integer(int64_t number);
  Node real(double number);
  Node load(int64_t capture, Type type, Node offset, Bounds bounds);
  void accumulate(int64_t capture, Node offset, Node term);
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
    uint8_t stage;
    bool is_real, follows_score;
  };

  Node add(Step step, bool gives_real, Bounds bounds, uint8_t stage = kPerHead);
  Node rounded(Node value, Type type);
  Node wrapped(Node value, Type type);

  bool is_wide_;
  std::vector<Step> steps_;  // With nodes in the place of registers.
  std::vector<Value> values_;
  std::map<std::tuple<Op, Type, Node, Node, Node, int64_t>, Node> known_;
};

}  // namespace sdpa::cpu
