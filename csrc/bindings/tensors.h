// From torch's stable-ABI tensors to the kernels' views, and the wording of argument errors.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <sstream>
#include <stdexcept>

#include "common/params.h"

namespace sdpa::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Reaches Python as a RuntimeError.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error("sdpa: " + message.str());
}

// A macro, so that the message's parts are evaluated only on failure.
#define SDPA_CHECK(condition, ...)                         \
  do {                                                     \
    if (!(condition)) ::sdpa::bindings::fail(__VA_ARGS__); \
  } while (false)

template <class Number>
void check_between(const char* name, Number value, Number least, Number most) {
  SDPA_CHECK(least <= value && value <= most, name, " must be between ", least, " and ", most,
             ", got ", value);
}

// A tensor argument of at most four dimensions. Its metadata is read once, since each query
// through the stable ABI is a call into libtorch.
struct Argument {
  static constexpr int kMaxRank = 4;
  using Sizes = std::array<int64_t, kMaxRank>;

  // Checks that the tensor has this rank.
  Argument(const char* name, const Tensor& tensor, int rank);

  // Checks the same, and that the tensor is on the other's device.
  Argument(const char* name, const Tensor& tensor, int rank, const Argument& neighbour);

  void check_dtype(std::initializer_list<ScalarType> allowed) const;
  void check_shape(std::initializer_list<int64_t> expected, const char* meaning) const;

  // Of a tensor whose dtype no kernel computes in, such as a seed.
  template <class Element>
  const Element* elements() const {
    return static_cast<const Element*>(tensor.const_data_ptr());
  }

  // Dimensions map to (batch, head, row, column) from the left; those of size 1 broadcast.
  TensorView view() const;
  TensorView mutable_view() const;

  // A new dense tensor on this one's device.
  Tensor new_contiguous(std::initializer_list<int64_t> shape, ScalarType type) const;

  // A new 4-D tensor like this one but for its last size, in this one's memory order.
  Tensor new_in_same_order(int64_t last_size, ScalarType type) const;

  const char* name;
  const Tensor& tensor;
  int rank;
  ScalarType dtype;
  int32_t device_type, device_index;
  Sizes sizes{1, 1, 1, 1}, strides{};
};

// Prints as Python would: "(2, 3)" and "float32".
struct ShapeOf {
  const Argument& argument;
};
struct NameOf {
  ScalarType dtype;
};
std::ostream& operator<<(std::ostream& stream, ShapeOf shape);
std::ostream& operator<<(std::ostream& stream, NameOf name);

// How to begin the message. Tools that shrink a batch on failure look for PyTorch's own words.
inline const char* out_of_memory(int32_t device_type) {
  return device_type == aoti_torch_device_type_cuda() ? "CUDA out of memory. Cannot allocate "
                                                      : "out of memory: cannot allocate ";
}

inline ScalarType accumulation_dtype(ScalarType dtype) {
  return dtype == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

}  // namespace sdpa::bindings
