// A call's score function and block mask, and each worker's means of applying them.
#pragma once

#include <atomic>
#include <optional>

#include "cpu/block_map.h"

namespace sdpa::cpu {

// Which of backward's work items would add to one element of a gradient: those of different
// sequences, of different heads, or of different parts of the rows and the keys.
struct Sharing {
  bool sequences = false, heads = false, parts = false;
};

// What the flex operators take besides attention's arguments. An empty program is none.
struct FunctionArguments {
  std::vector<int64_t> score_program, mask_program, gradient_program;
  Operands operands;
  BlockLists blocks;
};

class Functions {
 public:
  // Checks the programs and the lists of blocks, and throws std::runtime_error for bad ones.
  Functions(const FunctionArguments& given, const ForwardParams& params, const ThreadPool& pool);

  // Whether backward gives this capture a gradient. If so, it must be told where: to dense zeros of
  // the capture's arithmetic type.
  bool learns(int64_t capture) const { return learned_[capture].has_value(); }
  void set_gradient(int64_t capture, void* sums) { learned_[capture]->sums = sums; }

  // Forward is not told which captures will get gradients.
  bool may_learn() const { return may_learn_; }

  bool changes_scores() const { return score_.has_value(); }
  bool keeps_memo() const { return gradient_ && gradient_->reads_score; }
  const BlockMap* blocks() const { return blocks_ ? &*blocks_ : nullptr; }

  // Each worker sums a small gradient in a copy of its own. The result then depends on which worker
  // takes which item, so that must be fixed. A large one is summed in place, and constrains the
  // plan.
  bool has_copied_sums() const { return has_copied_sums_; }
  Sharing sharing() const { return sharing_; }

  // Whether a visible score met a bad index or a division by zero.
  bool faulted() const { return faulted_.load(std::memory_order_relaxed); }

 private:
  friend class FunctionRunner;

  struct Learned {
    int64_t elements;
    bool is_double, is_copied;
    void* sums = nullptr;
  };

  void plan_gradients(const Program& gradient, const Operands& operands);

  std::optional<Routine> score_, gradient_;
  std::optional<BlockMap> blocks_;
  std::vector<std::optional<Learned>> learned_;
  Sharing sharing_;
  bool may_learn_ = false, has_copied_sums_ = false;
  mutable std::atomic<bool> faulted_{false};
};

// One worker's interpreters. Without functions it holds nothing.
class FunctionRunner {
 public:
  explicit FunctionRunner(const Functions* functions) : functions_(functions) {
    if (functions) prepare();
  }

  void change(const Grid& grid, Surface scores, Surface memo) { score_->run(grid, scores, memo); }
  void hide(const Grid& grid, Surface scores);
  void look_for_faults(const Grid& grid, Surface scores);

  // From the new scores' gradients to the old ones', in place. It adds to the captures' gradients.
  void differentiate(const Grid& grid, Surface grads, Surface memo) {
    if (gradient_) gradient_->run(grid, grads, memo);
  }

  // Adds this worker's copies to the gradients.
  void hand_in_sums() const;

 private:
  void prepare();

  const Functions* functions_;
  std::unique_ptr<Interpreter> score_, hiding_, gradient_;
  std::vector<std::vector<double>> copies_;  // By capture.
};

}  // namespace sdpa::cpu
