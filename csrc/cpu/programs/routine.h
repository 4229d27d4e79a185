// A program made ready for one call: specialised to its sizes, and sorted into stages by what each
// value depends on. Only the last stage runs for every score.
#pragma once

#include <array>

#include "cpu/programs/program.h"

namespace sdpa::cpu {

// A diagonal is row - key, on which relative positions and windows depend alone.
enum Stage : uint8_t { kPerHead, kPerRow, kPerKey, kPerDiagonal, kPerScore, kStages };

// Of a value that depends on values of both stages.
constexpr Stage joined(Stage a, Stage b) {
  return a == b || b == kPerHead ? a : a == kPerHead ? b : kPerScore;
}

// An instruction on registers, each of which holds many lanes. Places have become offsets, so kLoad
// and kAccumulate take one in `a`. kCast goes from `type` to the Type in `immediate`. kRow and kKey
// count through whatever their stage is for. kDetach writes the memo: see BackwardRoutines.
struct Step {
  Op op;
  Type type;  // Of the operands.
  int32_t to, a, b, c;
  int64_t immediate;  // A constant's bits, a capture's number, or whether a quotient is small.
};

constexpr bool only_writes(Op op) { return op == Op::kAccumulate || op == Op::kDetach; }

// The last stage reads register `from` of an earlier one as register `to`.
struct Import {
  int32_t to, from;
};

// What a routine's result is.
enum class Purpose {
  kScores,    // The new scores.
  kHiding,    // The scores, with -inf for those that the mask hides.
  kSurvey,    // Each score's Finding. A fault counts as both.
  kGradient,  // The old scores' gradients.
};

struct Routine {
  Purpose purpose = Purpose::kScores;
  // Lanes hold float and int32 where that loses nothing, and otherwise double and int64.
  bool is_wide = false;
  bool may_fault = false, reads_score = false, reads_batch = false, reads_head = false;
  int32_t registers = 0, result = kNone;
  std::array<std::vector<Step>, kStages> steps;
  std::array<std::vector<Import>, kStages> imports;  // All stages read kPerHead's as they are.
  std::vector<Capture> captures;

  // Whether it only hands on the gradient.
  bool is_idle() const {
    return steps[kPerScore].size() == 1 && steps[kPerScore][0].op == Op::kGrad &&
           steps[kPerScore][0].to == result;
  }
};

// A score whose function met a fault becomes this NaN. Hiding overwrites it, so any that is left
// was visible.
constexpr uint64_t kFaultBits = 0x7FFF'A017'0000'0000;

// What a block of scores is. A survey's findings are these bits, too.
enum BlockState : uint8_t { kHiddenBlock, kPartialBlock, kFullBlock };
enum Finding : uint8_t { kSomeShown = 1, kSomeHidden = 2 };

// A table of BlockState, (batch, heads, row blocks, key blocks), and the size of a block.
struct BlockTable {
  Capture states;
  int64_t rows = 1, keys = 1;
};

struct Extents {
  int64_t batch, heads, rows, keys;
};

// With a table, a mask holds only in its partial blocks.
Routine lower(const Program& program, Purpose purpose, const Operands& operands, Extents extents,
              const BlockTable* table = nullptr);

// Backward computes the scores again. If the gradient depends on them, that routine also leaves a
// *memo* for each score, which the second reads as its kScore. The memo is the function's slope if
// that is all that is wanted, and otherwise the old score.
struct BackwardRoutines {
  Routine scores, gradient;
};

BackwardRoutines lower_backward(const Program& score, const Program& gradient,
                                const Operands& operands, Extents extents);

}  // namespace sdpa::cpu
