// From a checked program to a routine.
#include <algorithm>
#include <optional>

#include "cpu/elements.h"
#include "cpu/programs/graph.h"

namespace sdpa::cpu {
namespace {

using Node = Graph::Node;

class Lowering {
  // A captured tensor with some of its leading indices.
  struct Place {
    int64_t capture;
    size_t dim;
    Node offset, dense_offset, in_range;  // The second offset is into the gradient.
  };

 public:
  Lowering(const Operands& operands, Extents extents, bool is_wide)
      : operands_(operands), extents_(extents), graph_(extents, is_wide) {
    routine_.captures = operands.captures;
  }

  // `memo` is what the routine also keeps: the result of that program for a gradient of one.
  std::optional<Routine> run(const Program& program, Purpose purpose, const BlockTable* table,
                             const Program* memo) {
    if (memo) graph_.write_memo(translate(*memo, graph_.real(1)));
    Node result = translate(program, graph_.per_score(Op::kGrad));
    Node fault = program.fault == kNone ? graph_.integer(0) : nodes_[program.fault];
    if (table) {
      const Node state = block_state(*table);
      const Node is_partial = graph_.on_integers(Op::kEq, state, graph_.integer(kPartialBlock));
      const Node is_full = graph_.on_integers(Op::kEq, state, graph_.integer(kFullBlock));
      result = graph_.where(is_partial, result, is_full);
      fault = graph_.on_integers(Op::kAnd, is_partial, fault);
    }
    routine_.purpose = purpose;
    routine_.may_fault = !graph_.is(fault, 0);
    if (!graph_.schedule(finish(purpose, result, fault), routine_)) return std::nullopt;
    return std::move(routine_);
  }

 private:
  Node translate(const Program& program, Node grad) {
    places_.clear(), nodes_.clear();
    for (const Instruction& instruction : program.instructions) {
      places_.push_back(place_of(instruction));
      nodes_.push_back(instruction.op == Op::kGrad ? grad : value_of(instruction, program));
    }
    return nodes_[program.result];
  }

  Node finish(Purpose purpose, Node result, Node fault) {
    const Node marker = graph_.real(bit_cast<double>(kFaultBits)), hidden = graph_.real(-INFINITY);
    switch (purpose) {
      case Purpose::kScores:
        return graph_.where(fault, marker, result);
      case Purpose::kHiding: {
        const Node score = graph_.per_score(Op::kScore);
        const Node was_hidden = graph_.on_reals(Op::kEq, Type::kFloat32, score, hidden);
        return graph_.where(fault, graph_.where(was_hidden, hidden, marker),
                            graph_.where(result, score, hidden));
      }
      case Purpose::kSurvey:
        return graph_.where(
            fault, graph_.integer(kSomeShown | kSomeHidden),
            graph_.where(result, graph_.integer(kSomeShown), graph_.integer(kSomeHidden)));
      case Purpose::kGradient:
        break;
    }
    return where_weighted(result);
  }

  // A hidden score has no gradient, even where the function's slope is infinite or NaN.
  Node where_weighted(Node term) {
    const Node grad = graph_.per_score(Op::kGrad), zero = graph_.real(0);
    if (term == grad) return term;
    return graph_.where(graph_.on_reals(Op::kEq, Type::kFloat32, grad, zero), zero, term);
  }

  Place whole(int64_t capture) {
    return {capture, 0, graph_.integer(0), graph_.integer(0), graph_.integer(-1)};
  }

  Place within(const Place& outer, Node index) {
    const Capture& capture = routine_.captures[outer.capture];
    const Node zero = graph_.integer(0), size = graph_.integer(capture.sizes[outer.dim]);
    const auto on = [this](Op op, Node a, Node b) { return graph_.on_integers(op, a, b); };
    const Node from_start =
        graph_.where(on(Op::kLt, index, zero), on(Op::kAdd, index, size), index);
    const Node fits =
        on(Op::kAnd, on(Op::kLe, on(Op::kSub, zero, size), index), on(Op::kLt, index, size));
    const Node stride = graph_.integer(capture.strides[outer.dim]);
    return {outer.capture, outer.dim + 1,
            on(Op::kAdd, outer.offset, on(Op::kMul, from_start, stride)),
            on(Op::kAdd, on(Op::kMul, outer.dense_offset, size), from_start),
            on(Op::kAnd, outer.in_range, fits)};
  }

  Place place_of(const Instruction& instruction) {
    if (instruction.op == Op::kCapture) return whole(instruction.a);
    if (instruction.op == Op::kIndex) return within(places_[instruction.a], nodes_[instruction.b]);
    return {};
  }

