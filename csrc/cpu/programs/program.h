// A score or mask function as the operators take it. docs/ops.md defines the format, and
// sdpa/_core/programs/format.py has the same numbers.
#pragma once

#include <cstdint>
#include <vector>

namespace sdpa::cpu {

constexpr int64_t kProgramVersion = 1;
constexpr int64_t kMostInstructions = 1 << 15, kMostCaptures = 64, kMostCaptureDims = 8;
constexpr int32_t kNone = -1;  // In the place of an instruction's number.

// Arithmetic takes only the first four: the others are loaded and cast.
// clang-format off
enum class Type : uint8_t {
  kBool, kInt64, kFloat32, kFloat64, kFloat16, kBFloat16, kUint8, kInt8, kInt16, kInt32,
};

enum class Op : uint8_t {
  kScore, kBatch, kHead, kRow, kKey, kGrad, kConstant, kInteger,
  kCapture, kIndex, kInRange, kLoad, kAccumulate, kCast, kDetach, kWhere,
  kAdd, kSub, kMul, kMin, kMax, kAbs, kEq, kLt, kLe,                      // On numbers,
  kAnd, kOr, kXor, kNot,                                                  // on bits,
  kFloorDiv, kRemainder, kShiftLeft, kShiftRight,                         // on integers,
  kDiv, kPow, kFmod, kAtan2, kFloor, kRound, kSqrt, kExp, kExp2, kExpm1,  // and on reals.
  kLog, kLog2, kLog1p, kTanh, kSigmoid, kErf, kSin, kCos,
};
// clang-format on

constexpr bool is_real(Type type) { return Type::kFloat32 <= type && type <= Type::kBFloat16; }
constexpr bool is_comparison(Op op) { return Op::kEq <= op && op <= Op::kLe; }

constexpr Type arithmetic_type(Type type) {
  return type <= Type::kFloat64 ? type : is_real(type) ? Type::kFloat32 : Type::kInt64;
}

// Of an arithmetic instruction.
constexpr int operand_count(Op op) {
  return op == Op::kAbs || op == Op::kNot || op >= Op::kFloor ? 1 : 2;
}

// Its operands are the numbers of earlier instructions.
struct Instruction {
  Op op;
  Type type;
  int64_t a, b, c;
};

struct Program {
  std::vector<Instruction> instructions;
  int64_t result = kNone;
  int64_t fault = kNone;  // True where the result rests on a bad index or a division by zero.
};

// A tensor that a program reads. Strides count elements.
struct Capture {
  const void* data = nullptr;
  Type type = Type::kFloat32;
  std::vector<int64_t> sizes, strides;

  int64_t elements() const {
    int64_t count = 1;
    for (const int64_t size : sizes) count *= size;
    return count;
  }

  // How many elements lie from the first to the last, inclusive.
  int64_t span() const {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    return elements() == 0 ? 0 : last + 1;
  }
};

// What all programs of a call share.
struct Operands {
  Type score_type = Type::kFloat32;
  std::vector<int64_t> integers;
  std::vector<Capture> captures;
};

enum class Role { kScore, kMask, kGradient };

// Checks every instruction, and throws std::runtime_error for a malformed program. One that passes
// may compute nonsense, but touches no memory outside its tensors.
Program read_program(const std::vector<int64_t>& words, Role role, const Operands& operands);

// The number of the captured tensor in which a place lies.
inline int64_t capture_at(const Program& program, int64_t place) {
  while (program.instructions[place].op == Op::kIndex) place = program.instructions[place].a;
  return program.instructions[place].a;
}

}  // namespace sdpa::cpu
