// The dtypes of tensors.
//
// A switch over them names every one and has no default, so that the compiler points out each place
// that a new one must reach. Whatever falls out of such a switch ends in `unexpected`.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace sdpa {

enum class Dtype : int32_t { kBool, kFloat16, kBFloat16, kFloat32, kFloat64, kInt8, kFloat8 };

// The bindings refuse such a call, so this is a bug of ours. Worker threads cannot throw.
[[noreturn]] __attribute__((cold, noinline)) inline void unexpected(Dtype dtype) {
  std::fprintf(stderr, "sdpa: a kernel has no code for dtype %d\n", static_cast<int>(dtype));
  std::abort();
}

constexpr int64_t element_bytes(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBool:
    case Dtype::kInt8:
    case Dtype::kFloat8:
      return 1;
    case Dtype::kFloat16:
    case Dtype::kBFloat16:
      return 2;
    case Dtype::kFloat32:
      return 4;
    case Dtype::kFloat64:
      return 8;
  }
  unexpected(dtype);
}

constexpr const char* name_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBool:
      return "bool";
    case Dtype::kFloat16:
      return "float16";
    case Dtype::kBFloat16:
      return "bfloat16";
    case Dtype::kFloat32:
      return "float32";
    case Dtype::kFloat64:
      return "float64";
    case Dtype::kInt8:
      return "int8";
    case Dtype::kFloat8:
      return "float8_e4m3fn";
  }
  unexpected(dtype);
}

}  // namespace sdpa
