// The KV cache's operators (see docs/ops.md): their schemas and CPU kernels.
#include "cpu/cache.h"

#include <torch/csrc/stable/library.h>

#include "bindings/sequences.h"
#include "bindings/tensors.h"
#include "bindings/thread_pool.h"

namespace sdpa::bindings {
namespace {

// These operators take (batch, length, heads, dim); the kernels' views put heads second.
enum Dimension { kBatch, kLength, kHeads, kDim };

TensorView heads_second(TensorView view) {
  std::swap(view.head_stride, view.row_stride);
  return view;
}

void check_floating(const Argument& argument) {
  argument.check_dtype(
      {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half, ScalarType::Double});
}

// For the rows of `x`, of which each sequence takes `span` positions from its own `first`.
cpu::Rotation read_rotation(const Tensor& rotary_cos, const Tensor& rotary_sin, bool interleaved,
                            const Argument& x, const int32_t* first, int64_t span) {
  const Argument cos("rotary_cos", rotary_cos, 2, x), sin("rotary_sin", rotary_sin, 2, x);
  const int64_t positions = cos.sizes[0], pairs = cos.sizes[1];
  cos.check_dtype({x.dtype, ScalarType::Float});
  sin.check_dtype({cos.dtype});
  sin.check_shape({positions, pairs}, "like rotary_cos");
  SDPA_CHECK(pairs <= x.sizes[kDim] / 2,
             "rotary_cos must have at most head dim / 2 = ", x.sizes[kDim] / 2,
             " columns, got shape ", ShapeOf{cos});
  for (int64_t i = 0; i < x.sizes[kBatch] && x.sizes[kLength] > 0; ++i) {
    SDPA_CHECK(0 <= first[i] && span <= positions - first[i], "rotary_cos has positions 0 to ",
               positions - 1, ", but cache_seqlens puts sequence ", i, " at ", first[i], " to ",
               first[i] + span - 1);
  }
  return {cos.view(), sin.view(), pairs, interleaved};
}

Tensor rotary(Tensor x, Tensor rotary_cos, Tensor rotary_sin, Tensor positions, bool interleaved,
              bool advance) {
  const Argument in("x", x, 4);
  check_floating(in);
  cpu::RotaryParams params;
  params.sequences = in.sizes[kBatch];
  params.rows = in.sizes[kLength];
  params.heads = in.sizes[kHeads];
  params.dim = in.sizes[kDim];
  params.advance = advance;
  TableReader reader(in);
  params.positions = reader.read("positions", positions, params.sequences);
  params.rotation = read_rotation(rotary_cos, rotary_sin, interleaved, in, params.positions,
                                  advance ? params.rows : 1);

  Tensor out =
      in.new_contiguous({params.sequences, params.rows, params.heads, params.dim}, in.dtype);
  params.in = heads_second(in.view());
  params.out = heads_second(Argument("out", out, 4).mutable_view());
  cpu::rotary(params, torch_thread_pool());
  return out;
}

std::tuple<Tensor, Tensor> quantize(Tensor x, ScalarType dtype) {
  const Argument in("x", x, 4);
  check_floating(in);
  SDPA_CHECK(dtype == ScalarType::Char || dtype == ScalarType::Float8_e4m3fn,
             "dtype must be int8 or float8_e4m3fn, got ", NameOf{dtype});
  const auto [batch, heads, rows, dim] = in.sizes;
  const Tensor out = in.new_contiguous({batch, heads, rows, dim}, dtype);
  const Tensor scales = in.new_contiguous({batch, heads, rows}, ScalarType::Float);
  cpu::quantize({batch, heads, rows, dim, in.view(), Argument("out", out, 4).mutable_view(),
                 Argument("scales", scales, 3).mutable_view()},
                torch_thread_pool());
  return {out, scales};
}

void check_writable(const Argument& cache) {
  for (int dim = 0; dim < cache.rank; ++dim) {
    SDPA_CHECK(cache.strides[dim] != 0 || cache.sizes[dim] <= 1 || cache.tensor.numel() == 0,
               cache.name, " must have memory of its own for every element to be written, got a",
               " tensor expanded along dimension ", dim);
  }
}

void check_fits(const Argument& tokens, const Argument& cache, const cpu::AppendParams& params) {
  tokens.check_shape({params.sequences, params.rows, cache.sizes[kHeads], cache.sizes[kDim]},
                     "(batch, new tokens, cache heads, cache dim)");
  check_writable(cache);
}

TensorView scales_of(const Argument& cache, const char* name, const Tensor& tensor) {
  const Argument scales(name, tensor, 3, cache);
  scales.check_dtype({ScalarType::Float});
  scales.check_shape({cache.sizes[kBatch], cache.sizes[kLength], cache.sizes[kHeads]},
                     "(its cache's, less the last dimension)");
  check_writable(scales);
  return heads_second(scales.mutable_view());
}

// Whether each row of the 8-bit values is some columns of a row of the keys.
bool is_latent(const cpu::AppendParams& params) {
  const TensorView &key = params.key, &value = params.value;
  const int64_t offset =
      reinterpret_cast<intptr_t>(value.data) - reinterpret_cast<intptr_t>(key.data);
  return params.key_heads == params.value_heads && key.batch_stride == value.batch_stride &&
         key.head_stride == value.head_stride && key.row_stride == value.row_stride &&
         key.column_stride == 1 && value.column_stride == 1 && 0 <= offset &&
         offset < params.key_dim && offset + params.value_dim <= params.key_dim;
}

// Checks the tables that place each sequence, and fills `ends` with the lengths after the append.
void place_sequences(cpu::AppendParams& params, const int32_t* lengths, int64_t lookback,
                     int32_t* ends) {
  SequenceTables& tables = params.tables;
  SDPA_CHECK(!tables.block_table || !tables.cache_index,
             "cache_batch_idx must be None when block_table is given");
  SDPA_CHECK(tables.block_table || tables.cache_index || params.sequences <= params.key_batches,
             "k_cache must have an entry for each of ", params.sequences, " sequences, got ",
             params.key_batches);
  const int64_t slots = params.keys * (tables.block_table ? tables.pages_per_sequence : 1);
  const int64_t capacity = std::min<int64_t>(slots, INT32_MAX);
  for (int64_t i = 0; i < params.sequences; ++i) {
    SDPA_CHECK(lengths[i] >= 0, "cache_seqlens[", i, "] must not be negative, got ", lengths[i]);
    SDPA_CHECK(lengths[i] + params.rows <= capacity, "cache_seqlens[", i, "] is ", lengths[i],
               ", so appending ", params.rows, " would exceed the cache's capacity of ", capacity);
    ends[i] = static_cast<int32_t>(lengths[i] + params.rows);
  }
  tables.key_ends = ends;
  check_table_values(params, lookback < 0 ? capacity : larger(lookback, params.rows));
}

Tensor append(Tensor k_cache, Tensor v_cache, OptionalTensor k_scales, OptionalTensor v_scales,
              Tensor k, Tensor v, Tensor cache_seqlens, OptionalTensor cache_leftpad,
              OptionalTensor cache_batch_idx, OptionalTensor block_table, OptionalTensor rotary_cos,
              OptionalTensor rotary_sin, bool interleaved, int64_t query_positions,
              int64_t lookback) {
  const Argument keys("k_cache", k_cache, 4), values("v_cache", v_cache, 4, keys);
  const Argument new_keys("k", k, 4, keys), new_values("v", v, 4, keys);
  cpu::AppendParams params;
  params.sequences = new_keys.sizes[kBatch];
  params.rows = new_keys.sizes[kLength];
  params.key_batches = keys.sizes[kBatch];
  params.keys = keys.sizes[kLength];
  params.key_heads = keys.sizes[kHeads];
  params.key_dim = keys.sizes[kDim];
  params.value_heads = values.sizes[kHeads];
  params.value_dim = values.sizes[kDim];

  if (k_scales) {
    keys.check_dtype({ScalarType::Char, ScalarType::Float8_e4m3fn});
    check_floating(new_keys);
    params.key_scales = scales_of(keys, "k_scales", *k_scales);
    params.value_scales = scales_of(values, "v_scales", *v_scales);
  } else {
    check_floating(keys);
    new_keys.check_dtype({keys.dtype});
  }
  new_values.check_dtype({new_keys.dtype});
  values.check_dtype({keys.dtype});
  values.check_shape({params.key_batches, params.keys, params.value_heads, params.value_dim},
                     "with k_cache's slots");
  check_fits(new_keys, keys, params);
  check_fits(new_values, values, params);

  TableReader reader(keys);
  SequenceTables& tables = params.tables;
  const int32_t* lengths = reader.read("cache_seqlens", cache_seqlens, params.sequences);
  tables.key_starts = reader.read("cache_leftpad", cache_leftpad, params.sequences);
  tables.cache_index = reader.read("cache_batch_idx", cache_batch_idx, params.sequences);
  tables.pages_per_sequence = -1;
  tables.block_table =
      reader.read("block_table", block_table, params.sequences, tables.pages_per_sequence);
  Tensor ends = keys.new_contiguous({params.sequences}, ScalarType::Int);
  place_sequences(params, lengths, lookback, static_cast<int32_t*>(ends.mutable_data_ptr()));

  SDPA_CHECK(rotary_cos.has_value() == rotary_sin.has_value(),
             "rotary_cos and rotary_sin must be given together");
  if (rotary_cos) {
    const int64_t span = larger(params.rows, query_positions);
    params.rotation = read_rotation(*rotary_cos, *rotary_sin, interleaved, new_keys, lengths, span);
  }

  params.key = heads_second(keys.mutable_view());
  params.value = heads_second(values.mutable_view());
  params.new_key = heads_second(new_keys.view());
  params.new_value = heads_second(new_values.view());
  params.is_latent = k_scales && is_latent(params);
  SDPA_CHECK(
      !params.key_scales || params.is_latent || params.key_scales.data != params.value_scales.data,
      "k_scales and v_scales must be two tensors, unless v_cache is a view of k_cache");
  cpu::append(params, torch_thread_pool());
  return ends;
}

Tensor cache_append(Tensor k_cache, Tensor v_cache, Tensor k, Tensor v, Tensor cache_seqlens,
                    OptionalTensor cache_leftpad, OptionalTensor cache_batch_idx,
                    OptionalTensor block_table, OptionalTensor rotary_cos,
                    OptionalTensor rotary_sin, bool interleaved, int64_t query_positions,
                    int64_t lookback) {
  return append(k_cache, v_cache, {}, {}, k, v, cache_seqlens, cache_leftpad, cache_batch_idx,
                block_table, rotary_cos, rotary_sin, interleaved, query_positions, lookback);
}

Tensor quantized_cache_append(Tensor k_cache, Tensor v_cache, Tensor k_scales, Tensor v_scales,
                              Tensor k, Tensor v, Tensor cache_seqlens,
                              OptionalTensor cache_leftpad, OptionalTensor cache_batch_idx,
                              OptionalTensor block_table, OptionalTensor rotary_cos,
                              OptionalTensor rotary_sin, bool interleaved, int64_t query_positions,
                              int64_t lookback) {
  return append(k_cache, v_cache, k_scales, v_scales, k, v, cache_seqlens, cache_leftpad,
                cache_batch_idx, block_table, rotary_cos, rotary_sin, interleaved, query_positions,
                lookback);
}

}  // namespace

#define SDPA_APPEND_ARGUMENTS                                                         \
  "Tensor k, Tensor v, Tensor cache_seqlens, Tensor? cache_leftpad=None, "            \
  "Tensor? cache_batch_idx=None, Tensor? block_table=None, Tensor? rotary_cos=None, " \
  "Tensor? rotary_sin=None, bool interleaved=True, SymInt query_positions=0, "        \
  "SymInt lookback=-1) -> Tensor"

STABLE_TORCH_LIBRARY_FRAGMENT(sdpa, library) {
  library.def(
      "rotary(Tensor x, Tensor rotary_cos, Tensor rotary_sin, Tensor positions, "
      "bool interleaved=True, bool advance=True) -> Tensor");
  library.def("quantize(Tensor x, ScalarType dtype) -> (Tensor values, Tensor scales)");
  library.def("cache_append(Tensor(a!) k_cache, Tensor(b!) v_cache, " SDPA_APPEND_ARGUMENTS);
  library.def(
      "quantized_cache_append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) k_scales, "
      "Tensor(d!) v_scales, " SDPA_APPEND_ARGUMENTS);
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("rotary", TORCH_BOX(&rotary));
  library.impl("cache_append", TORCH_BOX(&cache_append));
  library.impl("quantized_cache_append", TORCH_BOX(&quantized_cache_append));
  library.impl("quantize", TORCH_BOX(&quantize));
}

}  // namespace sdpa::bindings
