// The interpreter. It runs a grid's early stages once, and then the last stage on one strip of
// scores after another. A strip is a run of vectors along the keys: long enough to hide the cost
// of interpreting, and short enough for its registers to stay in the L1 cache.
//
// A register is read through a cursor, so the last stage takes the scores and the early stages'
// values where they lie.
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
  static constexpr int64_t kStripVectors = kRegisterLanes / kWidth;
  // The diagonals of this many lines fit a register.
  static constexpr int64_t kMostLines = kRegisterLanes - Grid::kMostLanes;

  // Counted from the grid's corner.
  struct Strip {
    int64_t line, lane, vectors;
  };

 public:
  explicit Machine(const Routine& routine)
      : routine_(routine),
        registers_(Buffer<Real>::for_column_walks(routine.registers, kRegisterLanes)) {
    for (int32_t number = 0; number < routine.registers; ++number) cursors_.push_back(own(number));
    for (const Step& step : routine.steps[kPerHead]) cursors_[step.to].step = 0;
    for (const Capture& capture : routine.captures) {
      spans_.push_back(capture.span());
      sizes_.push_back(capture.elements());
    }
    const std::vector<Step>& last = routine.steps[kPerScore];
    ends_in_result_ = !last.empty() && last.back().to == routine.result &&
                      last.back().op >= Op::kLoad && !only_writes(last.back().op);
  }

  void run(const Grid& grid, Surface target, Surface memo) override {
    target_ = target, memo_ = memo;
    const bool writes_in_place = ends_in_result_ && is_like_a_register(target);
    sweep(grid, [&] {
      if (writes_in_place) cursors_[routine_.result] = cursor_in(target);
      execute(kPerScore, strip_.vectors);
      if (!writes_in_place) write(target, cursors_[routine_.result]);
    });
  }

  void survey(const Grid& grid, int64_t group, uint8_t* findings) override {
    sweep(grid, [&] {
      execute(kPerScore, strip_.vectors);
      const Cursor<Real> result = cursors_[routine_.result];
      const int64_t first = grid.keys.begin + strip_.line;
      for (int64_t i = 0, at = first / group; i < strip_.vectors; ++at) {
        Integers found{};
        for (const int64_t end = smaller((at + 1) * group - first, strip_.vectors); i < end; ++i)
          found |= (Integers)result[i];
        found &= is_used();
        findings[at - grid.keys.begin / group] |=
            reduce(found, [](Integers a, Integers b) { return a | b; });
      }
    });
  }

  bool shows_fault(const Grid& grid, Surface scores) const override {
    const Integers marker = (Integers)(Reals{} + Real(bit_cast<double>(kFaultBits)));
    const int64_t lanes = grid.lanes().size(), lines = grid.lines().size();
    Integers found{};
    const auto search = [&](const auto* numbers) {
      for (int64_t lane = 0; lane < lanes; lane += kWidth) {
        Integers in_column{};
        for (int64_t line = 0; line < lines; ++line)
          in_column |= (Integers)load_as<Real>(numbers + line * scores.stride + lane) == marker;
        found |= in_column & (lane_numbers<Integer>() < Integer(lanes - lane));
      }
    };
    if (is_like_a_register(scores))
      search(static_cast<const Real*>(scores.data));
    else
      search(static_cast<const float*>(scores.data));
    return !is_zero(found);
  }

 private:
  Cursor<Real> own(int32_t number) const { return {registers_[number], kWidth}; }

  // Sets the cursors for each strip in turn, and calls visit().
  template <class Visit>
  SDPA_INLINE void sweep(const Grid& grid, Visit visit) {
    grid_ = grid;
    const Stage of_lanes = grid.rows_are_lanes ? kPerRow : kPerKey;
    const Stage of_lines = grid.rows_are_lanes ? kPerKey : kPerRow;
    const Range all_lanes = grid.lanes(), all_lines = grid.lines();
    const int64_t lanes = all_lanes.size(), sign = grid.rows_are_lanes ? 1 : -1;
    execute(kPerHead, 1);
    count(of_lanes, all_lanes.begin, 1, lanes, lanes);

    for (int64_t first = 0; first < all_lines.size(); first += kMostLines) {
      const int64_t lines = smaller(all_lines.size() - first, kMostLines);
      const int64_t corner = all_lanes.begin - (all_lines.begin + first + lines - 1);
      count(of_lines, all_lines.begin + first, 1, lines, lines);
      count(kPerDiagonal, sign * corner, sign, lines - 1 + lanes,
            lines - 1 + round_up(lanes, kWidth));

      const int64_t run = grid.rows_are_lanes ? kStripVectors : 1;
      for (int64_t line = 0; line < lines; line += run) {
        const int64_t length = smaller(run, lines - line);
        spread_lines(of_lines, line, length);
        for (int64_t lane = 0; lane < lanes; lane += grid.rows_are_lanes ? kWidth : lanes) {
          strip_ = {first + line, lane, grid.rows_are_lanes ? length : ceil_div(lanes, kWidth)};
          point(of_lanes, lane, grid.rows_are_lanes ? 0 : kWidth);
          point(kPerDiagonal, lane + lines - 1 - line, grid.rows_are_lanes ? -1 : kWidth);
          visit();
        }
      }
    }
  }

  // Runs an early stage, whose input counts through `used` numbers in `padded` lanes or more.
  SDPA_INLINE void count(Stage stage, int64_t first, int64_t sign, int64_t used, int64_t padded) {
    counter_ = {first, sign, used};
    if (!routine_.steps[stage].empty()) execute(stage, ceil_div(padded, kWidth));
  }

  SDPA_INLINE void point(Stage stage, int64_t lane, int64_t step) {
    for (const Import import : routine_.imports[stage])
      cursors_[import.to] = {registers_[import.from] + lane, step};
  }

  // A line's value must fill a vector.
  SDPA_INLINE void spread_lines(Stage stage, int64_t first, int64_t lines) {
    for (const Import import : routine_.imports[stage]) {
      const Cursor<Real> to = own(import.to);
      const Real* from = registers_[import.from] + first;
      for (int64_t line = 0; line < lines; ++line)
        to.set(line, (Reals)splat(read_unaligned<Integer>(from + line)));
      cursors_[import.to] = {to.first, grid_.rows_are_lanes ? kWidth : 0};
    }
  }

  void execute(Stage stage, int64_t vectors) {
    const Cursor<Real>* const cursors = cursors_.data();
    for (const Step& step : routine_.steps[stage]) {
      const Lanes<Real> lanes{cursors[step.to], cursors[step.a], cursors[step.b], cursors[step.c],
                              vectors};
      if (step.op == Op::kWhere) {
        select_lanes(lanes);
      } else if (step.op < Op::kWhere && step.op != Op::kCast) {
        move(step, lanes);
      } else if (is_real(step.type)) {
        compute_on_reals(step, lanes);
      } else {
        compute_on_integers(step, lanes);
      }
    }
  }

  // The steps that read or write anything but registers.
  SDPA_INLINE void move(const Step& step, const Lanes<Real>& lanes) {
    const auto fill = [&](Integer number) { lanes.to.set(0, (Reals)splat(number)); };
    const int64_t number = step.immediate;
    switch (step.op) {
      case Op::kScore:
        return read(routine_.purpose == Purpose::kGradient ? memo_ : target_, step.to);
      case Op::kDetach:
        return write(memo_, lanes.a);
      case Op::kGrad:
        read(target_, step.to);
        return clear_padding(cursors_[step.to]);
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
        return Access<Real>::accumulate(sums[number], sizes_[number], lanes);
      default:
        return write_counter(lanes);
    }
  }

  // Padding repeats the last number, so that every value keeps within its bounds.
  void write_counter(const Lanes<Real>& lanes) const {
    const Integers last = splat(Integer(counter_.used - 1));
    for (int64_t i = 0; i < lanes.vectors; ++i) {
      const Integers steps = min(lane_numbers<Integer>() + Integer(i * kWidth), last);
      lanes.to.set(i, (Reals)(Integer(counter_.first) + (counter_.sign < 0 ? -steps : steps)));
    }
  }

  // Which lanes of the strip's last vector hold scores. Along lines, all its vectors are alike.
  Integers is_used() const {
    const int64_t first = grid_.rows_are_lanes ? strip_.lane : (strip_.vectors - 1) * kWidth;
    return lane_numbers<Integer>() < Integer(grid_.lanes().size() - first);
  }

  void clear_padding(Cursor<Real> numbers) const {
    const Integers used = is_used();
    if (is_zero(~used)) return;
    for (int64_t i = grid_.rows_are_lanes ? 0 : strip_.vectors - 1; i < strip_.vectors; ++i)
      numbers.set(i, used ? numbers[i] : 0);
  }

  // Otherwise it holds floats, and the lanes are wide.
  static bool is_like_a_register(Surface surface) {
    return surface.is_double || std::is_same_v<Real, float>;
  }

  template <class Number = Real>
  Cursor<Number> cursor_in(Surface surface) const {
    return {static_cast<Number*>(surface.data) + strip_.line * surface.stride + strip_.lane,
            grid_.rows_are_lanes ? surface.stride : kWidth};
  }

  void read(Surface surface, int32_t into) {
    cursors_[into] = is_like_a_register(surface) ? cursor_in(surface) : own(into);
    if (is_like_a_register(surface)) return;
    const Cursor<float> from = cursor_in<float>(surface);
    for (int64_t i = 0; i < strip_.vectors; ++i) own(into).set(i, load_as<Real>(from.at(i)));
  }

  void write(Surface surface, Cursor<Real> from) const {
    const auto copy_to = [&, vectors = strip_.vectors](auto to) {
      using Numbers = Pack<std::decay_t<decltype(*to.first)>, kWidth * sizeof(*to.first)>;
      for (int64_t i = 0; i < vectors; ++i)
        write_unaligned(to.at(i), __builtin_convertvector(from[i], Numbers));
    };
    if (is_like_a_register(surface)) return copy_to(cursor_in(surface));
    copy_to(cursor_in<float>(surface));
  }

  const Routine& routine_;
  Buffer<Real> registers_;
  std::vector<Cursor<Real>> cursors_;
  std::vector<uint64_t> spans_, sizes_;  // Of each capture, and of its gradient.
  bool ends_in_result_;                  // Then no step reads the scores after it is written.
  Grid grid_{};
  Surface target_, memo_;
  Strip strip_{};
  struct {
    int64_t first, sign, used;
  } counter_{};
};

inline std::unique_ptr<Interpreter> interpreter(const Routine& routine) {
  if (routine.is_wide) return std::make_unique<Machine<double>>(routine);
  return std::make_unique<Machine<float>>(routine);
}

}  // namespace sdpa::cpu::SDPA_ISA