  Node load(const Place& place) {
    const Capture& capture = routine_.captures[place.capture];
    if (capture.elements() == 0) return is_real(capture.type) ? graph_.real(0) : graph_.integer(0);
    // Reading a tensor for its bounds should not cost more than the scores do.
    const double scores = double(extents_.batch) * extents_.heads * extents_.rows * extents_.keys;
    const auto [bounds, is_new] = capture_bounds_.try_emplace(place.capture);
    if (is_new) bounds->second = bounds_of(capture, std::clamp(scores, 0x1p12, 0x1p62));
    return graph_.load(place.capture, capture.type, place.offset, bounds->second);
  }

  Node block_state(const BlockTable& table) {
    routine_.captures.push_back(table.states);
    Place place = within(within(whole(routine_.captures.size() - 1), graph_.index(Op::kBatch)),
                         graph_.index(Op::kHead));
    place = within(place, graph_.on_integers(Op::kFloorDiv, graph_.index(Op::kRow),
                                             graph_.integer(table.rows)));
    return load(within(place, graph_.on_integers(Op::kFloorDiv, graph_.index(Op::kKey),
                                                 graph_.integer(table.keys))));
  }

  Node value_of(const Instruction& instruction, const Program& program) {
    const auto [op, type, a, b, c] = instruction;
    switch (op) {
      case Op::kScore:
        return graph_.per_score(op);
      case Op::kBatch:
      case Op::kHead:
      case Op::kRow:
      case Op::kKey:
        return graph_.index(op);
      case Op::kConstant:
        if (!is_real(type)) return graph_.integer(type == Type::kBool ? -a : a);
        return graph_.real(type == Type::kFloat32 ? float(bit_cast<double>(a))
                                                  : bit_cast<double>(a));
      case Op::kInteger:
        return graph_.integer(operands_.integers[a]);
      case Op::kCapture:
      case Op::kIndex:
        return kNone;
      case Op::kInRange:
        return places_[a].in_range;
      case Op::kLoad:
        return load(places_[a]);
      case Op::kAccumulate: {
        const Place& place = places_[a];
        const Node offset = graph_.where(place.in_range, place.dense_offset, graph_.integer(-1));
        graph_.accumulate(place.capture, offset, where_weighted(nodes_[b]));
        return kNone;
      }
      case Op::kCast:
        return graph_.cast(nodes_[a], program.instructions[a].type, type);
      case Op::kDetach:
        return nodes_[a];
      case Op::kWhere:
        return graph_.where(nodes_[a], nodes_[b], nodes_[c]);
      default: {
        const Type given = program.instructions[a].type;
        const Node second = operand_count(op) == 2 ? nodes_[b] : kNone;
        return is_real(given) ? graph_.on_reals(op, given, nodes_[a], second)
                              : graph_.on_integers(op, nodes_[a], second);
      }
    }
  }

  const Operands& operands_;
  Extents extents_;
  Graph graph_;
  Routine routine_;
  std::vector<Node> nodes_;    // By instruction,
  std::vector<Place> places_;  // like these.
  std::map<int64_t, Bounds> capture_bounds_;
};

template <class Test>
bool has_any(const Program& program, Test test) {
  return std::any_of(program.instructions.begin(), program.instructions.end(), test);
}

Routine in_narrowest_lanes(const Program& program, Purpose purpose, const Operands& operands,
                           Extents extents, const BlockTable* table, const Program* memo) {
  const auto is_double = [](const Instruction& each) { return each.type == Type::kFloat64; };
  if (operands.score_type != Type::kFloat64 && !has_any(program, is_double) &&
      !(memo && has_any(*memo, is_double))) {
    if (auto narrow = Lowering(operands, extents, false).run(program, purpose, table, memo))
      return std::move(*narrow);
  }
  return *Lowering(operands, extents, true).run(program, purpose, table, memo);
}

}  // namespace

Routine lower(const Program& program, Purpose purpose, const Operands& operands, Extents extents,
              const BlockTable* table) {
  return in_narrowest_lanes(program, purpose, operands, extents, table, nullptr);
}

BackwardRoutines lower_backward(const Program& score, const Program& gradient,
                                const Operands& operands, Extents extents) {
  const auto keeping = [&](const Program* memo) {
    return in_narrowest_lanes(score, Purpose::kScores, operands, extents, nullptr, memo);
  };
  Routine whole = lower(gradient, Purpose::kGradient, operands, extents);
  if (!whole.reads_score) return {keeping(nullptr), std::move(whole)};

  const Type type = operands.score_type;
  const Instruction memo{Op::kScore, type, 0, 0, 0}, grad{Op::kGrad, type, 0, 0, 0};
  if (has_any(gradient, [](const Instruction& each) { return each.op == Op::kAccumulate; })) {
    const Program old_score{{memo}, 0};
    return {keeping(&old_score), std::move(whole)};
  }
  const Program chain_rule{{memo, grad, {Op::kMul, type, 0, 1, 0}}, 2};
  return {keeping(&gradient), lower(chain_rule, Purpose::kGradient, operands, extents)};
}

}  // namespace sdpa::cpu
