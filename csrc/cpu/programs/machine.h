// The interpreter. It runs a grid's early stages once, and then the last stage on a few lines of
// scores at a time: enough to hide the cost of interpreting, and few enough to stay in the L1
// cache.
#pragma once

#include <algorithm>

#include "cpu/programs/access.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class Machine final : public Interpreter {
  using Reals = Vector<Real>;
  using Integers = typename Lanes<Real>::Integers;
  using Integer = LaneOf<Integers>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int64_t kRegisterLanes = 2048 / sizeof(Real);
  static_assert(kRegisterLanes >= Grid::kMostLanes);

 public:
  explicit Machine(const Routine& routine)
      : routine_(routine),
        registers_(Buffer<Real>::for_column_walks(routine.registers, kRegisterLanes)) {
    for (const Capture& capture : routine.captures) {
      spans_.push_back(capture.span());
      sizes_.push_back(capture.elements());
    }
  }

  void run(const Grid& grid, Surface scores, Surface grads) override {
    scores_ = scores, grads_ = grads;
    const Surface target = grads.data ? grads : scores;
    sweep(grid, [&](const Reals* result) {
      for_each_line(target, [&](auto* line, int64_t at) {
        for (int64_t i = 0; i < line_vectors_; ++i) write(line + i * kWidth, result[at + i]);
      });
    });
  }

  void survey(const Grid& grid, int64_t group, uint8_t* findings) override {
    Integers found{};
    int64_t left = group - grid.keys.begin % group;
    const auto report = [&] {
      *findings++ |= reduce(found, [](Integers a, Integers b) { return a | b; });
      found = Integers{}, left = group;
    };
    sweep(grid, [&](const Reals* result) {
      for (int64_t line = 0; line < lines_.size(); ++line) {
        for (int64_t i = 0; i < line_vectors_; ++i) found |= (Integers)*result++;
        if (--left == 0) report();
      }
    });
    if (grid.keys.end % group) report();
  }

  bool shows_fault(const Grid& grid, Surface scores) const override {
    const Integers marker = (Integers)(Reals{} + Real(bit_cast<double>(kFaultBits)));
    const int64_t lanes = grid.lanes().size();
    Integers found{};
    with_numbers(scores, [&](auto numbers) {
      for (int64_t lane = 0; lane < lanes; lane += kWidth) {
        Integers in_column{};
        for (int64_t line = 0; line < grid.lines().size(); ++line)
          in_column |= (Integers)load_as<Real>(numbers[line] + lane) == marker;
        found |= in_column & (lane_numbers<Integer>() < Integer(lanes - lane));
      }
    });
    return !is_zero(found);
  }

 private:
  Reals* at(int32_t number) const { return reinterpret_cast<Reals*>(registers_[number]); }

  // Calls take(result) for each run of `lines_`.
  template <class Take>
  SDPA_INLINE void sweep(const Grid& grid, Take take) {
    grid_ = grid;
    const Stage of_lanes = grid.rows_are_lanes ? kPerRow : kPerKey;
    const Stage of_lines = grid.rows_are_lanes ? kPerKey : kPerRow;
    const Range all_lines = grid.lines();
    line_vectors_ = ceil_div(grid.lanes().size(), kWidth);
    const int64_t run = smaller(kRegisterLanes / kWidth / line_vectors_, all_lines.size());

    execute(kPerHead, 1);
    counted_ = grid.lanes();
    execute(of_lanes, line_vectors_);
    spread_head(kPerScore, run * line_vectors_);
    for (const Spread spread : routine_.spreads[of_lanes][kPerScore]) {
      Reals *to = at(spread.to), *from = at(spread.from);
      for (int64_t line = 0; line < run; ++line)
        for (int64_t i = 0; i < line_vectors_; ++i) *to++ = from[i];
    }
    for (int64_t first = all_lines.begin; first < all_lines.end; first += kRegisterLanes) {
      counted_ = all_lines.intersect({first, first + kRegisterLanes});
      execute(of_lines, ceil_div(counted_.size(), kWidth));
      for (int64_t line = first; line < counted_.end; line += run) {
        lines_ = counted_.intersect({line, line + run});
        for (const Spread spread : routine_.spreads[of_lines][kPerScore])
          spread_lines(at(spread.to), registers_[spread.from] + (line - first));
        execute(kPerScore, lines_.size() * line_vectors_);
        take(at(routine_.result));
      }
    }
  }

  void spread_head(Stage stage, int64_t vectors) const {
    for (const Spread spread : routine_.spreads[kPerHead][stage])
      std::fill_n(at(spread.to), vectors, Reals(*at(spread.from)));
  }

  SDPA_INLINE void spread_lines(Reals* to, const Real* from) const {
    const int64_t lines = lines_.size(), vectors = line_vectors_;
    for (int64_t line = 0; line < lines; ++line) {
      const Reals repeated = (Reals)splat(read_unaligned<Integer>(from + line));
      for (int64_t i = 0; i < vectors; ++i) *to++ = repeated;
    }
  }

  void execute(Stage stage, int64_t vectors) {
    if (stage == kPerRow || stage == kPerKey) spread_head(stage, vectors);
    for (const Step& step : routine_.steps[stage]) {
      const Lanes<Real> lanes{at(step.to), at(step.a), at(step.b), at(step.c), vectors};
      if (step.op == Op::kWhere) {
        select_lanes(lanes);
      } else if (step.op < Op::kCast) {
        move(step, lanes);
      } else if (is_real(step.type)) {
        compute_on_reals(step, lanes);
      } else {
        compute_on_integers(step, lanes);
      }
    }
  }

  // The steps that read or write anything but registers.
  void move(const Step& step, Lanes<Real> lanes) const {
    const auto fill = [&](Integer number) { *lanes.to = (Reals)splat(number); };
    const int64_t number = step.immediate;
    switch (step.op) {
      case Op::kScore:
        return read(scores_, lanes.to);
      case Op::kGrad:
        read(grads_, lanes.to);
        return clear_padding(lanes);
      case Op::kBatch:
        return fill(grid_.batch);
      case Op::kHead:
        return fill(grid_.head);
      case Op::kConstant:
        return fill(is_real(step.type) ? bit_cast<Integer>(Real(bit_cast<double>(number)))
                                       : number);
      case Op::kLoad:
        return Access<Real>::load(routine_.captures[number], spans_[number], lanes);
      case Op::kAccumulate:
        if (const GradientSums& to = sums[number]; to.is_double)
          return Access<Real>::accumulate(static_cast<double*>(to.data), sizes_[number], lanes);
        return Access<Real>::accumulate(static_cast<float*>(sums[number].data), sizes_[number],
                                        lanes);
      default:
        return count(lanes);
    }
  }

  // The rows or keys. Padding repeats the last, so that every value keeps within its bounds.
  void count(Lanes<Real> lanes) const {
    for (int64_t i = 0; i < lanes.vectors; ++i) {
      const int64_t first = counted_.begin + i * kWidth;
      const Integers last = splat(Integer(counted_.end - 1 - first));
      lanes.to[i] = (Reals)(min(lane_numbers<Integer>(), last) + Integer(first));
    }
  }

  void clear_padding(Lanes<Real> lanes) const {
    const Integer used = grid_.lanes().size() % kWidth;
    if (used == 0) return;
    for (int64_t i = line_vectors_ - 1; i < lanes.vectors; i += line_vectors_)
      lanes.to[i] = lane_numbers<Integer>() < used ? lanes.to[i] : 0;
  }

  void read(Surface surface, Reals* to) const {
    const int64_t vectors = line_vectors_;
    for_each_line(surface, [=](auto* line, int64_t at) {
      for (int64_t i = 0; i < vectors; ++i) to[at + i] = load_as<Real>(line + i * kWidth);
    });
  }

  template <class Number>
  static SDPA_INLINE void write(Number* to, Reals values) {
    write_unaligned(to, __builtin_convertvector(values, Pack<Number, kWidth * sizeof(Number)>));
  }

  // Calls visit(the line's numbers, its first vector in a register) for each of `lines_`.
  template <class Visit>
  SDPA_INLINE void for_each_line(Surface surface, Visit visit) const {
    const int64_t first = lines_.begin - grid_.lines().begin, lines = lines_.size();
    const int64_t vectors = line_vectors_;
    with_numbers(surface, [&](auto numbers) SDPA_INLINED {
      for (int64_t line = 0; line < lines; ++line) visit(numbers[first + line], line * vectors);
    });
  }

  // Double scores always have wide lanes.
  template <class Visit>
  static SDPA_INLINE void with_numbers(Surface surface, Visit visit) {
    if constexpr (std::is_same_v<Real, double>) {
      if (surface.is_double)
        return visit(Matrix<double>{static_cast<double*>(surface.data), surface.stride});
    }
    visit(Matrix<float>{static_cast<float*>(surface.data), surface.stride});
  }

  const Routine& routine_;
  Buffer<Real> registers_;
  std::vector<uint64_t> spans_, sizes_;  // Of each capture, and of its gradient.
  Grid grid_{};
  Surface scores_, grads_;
  Range counted_;  // The rows or keys of the early stage that runs.
  Range lines_;    // Those of the last stage.
  int64_t line_vectors_ = 0;
};

inline std::unique_ptr<Interpreter> interpreter(const Routine& routine) {
  if (routine.is_wide) return std::make_unique<Machine<double>>(routine);
  return std::make_unique<Machine<float>>(routine);
}

}  // namespace sdpa::cpu::SDPA_ISA
