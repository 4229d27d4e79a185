#include "cpu/programs/bounds.h"

#include <algorithm>
#include <limits>

namespace sdpa::cpu {
namespace {

template <class Combine>
Bounds at_corners(Bounds a, Bounds b, Combine combine) {
  if (!std::isfinite(a.size() + b.size())) return {};
  const auto [least, most] = std::minmax({combine(a.least, b.least), combine(a.least, b.most),
                                          combine(a.most, b.least), combine(a.most, b.most)});
  return {least, most};
}

Bounds truth(bool always, bool never) {
  return always ? Bounds{-1, -1} : never ? Bounds{0, 0} : kEither;
}

// Bit operations set no bit above their operands' highest.
Bounds of_bits(Op op, Bounds a, Bounds b) {
  if (op == Op::kAnd && (a.least >= 0 || b.least >= 0))
    return {0, std::fmin(a.least >= 0 ? a.most : INFINITY, b.least >= 0 ? b.most : INFINITY)};
  if (op == Op::kOr && (a.is(-1) || b.is(-1))) return {-1, -1};
  const Bounds both = a.hull(b);
  if (both.lies_in(-1, 0)) return kEither;
  if (!std::isfinite(both.size())) return {};
  const double power = std::ldexp(1, std::ilogb(std::fmax(both.size(), 1)) + 1);
  return {both.least < 0 ? -power : 0, power - 1};
}

Bounds unwrapped_bounds(Op op, Bounds a, Bounds b) {
  switch (op) {
    case Op::kAdd:
      return {a.least + b.least, a.most + b.most};
    case Op::kSub:
      return {a.least - b.most, a.most - b.least};
    case Op::kMul:
      return at_corners(a, b, [](double x, double y) { return x * y; });
    case Op::kAbs:
      return {std::max({a.least, -a.most, 0.0}), a.size()};
    case Op::kNot:
      return {-1 - a.most, -1 - a.least};
    case Op::kFloorDiv:
      if (b.least <= 0 && b.most >= 0) return {-a.size(), a.size()};
      return at_corners(a, b, [](double x, double y) { return std::floor(x / y); });
    case Op::kRemainder:
      return {std::fmin(b.least + 1, 0), std::fmax(b.most - 1, 0)};
    case Op::kShiftLeft:
      if (b.most > 63) return {};
      return at_corners(a, {0, std::fmax(b.most, 0)},
                        [](double x, double y) { return std::ldexp(x, int(y)); })
          .hull({0, 0});
    case Op::kShiftRight:
      if (!b.lies_in(0, 63)) return a.hull({-1, 0});
      return at_corners(a, b,
                        [](double x, double y) { return std::floor(std::ldexp(x, -int(y))); });
    default:
      return of_bits(op, a, b);
  }
}

template <class Element>
void widen_to_hold(const Element* first, const Capture& capture, size_t dim, Element& least,
                   Element& most) {
  const bool is_scalar = capture.sizes.empty(), is_last = dim + 1 >= capture.sizes.size();
  const int64_t stride = is_scalar ? 0 : capture.strides[dim];
  const int64_t count = stride == 0 ? 1 : capture.sizes[dim];
  if (!is_last) {
    for (int64_t i = 0; i < count; ++i)
      widen_to_hold(first + i * stride, capture, dim + 1, least, most);
    return;
  }
  Element low = least, high = most;
  for (int64_t i = 0; i < count; ++i) {
    low = std::min(low, first[i * stride]);
    high = std::max(high, first[i * stride]);
  }
  least = low, most = high;
}

template <class Element>
Bounds read_bounds(const Capture& capture) {
  const auto* first = static_cast<const Element*>(capture.data);
  Element least = *first, most = *first;
  widen_to_hold(first, capture, 0, least, most);
  return Bounds{double(least), double(most)}.if_exact();
}

template <class Element>
constexpr Bounds kAllOf{std::numeric_limits<Element>::min(), std::numeric_limits<Element>::max()};

}  // namespace

Bounds integer_bounds(Op op, Bounds a, Bounds b) {
  switch (op) {
    case Op::kMin:
      return {std::fmin(a.least, b.least), std::fmin(a.most, b.most)};
    case Op::kMax:
      return {std::fmax(a.least, b.least), std::fmax(a.most, b.most)};
    case Op::kEq:
      return truth(a.most == b.least && a.least == b.most, a.most < b.least || b.most < a.least);
    case Op::kLt:
      return truth(a.most < b.least, b.most <= a.least);
    case Op::kLe:
      return truth(a.most <= b.least, b.most < a.least);
    default:
      return unwrapped_bounds(op, a, b).if_exact();
  }
}

// Only a cast to an integer reads these, so they need not be tight.
Bounds real_bounds(Op op, Bounds a, Bounds b) {
  const auto within = [](double size) {
    constexpr double kRounding = 1 + 0x1p-16;
    return size < INFINITY ? Bounds{-size * kRounding, size * kRounding} : Bounds{};
  };
  switch (op) {
    case Op::kAdd:
    case Op::kSub:
      return within(a.size() + b.size());
    case Op::kMul:
      return within(a.size() * b.size());
    case Op::kDiv:
      return b.least == b.most ? within(a.size() / b.size()) : Bounds{};
    case Op::kMin:
    case Op::kMax:
      return within(a.hull(b).size());
    case Op::kAbs:
    case Op::kFmod:
    case Op::kFloor:
    case Op::kRound:
      return within(a.size() + 1);
    case Op::kSqrt:
      return within(std::sqrt(a.size()));
    case Op::kLog:
    case Op::kLog2:
    case Op::kLog1p:
      return within(1075);  // The least double is 2^-1074.
    case Op::kAtan2:
      return within(4);
    default:
      return is_comparison(op) ? kEither : op >= Op::kTanh ? within(1) : Bounds{};
  }
}

Bounds bounds_of(Type type) {
  switch (type) {
    case Type::kBool:
      return kEither;
    case Type::kUint8:
      return kAllOf<uint8_t>;
    case Type::kInt8:
      return kAllOf<int8_t>;
    case Type::kInt16:
      return kAllOf<int16_t>;
    case Type::kInt32:
      return kAllOf<int32_t>;
    case Type::kInt64:
    case Type::kFloat16:
    case Type::kBFloat16:
    case Type::kFloat32:
    case Type::kFloat64:
      break;
  }
  return {};
}

Bounds bounds_of(const Capture& capture, int64_t budget) {
  const bool is_cheap = capture.elements() > 0 && capture.elements() <= budget;
  if (is_cheap && capture.type == Type::kInt64) return read_bounds<int64_t>(capture);
  if (is_cheap && capture.type == Type::kInt32) return read_bounds<int32_t>(capture);
  return bounds_of(capture.type);
}

}  // namespace sdpa::cpu
