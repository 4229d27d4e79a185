// Scratch memory, and a two-dimensional view of it.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "common/range.h"

namespace sdpa::cpu {

constexpr int64_t kCacheLine = 64;

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// An uninitialised matrix whose rows are whole cache lines, so that vectors never straddle two
// and may run past the last column. Throws std::bad_alloc.
template <class T>
class Buffer : public Matrix<T> {
  static constexpr int64_t kPerLine = kCacheLine / sizeof(T);

 public:
  Buffer() = default;
  Buffer(int64_t rows, int64_t columns) {
    this->stride = round_up(columns, kPerLine);
    size_t bytes;
    if (__builtin_mul_overflow(rows, this->stride * sizeof(T), &bytes)) throw std::bad_alloc();
    if (bytes == 0) return;
    // Aligning by hand is several times cheaper than an aligned malloc.
    storage_.reset(new char[bytes + kCacheLine - 1]);
    const auto address = reinterpret_cast<uintptr_t>(storage_.get());
    this->data = reinterpret_cast<T*>(storage_.get() + -address % kCacheLine);
  }

  // With an odd number of lines to a row, walking down a column visits every cache set.
  static Buffer for_column_walks(int64_t rows, int64_t columns) {
    return Buffer(rows, (ceil_div(columns, kPerLine) | 1) * kPerLine);
  }

 private:
  std::unique_ptr<char[]> storage_;
};

// Objects that own scratch memory, all built from the same arguments.
template <class T, class... Arguments>
std::vector<T> several(int64_t count, const Arguments&... arguments) {
  std::vector<T> objects;
  objects.reserve(count);
  for (int64_t i = 0; i < count; ++i) objects.emplace_back(arguments...);
  return objects;
}

}  // namespace sdpa::cpu
