#include "cpu/functions.h"

#include <algorithm>
#include <cmath>

namespace sdpa::cpu {
namespace {

constexpr int64_t kLargestCopiedSum = 1 << 18;

// A place that an input itself indexes is apart for each value of that input.
bool is_indexed_by(const Program& program, int64_t place, Op input) {
  for (; program.instructions[place].op == Op::kIndex; place = program.instructions[place].a) {
    if (program.instructions[program.instructions[place].b].op == input) return true;
  }
  return false;
}

Surface corner_of(Surface surface, const Grid& whole, const Grid& part) {
  const int64_t offset = (part.lines().begin - whole.lines().begin) * surface.stride +
                         (part.lanes().begin - whole.lanes().begin);
  surface.data = static_cast<char*>(surface.data) + offset * (surface.is_double ? 8 : 4);
  return surface;
}

template <class Real>
void hide_all(const Grid& grid, Surface scores) {
  const Matrix<Real> lines{static_cast<Real*>(scores.data), scores.stride};
  for (int64_t line = 0; line < grid.lines().size(); ++line)
    std::fill_n(lines[line], grid.lanes().size(), -INFINITY);
}

}  // namespace

Functions::Functions(const FunctionArguments& given, const ForwardParams& params,
                     const ThreadPool& pool)
    : learned_(given.operands.captures.size()) {
  const Operands& operands = given.operands;
  const Extents extents{params.sequences, params.heads, params.rows, params.keys};
  if (!given.gradient_program.empty()) {
    const Program score = read_program(given.score_program, Role::kScore, operands);
    const Program gradient = read_program(given.gradient_program, Role::kGradient, operands);
    BackwardRoutines both = lower_backward(score, gradient, operands, extents);
    score_ = std::move(both.scores);
    if (!both.gradient.is_idle()) gradient_ = std::move(both.gradient);
    plan_gradients(gradient, operands);
  } else if (!given.score_program.empty()) {
    const Program score = read_program(given.score_program, Role::kScore, operands);
    score_ = lower(score, Purpose::kScores, operands, extents);
    for (const Instruction& each : score.instructions)
      may_learn_ |= each.op == Op::kLoad && is_real(each.type);
  }
  if (!given.mask_program.empty()) {
    const Program mask = read_program(given.mask_program, Role::kMask, operands);
    if (params.sequences * params.heads > 0)
      blocks_.emplace(params, given.blocks, mask, operands, pool);
  }
}

void Functions::plan_gradients(const Program& gradient, const Operands& operands) {
  std::vector<int> uses(learned_.size());
  for (const Instruction& each : gradient.instructions) {
    if (each.op != Op::kAccumulate) continue;
    const int64_t capture = capture_at(gradient, each.a);
    const int64_t elements = operands.captures[capture].elements();
    learned_[capture] = {elements, each.type == Type::kFloat64, elements <= kLargestCopiedSum};
    has_copied_sums_ |= learned_[capture]->is_copied;
    if (learned_[capture]->is_copied) continue;
    // Two places in one tensor, such as [row, key] and [key, row], may meet anywhere.
    const auto is_apart_by = [&, is_alone = ++uses[capture] == 1](Op input) {
      return is_alone && is_indexed_by(gradient, each.a, input);
    };
    sharing_.sequences |= !is_apart_by(Op::kBatch);
    sharing_.heads |= !is_apart_by(Op::kHead);
    sharing_.parts |= !is_apart_by(Op::kRow) && !is_apart_by(Op::kKey);
  }
}

void FunctionRunner::prepare() {
  const Functions& functions = *functions_;
  if (functions.score_) score_ = make_interpreter(*functions.score_);
  if (functions.blocks_) hiding_ = make_interpreter(functions.blocks_->hiding());
  if (!functions.gradient_) return;
  gradient_ = make_interpreter(*functions.gradient_);
  for (const auto& learned : functions.learned_) {
    const bool is_copied = learned && learned->is_copied;
    copies_.emplace_back(is_copied ? learned->elements : 0);
    gradient_->sums.push_back(learned && !is_copied
                                  ? GradientSums{learned->sums, learned->is_double}
                                  : GradientSums{copies_.back().data(), true});
  }
}

void FunctionRunner::hide(const Grid& grid, Surface scores) {
  const Range bands = grid.rows.tiles(kCellRows);
  for (int64_t band = bands.begin; band < bands.end; ++band) {
    Grid part = grid;
    part.rows = grid.rows.tile(band, kCellRows);
    const auto hide_run = [&](Range keys, Cell cell) {
      part.keys = keys;
      const Surface corner = corner_of(scores, grid, part);
      if (cell == Cell::kMixed) hiding_->run(part, corner);
      if (cell == Cell::kHidden)
        (corner.is_double ? hide_all<double> : hide_all<float>)(part, corner);
    };
    functions_->blocks_->for_each_run(grid.batch, grid.head, part.rows.begin, grid.keys, hide_run);
  }
}

void FunctionRunner::look_for_faults(const Grid& grid, Surface scores) {
  const Functions& functions = *functions_;
  const Interpreter* prone = score_ && functions.score_->may_fault              ? score_.get()
                             : hiding_ && functions.blocks_->hiding().may_fault ? hiding_.get()
                                                                                : nullptr;
  if (prone && prone->shows_fault(grid, scores))
    functions.faulted_.store(true, std::memory_order_relaxed);
}

void FunctionRunner::hand_in_sums() const {
  for (size_t capture = 0; capture < copies_.size(); ++capture) {
    const auto add_to = [&](auto* sums) {
      for (const double term : copies_[capture]) *sums++ += term;
    };
    if (const auto& learned = functions_->learned_[capture]; learned && learned->is_double) {
      add_to(static_cast<double*>(learned->sums));
    } else if (learned) {
      add_to(static_cast<float*>(learned->sums));
    }
  }
}

}  // namespace sdpa::cpu
