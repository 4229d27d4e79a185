// sdpa/_core/programs/reading.py has the same rules.
#include <optional>
#include <stdexcept>
#include <string>

#include "cpu/programs/program.h"

namespace sdpa::cpu {
namespace {

constexpr size_t kHeaderWords = 3, kInstructionWords = 5;

bool takes(Op op, Type type) {
  const bool is_float = type == Type::kFloat32 || type == Type::kFloat64;
  if (op >= Op::kDiv) return is_float;
  if (op >= Op::kFloorDiv) return type == Type::kInt64;
  return type == Type::kInt64 || (op >= Op::kAnd ? type == Type::kBool : is_float);
}

class Checker {
 public:
  Checker(Role role, const Operands& operands) : role_(role), operands_(operands) {}

  bool take(const int64_t* words) {
    if (!is_below(words[0], size_t(Op::kCos) + 1) || !is_below(words[1], size_t(Type::kInt32) + 1))
      return false;
    const Instruction next{Op(words[0]), Type(words[1]), words[2], words[3], words[4]};
    if (!is_sound(next)) return false;
    dims_left_.push_back(next.op == Op::kCapture ? operands_.captures[next.a].sizes.size()
                         : next.op == Op::kIndex ? dims_left_[next.a] - 1
                                                 : kNone);
    program.instructions.push_back(next);
    return true;
  }

  // The type of an earlier instruction, if it gives a value.
  std::optional<Type> value(int64_t at) const {
    if (!is_below(at, dims_left_.size()) || dims_left_[at] != kNone) return std::nullopt;
    const Instruction& source = program.instructions[at];
    return source.op == Op::kAccumulate ? std::nullopt : std::optional(source.type);
  }

  Program program;

 private:
  static bool is_below(int64_t number, size_t limit) { return uint64_t(number) < limit; }

  bool is_sound(const Instruction& next) const {
    const auto [op, type, a, b, c] = next;
    if (op >= Op::kAdd) {
      const std::optional<Type> given = value(a);
      return given && takes(op, *given) && (operand_count(op) == 1 || value(b) == given) &&
             type == (is_comparison(op) ? Type::kBool : *given);
    }
    const int64_t dims_left = is_below(a, dims_left_.size()) ? dims_left_[a] : kNone;
    const Type element = dims_left == kNone ? Type::kBool : program.instructions[a].type;
    switch (op) {
      case Op::kScore:
        return role_ != Role::kMask && type == operands_.score_type;
      case Op::kGrad:
        return role_ == Role::kGradient && type == operands_.score_type;
      case Op::kConstant:
        return type == arithmetic_type(type) && (type != Type::kBool || is_below(a, 2));
      case Op::kInteger:
        return type == Type::kInt64 && is_below(a, operands_.integers.size());
      case Op::kCapture:
        return is_below(a, operands_.captures.size()) && type == operands_.captures[a].type;
      case Op::kIndex:
        return dims_left > 0 && type == element && value(b) == Type::kInt64;
      case Op::kInRange:
        return dims_left != kNone && type == Type::kBool;
      case Op::kLoad:
        return dims_left == 0 && type == element;
      case Op::kAccumulate:
        return role_ == Role::kGradient && dims_left == 0 && is_real(element) &&
               type == arithmetic_type(element) && value(b) == type;
      case Op::kCast:
        return value(a).has_value();
      case Op::kDetach:
        return value(a) == type;
      case Op::kWhere:
        return value(a) == Type::kBool && value(b) == type && value(c) == type;
      default:
        return type == Type::kInt64;  // The four indices.
    }
  }

  Role role_;
  const Operands& operands_;
  std::vector<int64_t> dims_left_;  // Of each place, and kNone for other instructions.
};

}  // namespace

Program read_program(const std::vector<int64_t>& words, Role role, const Operands& operands) {
  using std::to_string;
  const auto refusal = [role](const std::string& reason) {
    const char* names[] = {"score", "mask", "gradient"};
    return std::runtime_error("sdpa: " + std::string(names[int(role)]) + "_program " + reason);
  };
  if (words.size() > kHeaderWords + kInstructionWords * kMostInstructions)
    throw refusal("has more than " + to_string(kMostInstructions) + " instructions");
  if (!words.empty() && words[0] != kProgramVersion) {
    throw refusal("has format version " + to_string(words[0]) + ", but this sdpa reads " +
                  to_string(kProgramVersion));
  }
  if (words.size() < kHeaderWords || (words.size() - kHeaderWords) % kInstructionWords)
    throw refusal("is cut short at " + to_string(words.size()) + " words");

  Checker checker(role, operands);
  for (size_t first = kHeaderWords; first < words.size(); first += kInstructionWords) {
    if (!checker.take(&words[first]))
      throw refusal("is malformed at instruction " + to_string(first / kInstructionWords));
  }
  const int64_t result = checker.program.result = words[1];
  const int64_t fault = checker.program.fault = words[2];
  if (checker.value(result) != (role == Role::kMask ? Type::kBool : operands.score_type) ||
      (fault != kNone && checker.value(fault) != Type::kBool))
    throw refusal("has a result or a fault of the wrong type");
  return std::move(checker.program);
}

}  // namespace sdpa::cpu
