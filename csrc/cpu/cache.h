// Rotary embedding, quantising, and writing new tokens into a KV cache.
#pragma once

#include "common/params.h"
#include "cpu/threads.h"

namespace sdpa::cpu {

// Turns the first 2 * pairs columns of a row by the angles of one position.
struct Rotation {
  TensorView cos, sin;  // (position, pair), in the first two dimensions of the views.
  int64_t pairs = 0;    // 0 leaves rows as they are.
  bool interleaved = true;
};

struct RotaryParams {
  int64_t sequences = 0, heads = 0, rows = 0, dim = 0;
  TensorView in, out;
  Rotation rotation;
  const int32_t* positions = nullptr;  // Of each sequence's row 0,
  bool advance = true;                 // and of all its rows unless they advance.
};

// The cache is described as attention will see it afterwards: `key` and `value` are the caches,
// and each sequence's last `rows` keys are the ones to write. 8-bit caches get their scales too.
struct AppendParams : ForwardParams {
  TensorView new_key, new_value;
  Rotation rotation;       // Of the keys. A key's position is its slot, left padding included.
  bool is_latent = false;  // The 8-bit values are columns of the keys, so they share their scales.
};

struct QuantizeParams {
  int64_t batch = 0, heads = 0, rows = 0, dim = 0;
  TensorView in, out, scales;
};

void rotary(const RotaryParams& params, const ThreadPool& pool);
void append(const AppendParams& params, const ThreadPool& pool);
void quantize(const QuantizeParams& params, const ThreadPool& pool);

}  // namespace sdpa::cpu
