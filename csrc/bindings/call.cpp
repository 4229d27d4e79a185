#include "bindings/call.h"

#include <cmath>
#include <utility>

#include "common/sequence.h"

namespace sdpa::bindings {
namespace {

constexpr Options kOnEveryDevice =
    kWindowLeft | kWindowRight | kBottomRight | kDiagonal | kSoftcap | kAlibiSlopes | kSinks |
    kDropoutP | kSeed | kBatchOffset | kHeadOffset | kRowOffset | kKeyOffset | kCuSeqlensQ |
    kCuSeqlensK | kMaxRows | kMaxKeys | kKeyStarts | kKeyEnds | kCacheIndex | kBlockTable |
    kNumSplits | kWideResults | kDeterministic | kForBackward;

// Like the options' positions, so that no sum of a few overflows.
constexpr int64_t kMostKeys = int64_t{1} << 48;

int64_t window_side(int64_t size) {
  return size == -1 ? Window::kUnbounded : smaller(size, Window::kUnbounded);
}

void check_divides_heads(const Argument& grouped, int64_t heads) {
  const int64_t own = grouped.sizes[1];
  SDPA_CHECK(heads == 0 || (own > 0 && heads % own == 0), "the number of ", grouped.name,
             " heads must divide the query's ", heads, ", got ", own);
}

TensorView writable(const Tensor& result, int rank, bool zeroed = false) {
  if (zeroed) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(result.get()));
  return Argument("a result", result, rank).mutable_view();
}

// A (heads,) tensor, indexed by the view's second dimension.
TensorView by_head(TensorView vector) {
  std::swap(vector.batch_stride, vector.head_stride);
  return vector;
}

TensorView scales_of(const Argument& bytes, const char* name, const Tensor& tensor) {
  const Argument scales(name, tensor, 3, bytes);
  scales.check_dtype({ScalarType::Float});
  const auto size = [&](int dim) { return scales.sizes[dim] == 1 ? 1 : bytes.sizes[dim]; };
  scales.check_shape({size(0), size(1), size(2)}, "(batch, heads, keys), or 1 for any of them,");
  // An empty tensor has no address, but must not pass for an absent one.
  static float nothing = 0;
  return tensor.numel() == 0 ? TensorView{&nothing} : scales.view();
}

bool spans(const int32_t* offsets, int64_t sequences, int64_t total) {
  return offsets[0] == 0 && offsets[sequences] == total;
}

// If so, most of dK and dV is zeros, which one sweep writes faster than a kernel does head by head.
bool sees_few_keys(const ForwardParams& params) {
  const SequenceTables& tables = params.tables;
  if (tables.cu_seqlens_q || tables.cu_seqlens_k || tables.key_starts || tables.key_ends)
    return false;
  return Sequence(params, 0).keys_seen_by_any({0, params.rows}).size() < params.keys / 4;
}

}  // namespace

const Kernels kCpuKernels{"CPU", kOnEveryDevice | kMask | kKeyScales | kValueScales};
const Kernels kCudaKernels{"CUDA", kOnEveryDevice};

Call::Call(const Kernels& kernels, const AttentionArguments& arguments, ForwardParams& params)
    : arguments_(arguments),
      query_("query", arguments.query, 4),
      key_("key", arguments.key, 4, query_),
      value_("value", arguments.value, 4, query_),
      wide_dtype_(accumulation_dtype(query_.dtype)),
      result_dtype_(arguments.wide_results ? wide_dtype_ : query_.dtype),
      tables_(query_) {
  const Options unlisted = given_options(arguments) & ~kernels.options;
  SDPA_CHECK(!unlisted, "the ", kernels.device, " kernels take no ",
             kOptionNames[__builtin_ctzll(unlisted)]);
  check_bounds(arguments);
  read_inputs(params);
  params.window = {window_side(arguments.window_left), window_side(arguments.window_right),
                   arguments.diagonal, arguments.bottom_right};
  read_sequences(params);
  read_score_options(params);
  read_dropout(params.dropout);
  params.num_splits = arguments.num_splits;
  params.for_backward = arguments.for_backward;
}

