#include "cpu/programs/graph.h"

#include <algorithm>
#include <utility>

#include "cpu/elements.h"

namespace sdpa::cpu {

using Node = Graph::Node;

Node Graph::add(Step step, bool gives_real, Bounds bounds, Stage stage) {
  const bool is_known = !gives_real && bounds.least == bounds.most;
  if (is_known && step.op != Op::kConstant) return integer(int64_t(bounds.least));
  step.to = steps_.size();
  if (!only_writes(step.op)) {
    const auto [found, is_new] =
        known_.try_emplace({step.op, step.type, step.a, step.b, step.c, step.immediate}, step.to);
    if (!is_new) return found->second;
  }
  Value value{bounds, stage, gives_real, step.op == Op::kScore || step.op == Op::kGrad};
  for (const Node operand : {step.a, step.b, step.c}) {
    if (operand == kNone) continue;
    value.stage = joined(value.stage, values_[operand].stage);
    value.follows_score |= values_[operand].follows_score;
  }
  if (value.stage == kPerHead && !gives_real) value.origin = step.to;
  steps_.push_back(step);
  values_.push_back(value);
  return step.to;
}

Node Graph::counter(Op op, Stage stage, Bounds bounds, int64_t per_row, int64_t per_key) {
  const Node zero = integer(0);
  const Node node = add({op, Type::kInt64, 0, kNone, kNone, kNone, stage}, false, bounds, stage);
  if (values_[node].stage != kPerHead)
    values_[node] = {bounds, stage, false, false, zero, per_row, per_key};
  return node;
}

Node Graph::index(Op op) {
  const auto below = [](int64_t count) { return Bounds{0, std::fmax(count - 1, 0)}; };
  if (op == Op::kRow) return counter(op, kPerRow, below(extents_.rows), 1, 0);
  if (op == Op::kKey) return counter(op, kPerKey, below(extents_.keys), 0, 1);
  return counter(op, kPerHead, below(op == Op::kBatch ? extents_.batch : extents_.heads), 0, 0);
}

Node Graph::per_score(Op op) {
  return add({op, Type::kFloat32, 0, kNone, kNone, kNone, 0}, true, {}, kPerScore);
}

Node Graph::integer(int64_t number) {
  return add({Op::kConstant, Type::kInt64, 0, kNone, kNone, kNone, number}, false,
             Bounds{double(number), double(number)}.if_exact());
}

Node Graph::real(double number) {
  return add({Op::kConstant, Type::kFloat64, 0, kNone, kNone, kNone, bit_cast<int64_t>(number)},
             true, std::isfinite(number) ? Bounds{number, number} : Bounds{-1, 1});
}

Node Graph::load(int64_t capture, Type type, Node offset, Bounds bounds) {
  return add({Op::kLoad, type, 0, offset, kNone, kNone, capture}, is_real(type), bounds);
}

void Graph::accumulate(int64_t capture, Node offset, Node term) {
  add({Op::kAccumulate, Type::kFloat32, 0, offset, term, kNone, capture}, true, {}, kPerScore);
}

void Graph::write_memo(Node value) {
  add({Op::kDetach, Type::kFloat32, 0, value, kNone, kNone, 0}, true, {}, kPerScore);
}

Node Graph::where(Node condition, Node if_true, Node if_false) {
  if (is(condition, -1) || if_true == if_false) return if_true;
  if (is(condition, 0)) return if_false;
  if (steps_[condition].op == Op::kNot) return where(steps_[condition].a, if_false, if_true);
  return add({Op::kWhere, Type::kInt64, 0, condition, if_true, if_false, 0},
             values_[if_true].is_real, values_[if_true].bounds.hull(values_[if_false].bounds));
}

Node Graph::on_integers(Op op, Node a, Node b) {
  if (op == Op::kNot && steps_[a].op == Op::kNot) return steps_[a].a;
  const Bounds left = values_[a].bounds, right = b == kNone ? left : values_[b].bounds;
  const bool commutes = op == Op::kAdd || op == Op::kMul || (Op::kAnd <= op && op <= Op::kXor);
  const bool ignores_zero = op == Op::kSub || op == Op::kShiftLeft || op == Op::kShiftRight;
  const double neutral = op == Op::kMul || op == Op::kFloorDiv ? 1 : op == Op::kAnd ? -1 : 0;
  if ((commutes || ignores_zero || op == Op::kFloorDiv) && right.is(neutral)) return a;
  if (commutes && left.is(neutral)) return b;

  const Value first = values_[a], second = values_[b == kNone ? a : b];
  if (is_comparison(op) && joined(first.stage, second.stage) == kPerScore &&
      std::isfinite(left.size() + right.size()) && first.origin != kNone &&
      second.origin != kNone) {
    const Node gap = on_integers(Op::kSub, a, b);
    if (values_[gap].stage == kPerDiagonal) return on_integers(op, gap, integer(0));
  }

  const bool divides = op == Op::kFloorDiv || op == Op::kRemainder;
  if (divides && right.least == right.most && right.most > 0) {
    const int64_t divisor = right.most;
    if (op == Op::kRemainder && left.lies_in(0, divisor - 1)) return a;
    if ((divisor & (divisor - 1)) == 0) {
      return op == Op::kRemainder ? on_integers(Op::kAnd, a, integer(divisor - 1))
                                  : on_integers(Op::kShiftRight, a, integer(std::ilogb(divisor)));
    }
  }
  // No vector unit divides integers. Below this size, a quotient of reals has the same floor.
  const bool is_small = divides && left.hull(right).size() < (is_wide_ ? 0x1p51 : 0x1p22);
  const Step step{op, Type::kInt64, 0, a, b, kNone, is_small};
  return follow_slopes(add(step, false, integer_bounds(op, left, right)), op, a, b);
}

// A sum such as (row + offset) - key moves to the stage of diagonals.
Node Graph::follow_slopes(Node result, Op op, Node a, Node b) {
  if (op > Op::kMul || values_[result].stage == kPerHead) return result;
  Value left = values_[a], right = values_[b];
  if (left.origin == kNone || right.origin == kNone) return result;
  if (!std::isfinite(values_[result].bounds.size())) return result;
  if (op == Op::kMul && left.stage == kPerHead) std::swap(left, right);
  if (op == Op::kMul && right.bounds.least != right.bounds.most) return result;
  const auto combined = [&](int64_t own, int64_t other) {
    return op == Op::kAdd   ? own + other
           : op == Op::kSub ? own - other
                            : own * int64_t(right.bounds.most);
  };
  const int64_t per_row = combined(left.per_row, right.per_row),
                per_key = combined(left.per_key, right.per_key);
  const Node origin = on_integers(op, left.origin, right.origin);
  if (values_[result].stage == kPerScore && per_row == -per_key) {
    const Bounds all{1.0 - extents_.keys, extents_.rows - 1.0};
    const Node diagonal = counter(Op::kRow, kPerDiagonal, all, 1, -1);
    return on_integers(Op::kAdd, on_integers(Op::kMul, diagonal, integer(per_row)), origin);
  }
  Value& value = values_[result];
  value.origin = origin, value.per_row = per_row, value.per_key = per_key;
  return result;
}

Node Graph::on_reals(Op op, Type type, Node a, Node b) {
  const Bounds bounds = real_bounds(op, values_[a].bounds, values_[b == kNone ? a : b].bounds);
  const auto is_one = [&](Node node) {
    return steps_[node].op == Op::kConstant && values_[node].bounds.is(1);
  };
  if (op == Op::kMul && (is_one(a) || is_one(b))) return is_one(a) ? b : a;
  // A dot product's last bit means nothing, so what depends on one may be scaled instead.
  if (op == Op::kDiv && steps_[b].op == Op::kConstant && values_[a].follows_score) {
    const double inverse = 1 / bit_cast<double>(steps_[b].immediate);
    if (0x1p-100 < std::fabs(inverse) && std::fabs(inverse) < 0x1p100)
      return on_reals(Op::kMul, type, a, real(inverse));
  }
  const Node result = add({op, type, 0, a, b, kNone, 0}, !is_comparison(op), bounds);
  return is_comparison(op) ? result : rounded(result, type);
}

Node Graph::cast(Node value, Type from, Type to) {
  if (from == to) return value;
  if (to == Type::kBool) {
    return on_integers(Op::kNot, is_real(from) ? on_reals(Op::kEq, Type::kFloat32, value, real(0))
                                               : on_integers(Op::kEq, value, integer(0)));
  }
  if (from == Type::kBool)
    return is_real(to) ? where(value, real(1), real(0)) : on_integers(Op::kSub, integer(0), value);
  if (is_real(from) != is_real(to)) {
    const double size = std::ceil(values_[value].bounds.size());
    const Type before = is_real(from) ? Type::kFloat32 : Type::kInt64;
    const Type after = is_real(to) ? Type::kFloat32 : Type::kInt64;
    value = add({Op::kCast, before, 0, value, kNone, kNone, int64_t(after)}, is_real(to),
                Bounds{-size, size}.if_exact());
  }
  if (!is_real(to)) return wrapped(value, to);
  return is_real(from) && from != Type::kFloat64 && to <= Type::kFloat64 ? value
                                                                         : rounded(value, to);
}

Node Graph::rounded(Node value, Type type) {
  if (type == Type::kFloat64 || (type == Type::kFloat32 && !is_wide_)) return value;
  const double size = values_[value].bounds.size() * (1 + 0x1p-7);
  return add({Op::kCast, Type::kFloat64, 0, value, kNone, kNone, int64_t(type)}, true,
             {-size, size});
}

Node Graph::wrapped(Node value, Type type) {
  const Bounds all = bounds_of(type);
  if (values_[value].bounds.lies_in(all.least, all.most)) return value;
  const Node least = integer(all.least), from_least = on_integers(Op::kSub, value, least);
  return on_integers(Op::kAdd, on_integers(Op::kAnd, from_least, integer(all.most - all.least)),
                     least);
}

bool Graph::schedule(Node result, Routine& routine) {
  constexpr Node kForGood = INT32_MAX;
  const Node count = steps_.size();
  std::vector<Node> last_use(count, kNone);
  last_use[result] = kForGood;
  for (Node node = count - 1; node >= 0; --node) {
    const Step& step = steps_[node];
    if (only_writes(step.op)) last_use[node] = node;
    if (last_use[node] == kNone) continue;
    if (!is_wide_ && !values_[node].is_real && !values_[node].bounds.lies_in(INT32_MIN, INT32_MAX))
      return false;
    for (const Node operand : {step.a, step.b, step.c}) {
      if (operand == kNone) continue;
      const Node use = values_[operand].stage == values_[node].stage ? node : kForGood;
      last_use[operand] = std::max(last_use[operand], use);
    }
  }

  std::vector<int32_t> registers(count), imported(count, kNone);
  std::array<std::vector<int32_t>, kStages> idle;
  const auto register_in = [&](Stage stage, Node node) {
    const Stage own = values_[node].stage;
    if (own == stage || own == kPerHead) return registers[node];
    if (imported[node] == kNone)
      routine.imports[own].push_back({imported[node] = routine.registers++, registers[node]});
    return imported[node];
  };
  for (Node node = 0; node < count; ++node) {
    if (last_use[node] == kNone) continue;
    Step step = steps_[node];
    std::vector<int32_t>& free = idle[values_[node].stage];
    for (int32_t* operand : {&step.a, &step.b, &step.c}) {
      const Node source = std::exchange(*operand, 0);
      if (source == kNone) continue;
      *operand = register_in(values_[node].stage, source);
      if (last_use[source] != node) continue;
      free.push_back(*operand);
      last_use[source] = kForGood;  // So that `x * x` frees it once.
    }
    // These may come to lie in the scores themselves, so they share no register.
    if (step.op == Op::kScore || step.op == Op::kGrad || node == result) {
      step.to = routine.registers++;
      last_use[node] = kForGood;
    } else if (free.empty()) {
      step.to = routine.registers++;
    } else {
      step.to = free.back();
      if (!only_writes(step.op)) free.pop_back();
    }
    registers[node] = step.to;
    routine.steps[values_[node].stage].push_back(step);
    routine.reads_score |= step.op == Op::kScore;
    routine.reads_batch |= step.op == Op::kBatch;
    routine.reads_head |= step.op == Op::kHead;
  }
  routine.result = register_in(kPerScore, result);
  routine.is_wide = is_wide_;
  return true;
}

}  // namespace sdpa::cpu
