// Test tensors. Each owns exactly the bytes that it spans, so that ASan sees the least overrun, and
// every element that was never set is a NaN.
#pragma once

#include <array>
#include <vector>

#include "common/range.h"
#include "cpu/elements.h"

namespace sdpa::test {

using Shape = std::array<int64_t, 4>;

inline int64_t element_count(const Shape& shape) {
  return shape[0] * shape[1] * shape[2] * shape[3];
}

// Calls visit(index) for every element of a shape.
template <class Visit>
void for_each_index(const Shape& shape, Visit visit) {
  for (int64_t batch = 0; batch < shape[0]; ++batch) {
    for (int64_t head = 0; head < shape[1]; ++head) {
      for (int64_t row = 0; row < shape[2]; ++row) {
        for (int64_t column = 0; column < shape[3]; ++column)
          visit(Shape{batch, head, row, column});
      }
    }
  }
}

// How the dimensions nest in memory, outermost first, and by how much each one's stride is padded.
struct Layout {
  std::array<int, 4> order{0, 1, 2, 3};
  Shape gaps{};
};

class Tensor {
 public:
  Tensor() = default;

  // As in the bindings, a dimension of size 1 has stride 0, and so broadcasts.
  Tensor(Dtype dtype, Shape shape, Layout layout = {}) : dtype_(dtype), shape_(shape) {
    int64_t span = 1;
    for (int place = 3; place >= 0; --place) {
      const int dim = layout.order[place];
      strides_[dim] = shape[dim] == 1 && dim != 3 ? 0 : span + layout.gaps[dim];
      span += larger(shape[dim] - 1, 0) * strides_[dim];
    }
    if (element_count(shape)) bytes_.assign(span * element_bytes(dtype), 0xFF);
  }

  void broadcast_columns() { strides_[3] = shape_[3] == 1 ? 0 : strides_[3]; }

  explicit operator bool() const { return !bytes_.empty(); }
  Dtype dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const std::vector<uint8_t>& bytes() const { return bytes_; }

  TensorView view() const {
    void* data = bytes_.empty() ? nullptr : const_cast<uint8_t*>(bytes_.data());
    return {data, dtype_, strides_[0], strides_[1], strides_[2], strides_[3]};
  }

  // A boolean reads as the bias that it stands for.
  double get(const Shape& index) const {
    const uint8_t* place = &bytes_[offset(index)];
    const auto read = [place](auto element) -> double {
      std::memcpy(&element, place, sizeof element);
      return cpu::widen(element);
    };
    if (dtype_ == Dtype::kFloat64) return read(double{});
    return cpu::with_mask_element<float>(dtype_, read);
  }

  void set(const Shape& index, double value) {
    uint8_t* place = &bytes_[offset(index)];
    const auto write = [=](auto element) {
      element = cpu::narrow<decltype(element)>(value);
      std::memcpy(place, &element, sizeof element);
    };
    if (dtype_ == Dtype::kBool) {
      *place = value == 0;
    } else if (dtype_ == Dtype::kFloat64) {
      write(double{});
    } else {
      cpu::with_element<float>(dtype_, write);
    }
  }

  void fill(double value) {
    for_each_index(shape_, [&](const Shape& index) { set(index, value); });
  }

 private:
  int64_t offset(const Shape& index) const {
    int64_t elements = 0;
    for (int dim = 0; dim < 4; ++dim) elements += index[dim] * strides_[dim];
    return elements * element_bytes(dtype_);
  }

  Dtype dtype_ = Dtype::kFloat32;
  Shape shape_{}, strides_{};
  std::vector<uint8_t> bytes_;
};

}  // namespace sdpa::test