void Call::read_inputs(ForwardParams& params) const {
  query_.check_dtype(
      {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half, ScalarType::Double});
  if (arguments_.key_scales || arguments_.value_scales) {
    SDPA_CHECK(arguments_.key_scales && arguments_.value_scales,
               "key_scales and value_scales must be given together");
    key_.check_dtype({ScalarType::Char, ScalarType::Float8_e4m3fn});
    params.key_scales = scales_of(key_, "key_scales", *arguments_.key_scales);
    params.value_scales = scales_of(value_, "value_scales", *arguments_.value_scales);
  } else {
    key_.check_dtype({query_.dtype});
  }
  value_.check_dtype({key_.dtype});
  params.heads = query_.sizes[1];
  params.rows = query_.sizes[2];
  params.key_dim = query_.sizes[3];
  params.key_batches = key_.sizes[0];
  params.key_heads = key_.sizes[1];
  params.keys = key_.sizes[2];
  params.value_heads = value_.sizes[1];
  params.value_dim = value_.sizes[3];
  key_.check_shape({params.key_batches, params.key_heads, params.keys, params.key_dim},
                   "(batch, key heads, keys, the query's dim)");
  value_.check_shape({params.key_batches, params.value_heads, params.keys, params.value_dim},
                     "(the key's batch, value heads, the key's length, value dim)");
  check_divides_heads(key_, params.heads);
  check_divides_heads(value_, params.heads);
  check_between<int64_t>("the number of keys", params.keys, 0, kMostKeys);
  params.query = query_.view();
  params.key = key_.view();
  params.value = value_.view();
}

void Call::read_sequences(ForwardParams& params) {
  const AttentionArguments& given = arguments_;
  SequenceTables& tables = params.tables;
  params.sequences = query_.sizes[0];
  if (given.cu_seqlens_q) {
    SDPA_CHECK(query_.sizes[0] == 1, "with cu_seqlens_q the query's batch must be 1, got ",
               query_.sizes[0]);
    int64_t offsets = -1;
    tables.cu_seqlens_q = tables_.read("cu_seqlens_q", given.cu_seqlens_q, offsets);
    SDPA_CHECK(offsets > 0, "cu_seqlens_q must hold at least one offset, got none");
    params.sequences = offsets - 1;
  }
  int64_t offsets = params.sequences + 1, pages = -1;
  tables.cu_seqlens_k = tables_.read("cu_seqlens_k", given.cu_seqlens_k, offsets);
  tables.key_starts = tables_.read("key_starts", given.key_starts, params.sequences);
  tables.key_ends = tables_.read("key_ends", given.key_ends, params.sequences);
  tables.cache_index = tables_.read("cache_index", given.cache_index, params.sequences);
  tables.block_table = tables_.read("block_table", given.block_table, params.sequences, pages);
  tables.pages_per_sequence = larger(pages, 0);

  SDPA_CHECK(!tables.cache_index || !(tables.cu_seqlens_k || tables.block_table),
             "cache_index cannot be combined with cu_seqlens_k or block_table");
  if (!tables.cache_index && !tables.block_table) {
    const int64_t batch = tables.cu_seqlens_k ? 1 : params.sequences;
    SDPA_CHECK(params.key_batches == batch, "the key's batch must be ", batch,
               tables.cu_seqlens_k ? " with cu_seqlens_k" : ", one entry per sequence", ", got ",
               params.key_batches);
  }
  const int64_t slots = params.keys * (tables.block_table ? tables.pages_per_sequence : 1);
  params.max_rows =
      tables.cu_seqlens_q && given.max_rows ? smaller(given.max_rows, params.rows) : params.rows;
  params.max_keys = tables.cu_seqlens_k && given.max_keys ? smaller(given.max_keys, slots) : slots;

  const bool trimmed = tables.key_starts || tables.key_ends;
  if (!(trimmed || tables.cu_seqlens_q || tables.cu_seqlens_k || tables.cache_index ||
        tables.block_table))
    return;
  SDPA_CHECK(
      !given.mask,
      "mask cannot be combined with cu_seqlens, key_starts, key_ends, cache_index or block_table");
  const bool readable = query_.device_type == aoti_torch_device_type_cpu();
  if (readable) check_table_values(params);
  const auto owns_all = [&](const int32_t* offsets, int64_t total) {
    return !offsets || (readable && spans(offsets, params.sequences, total));
  };
  owns_all_rows_ = owns_all(tables.cu_seqlens_q, params.rows);
  // A GPU kernel writes no gradient for the keys of a sequence whose rows it finds unsound.
  owns_all_keys_ =
      owns_all(tables.cu_seqlens_k, params.keys) && !trimmed && (readable || !tables.cu_seqlens_q);
}

void Call::read_score_options(ForwardParams& params) const {
  const AttentionArguments& given = arguments_;
  params.scale = given.scale;
  // Further out, the cap or its inverse would overflow a float, or flush scores to zero.
  SDPA_CHECK(given.softcap == 0 || (0x1p-100 <= given.softcap && given.softcap <= 0x1p100),
             "softcap must be between 2**-100 and 2**100, or 0 for none, got ", given.softcap);
  params.softcap = given.softcap;

  if (given.mask) {
    params.mask =
        like_mask("mask", *given.mask, params, {ScalarType::Bool, ScalarType::Float, query_.dtype});
  }
  if (given.alibi_slopes)
    params.alibi_slopes = like_slopes("alibi_slopes", *given.alibi_slopes, params);
  if (given.sinks) params.sinks = like_sinks("sinks", *given.sinks, params);
}

