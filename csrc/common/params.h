// What a kernel is told about one call: pointers, strides and numbers, with no torch types.
// docs/ops.md gives the meaning of each field; csrc/bindings has checked them all.
#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/portability.h"

namespace sdpa {

namespace cpu {
class Functions;
}

// A (batch, head, row, column) tensor. Strides count elements, and are 0 where it is broadcast.
struct TensorView {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  SDPA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  SDPA_HOST_DEVICE Element* at(int64_t batch, int64_t head, int64_t row = 0) const {
    return static_cast<Element*>(data) + batch * batch_stride + head * head_stride +
           row * row_stride;
  }
};

// Contiguous int32 tables that place sequences in the tensors. Any may be null.
struct SequenceTables {
  const int32_t* cu_seqlens_q = nullptr;
  const int32_t* cu_seqlens_k = nullptr;
  const int32_t* key_starts = nullptr;
  const int32_t* key_ends = nullptr;
  const int32_t* cache_index = nullptr;
  const int32_t* block_table = nullptr;  // (sequences, pages_per_sequence)
  int64_t pages_per_sequence = 0;
};

// Which keys a row sees, by their distance from its position on the diagonal.
struct Window {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;  // Leaves room to add positions.

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  int64_t diagonal = 0;
  bool bottom_right = false;
};

struct Dropout {
  const int64_t* seed = nullptr;  // Null turns dropout off.
  uint32_t threshold = 0;         // A weight is kept when its 16 random bits are at least this.
  double keep_scale = 1;
  int64_t batch_offset = 0;
  int64_t head_offset = 0;
  int64_t row_offset = 0;
  int64_t key_offset = 0;
};

struct ForwardParams {
  int64_t sequences = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t rows = 0;         // Of the query tensor: all sequences' together when they are packed.
  int64_t keys = 0;         // Likewise of the key tensor; the page size when it is paged.
  int64_t key_batches = 0;  // The key tensor's first size: batch entries or pages.
  int64_t max_rows = 0;     // No sequence has more rows,
  int64_t max_keys = 0;     // or more keys.
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  TensorView query, key, value, mask;
  TensorView key_scales, value_scales;  // Float32, one for each row of 8-bit keys and values.
  TensorView alibi_slopes;  // (sequence, head), in the accumulation type like the next three.
  TensorView sinks;         // (any, head)
  TensorView row_max, row_sum;
  TensorView out;

  SequenceTables tables;
  Window window;
  Dropout dropout;
  double scale = 1;
  double softcap = 0;
  int64_t num_splits = 0;
  bool for_backward = false;
  bool may_decode = true;                     // The passes over tangents have tiled kernels only.
  const cpu::Functions* functions = nullptr;  // A score function or a block mask.

  SDPA_HOST_DEVICE int64_t key_head(int64_t head) const { return head / (heads / key_heads); }
  SDPA_HOST_DEVICE int64_t value_head(int64_t head) const { return head / (heads / value_heads); }
};

struct BackwardParams : ForwardParams {
  TensorView grad_out, grad_lse;
  TensorView grad_query, grad_key, grad_value;
  // Zero on entry, in the accumulation type; may be null.
  TensorView grad_mask, grad_sinks, grad_alibi_slopes;
  bool key_gradients_are_zero = false;  // On entry, so unseen keys need not be written.
  bool deterministic = false;
};

// A direction in which the inputs move, and how the results then move. A null input is zero.
struct Tangents {
  TensorView query, key, value, mask, sinks, alibi_slopes;
  TensorView out, lse;
};

// It reads `out`, and writes row_max, row_sum and the results' tangents.
struct TangentParams : ForwardParams {
  Tangents tangents;
};

// What it writes in place of each gradient is that gradient's tangent.
struct BackwardTangentParams : BackwardParams {
  Tangents tangents;
  TensorView tangent_grad_out, tangent_grad_lse;
};

}  // namespace sdpa