TensorView Call::like_mask(const char* name, const Tensor& tensor, const ForwardParams& params,
                           std::initializer_list<ScalarType> dtypes) const {
  const Argument mask(name, tensor, 4, query_);
  mask.check_dtype(dtypes);
  const auto size = [&](int dim, int64_t full) { return mask.sizes[dim] == 1 ? 1 : full; };
  mask.check_shape({size(0, params.sequences), size(1, params.heads), size(2, params.rows),
                    size(3, params.keys)},
                   "(batch, heads, rows, keys), or 1 for any of them,");
  return mask.view();
}

TensorView Call::like_slopes(const char* name, const Tensor& tensor,
                             const ForwardParams& params) const {
  const Argument slopes(name, tensor, 2, query_);
  slopes.check_dtype({wide_dtype_});
  slopes.check_shape({slopes.sizes[0] == 1 ? 1 : params.sequences, params.heads},
                     "(sequences or 1, heads)");
  return slopes.view();
}

TensorView Call::like_sinks(const char* name, const Tensor& tensor,
                            const ForwardParams& params) const {
  const Argument sinks(name, tensor, 1, query_);
  sinks.check_dtype({wide_dtype_});
  sinks.check_shape({params.heads}, "(heads,)");
  return by_head(sinks.view());
}

TensorView Call::like_input(const char* name, const Tensor& tensor, const Argument& input) const {
  const Argument argument(name, tensor, 4, query_);
  argument.check_dtype({query_.dtype, wide_dtype_});
  argument.check_shape({input.sizes[0], input.sizes[1], input.sizes[2], input.sizes[3]},
                       "that of its input,");
  return argument.view();
}

TensorView Call::like_out(const char* name, const Tensor& tensor,
                          const ForwardParams& params) const {
  const Argument argument(name, tensor, 4, query_);
  argument.check_dtype({query_.dtype, wide_dtype_});
  argument.check_shape({query_.sizes[0], params.heads, params.rows, params.value_dim},
                       "(batch, heads, rows, value dim)");
  return argument.view();
}

TensorView Call::per_row(const char* name, const Tensor& tensor,
                         const ForwardParams& params) const {
  const Argument argument(name, tensor, 3, query_);
  argument.check_dtype({wide_dtype_});
  argument.check_shape({query_.sizes[0], params.heads, params.rows}, "(batch, heads, rows)");
  return argument.view();
}

Tangents Call::read_tangents(const TangentArguments& given, ForwardParams& params) const {
  SDPA_CHECK(!params.key_scales, "no kernel has derivatives with 8-bit keys and values");
  params.may_decode = false;
  Tangents tangents;
  if (given.query) tangents.query = like_input("tangent_query", *given.query, query_);
  if (given.key) tangents.key = like_input("tangent_key", *given.key, key_);
  if (given.value) tangents.value = like_input("tangent_value", *given.value, value_);
  if (given.mask) {
    SDPA_CHECK(arguments_.mask && arguments_.mask->scalar_type() != ScalarType::Bool,
               "tangent_mask needs a floating-point mask");
    tangents.mask =
        like_mask("tangent_mask", *given.mask, params, {ScalarType::Float, query_.dtype});
  }
  if (given.sinks) {
    SDPA_CHECK(arguments_.sinks, "tangent_sinks needs sinks");
    tangents.sinks = like_sinks("tangent_sinks", *given.sinks, params);
  }
  if (given.alibi_slopes) {
    SDPA_CHECK(arguments_.alibi_slopes, "tangent_alibi_slopes needs alibi_slopes");
    tangents.alibi_slopes = like_slopes("tangent_alibi_slopes", *given.alibi_slopes, params);
  }
  return tangents;
}

void Call::read_dropout(Dropout& dropout) const {
  const AttentionArguments& given = arguments_;
  const double p = given.dropout_p;
  if (p == 0) return;

  SDPA_CHECK(given.seed, "dropout_p is ", p, ", which needs a seed");
  SDPA_CHECK(given.seed->numel() == 1 && given.seed->dim() <= Argument::kMaxRank,
             "seed must have one element, got ", given.seed->numel());
  const Argument seed("seed", *given.seed, static_cast<int>(given.seed->dim()), query_);
  seed.check_dtype({ScalarType::Long});
  dropout = {seed.elements<int64_t>(), static_cast<uint32_t>(std::floor(p * 65536 + 0.5)),
             p == 1 ? 0 : 1 / (1 - p), given.batch_offset,
             given.head_offset,        given.row_offset,
             given.key_offset};
}

Tensor Call::allocate_out(ForwardParams& params) const {
  Tensor out = query_.new_in_same_order(params.value_dim, result_dtype_);
  params.out = writable(out, 4, !owns_all_rows_);
  return out;
}

std::array<Tensor, 3> Call::allocate_outputs(ForwardParams& params) const {
  const auto statistic = [&] {
    return query_.new_contiguous({query_.sizes[0], params.heads, params.rows}, wide_dtype_);
  };
  std::array results{allocate_out(params), statistic(), statistic()};
  auto& [out, row_max, row_sum] = results;
  if (!owns_all_rows_) torch::stable::fill_(row_max, -INFINITY);
  params.row_max = writable(row_max, 3);
  params.row_sum = writable(row_sum, 3, !owns_all_rows_);
  return results;
}

std::array<Tensor, 4> Call::allocate_tangents(const Tensor& out, TangentParams& params) const {
  const auto [tangent_out, row_max, row_sum] = allocate_outputs(params);
  params.tangents.out = std::exchange(params.out, like_out("out", out, params));
  const Tensor tangent_lse =
      query_.new_contiguous({query_.sizes[0], params.heads, params.rows}, wide_dtype_);
  params.tangents.lse = writable(tangent_lse, 3, !owns_all_rows_);
  return {tangent_out, tangent_lse, row_max, row_sum};
}

std::array<Tensor, 6> Call::allocate_gradients_with_slopes(const GradientArguments& given,
                                                           BackwardParams& params) const {
  const auto [query, key, value, mask, sinks] = allocate_gradients(given, params);
  if (!arguments_.alibi_slopes)
    return {query, key, value, mask, sinks, query_.new_contiguous({0}, wide_dtype_)};
  const Tensor slopes =
      query_.new_contiguous({arguments_.alibi_slopes->size(0), params.heads}, wide_dtype_);
  params.grad_alibi_slopes = writable(slopes, 2, true);
  return {query, key, value, mask, sinks, slopes};
}

std::array<Tensor, 5> Call::allocate_gradients(const GradientArguments& given,
                                               BackwardParams& params) const {
  SDPA_CHECK(!arguments_.cache_index && !arguments_.block_table,
             "attention through cache_index or block_table has no gradient");
  SDPA_CHECK(!params.key_scales, "no kernel has derivatives with 8-bit keys and values");
  params.grad_out = like_out("grad_out", given.grad_out, params);
  params.out = like_out("out", given.out, params);
  params.row_max = per_row("row_max", given.row_max, params);
  params.row_sum = per_row("row_sum", given.row_sum, params);
  if (given.grad_lse) params.grad_lse = per_row("grad_lse", *given.grad_lse, params);
  params.deterministic = arguments_.deterministic;

  const auto mask_gradient = [&] {
    if (!given.needs_mask_grad) return query_.new_contiguous({0}, wide_dtype_);
    SDPA_CHECK(arguments_.mask && arguments_.mask->scalar_type() != ScalarType::Bool,
               "needs_mask_grad needs a floating-point mask");
    const Argument mask("mask", *arguments_.mask, 4);
    return mask.new_contiguous({mask.sizes[0], mask.sizes[1], mask.sizes[2], mask.sizes[3]},
                               wide_dtype_);
  };
  std::array results{query_.new_in_same_order(params.key_dim, result_dtype_),
                     key_.new_in_same_order(params.key_dim, result_dtype_),
                     value_.new_in_same_order(params.value_dim, result_dtype_), mask_gradient(),
                     query_.new_contiguous({arguments_.sinks ? params.heads : 0}, wide_dtype_)};
  const auto& [grad_query, grad_key, grad_value, grad_mask, grad_sinks] = results;
  const bool on_cpu = query_.device_type == aoti_torch_device_type_cpu();
  params.key_gradients_are_zero =
      !owns_all_keys_ || params.heads == 0 || (on_cpu && sees_few_keys(params));
  params.grad_query = writable(grad_query, 4, !owns_all_rows_);
  params.grad_key = writable(grad_key, 4, params.key_gradients_are_zero);
  params.grad_value = writable(grad_value, 4, params.key_gradients_are_zero);
  if (given.needs_mask_grad) params.grad_mask = writable(grad_mask, 4, true);
  if (arguments_.sinks) params.grad_sinks = by_head(writable(grad_sinks, 1, true));
  return results;
}

}  // namespace sdpa::bindings
