#include "cuda/launcher.cuh"

#include <algorithm>
#include <cfloat>
#include <numeric>
#include <stdexcept>
#include <string>

namespace sdpa::cuda {
namespace {

using std::to_string;

[[noreturn]] void fail(const std::string& message) { throw std::runtime_error("sdpa: " + message); }

void check_length(const char* name, int64_t length) {
  if (length <= kLongestSequence) return;
  fail("the CUDA kernels take up to " + to_string(kLongestSequence) + " " + name + ", got " +
       to_string(length));
}

struct CopyArguments {
  Extent extent;
  TensorView source, target;
};

__global__ void copy_rows(const CopyArguments arguments) {
  const auto& [extent, source, target] = arguments;
  const int64_t flat = group_index<kQuad>();
  if (flat >= extent.all_rows()) return;
  const RowIndex index = extent.row_at(flat);
  for (int column = first_quad_column(); column < extent.columns; column += kQuadColumns) {
    Chunk::gather(source, index, column).store(target, index, column);
  }
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    fail(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

void check_supported(const ForwardParams& params) {
  if (params.value_dim != params.key_dim) {
    fail("value must have the key's dim " + to_string(params.key_dim) +
         " for the CUDA kernels, got " + to_string(params.value_dim));
  }
  const SequenceTables& tables = params.tables;
  check_length("sequences", params.sequences);
  check_length("heads", params.heads);
  check_length("query rows", params.rows);
  check_length("key slots", params.keys * (tables.block_table ? tables.pages_per_sequence : 1));
}

uint32_t options_of(const ForwardParams& params) {
  // In the exponent, the scale must stay a positive, normal float.
  const bool folds_scale = FLT_MIN <= params.scale && params.scale <= FLT_MAX / 2;
  uint32_t options = 0;
  if (!folds_scale) options |= kAnyScale;
  if (params.softcap > 0) options |= kSoftcap;
  if (params.alibi_slopes) options |= kAlibi;
  if (params.dropout.seed) options |= kDropout;
  // A sink's gradient sums out * grad_out over all rows, which may cancel to less than its errors.
  if (params.sinks && params.for_backward) options |= kRemainders;
  return options;
}

Plan start_plan(const ForwardParams& params) {
  Plan plan;
  plan.key_group = params.heads / params.key_heads;
  plan.value_group = params.heads / params.value_heads;
  plan.heads_per_run = std::gcd(plan.key_group, plan.value_group);
  plan.runs = params.heads / plan.heads_per_run;
  plan.scale = params.scale;
  plan.options = options_of(params);
  if (plan.options & kSoftcap) {
    plan.softcap = std::clamp(params.softcap, 1e-20, 1e20);  // Both factors must fit a float.
    plan.scale_over_softcap = params.scale / plan.softcap;
  }
  plan.keep_scale = params.dropout.keep_scale;
  return plan;
}

Launcher::Launcher(const Device& device) : device_(device) {
  // We link a CUDA runtime of our own, which knows nothing of what torch has told its own.
  // Selecting the current device again would replace a green context with the primary one.
  int current = 0;
  check(cudaGetDevice(&current), "find the current device");
  if (current != device.index) check(cudaSetDevice(device.index), "select the device");
  check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device.index),
        "count the multiprocessors");
  check(
      cudaDeviceGetAttribute(&shared_limit_, cudaDevAttrMaxSharedMemoryPerBlockOptin, device.index),
      "find the size of shared memory");
}

void* Launcher::scratch(int64_t bytes, bool zeroed) const {
  if (bytes == 0) return nullptr;
  void* data = device_.allocate(bytes);
  if (zeroed)
    check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(device_.stream)),
          "clear memory");
  return data;
}

TensorView Launcher::float_scratch(Extent extent, bool zeroed) const {
  return extent.view(scratch(extent.all_rows() * extent.columns * sizeof(float), zeroed),
                     Dtype::kFloat32);
}

TensorView Launcher::loadable(const TensorView& tensor, Extent extent, Dtype dtype) const {
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(tensor.data) % sizeof(uint4) == 0 &&
      (tensor.batch_stride | tensor.head_stride | tensor.row_stride) % kChunk == 0;
  const bool has_short_strides =
      tensor.column_stride == 1 && tensor.row_stride <= kLongestRowStride;
  if (is_aligned && has_short_strides && tensor.dtype == dtype) return tensor;
  const int64_t row_bytes = extent.columns * element_bytes(dtype);
  const TensorView copy = extent.view(scratch(extent.all_rows() * row_bytes, false), dtype);
  launch(copy_rows, {extent, tensor, copy}, blocks_for_groups<kQuad>(extent.all_rows()));
  return copy;
}

void Launcher::make_inputs_loadable(ForwardParams& params) const {
  const Dtype dtype = params.query.dtype;
  params.query = loadable(params.query, query_extent(params), dtype);
  params.key = loadable(params.key, key_extent(params, params.key_heads), dtype);
  params.value = loadable(params.value, key_extent(params, params.value_heads), dtype);
}

cudaLaunchConfig_t Launcher::configure(int64_t blocks, int threads, int shared_bytes) const {
  if (blocks > INT32_MAX) {
    fail("this call needs " + to_string(blocks) + " thread blocks, and a CUDA grid holds " +
         to_string(INT32_MAX) + ": give max_seqlen_q and max_seqlen_k, or split the batch");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(device_.stream);
  return config;
}

void Launcher::fail_for_lack_of_kernel(const ForwardParams& params) const {
  std::string choices;
  for (const ForwardKernel& kernel : compiled_kernels().prefill) {
    if (kernel.has_options) continue;
    if (!choices.empty()) choices += ", ";
    choices += name_of(kernel.dtype) + (" " + to_string(kernel.head_dim));
  }
  fail("query must have a dtype and head dim that the CUDA kernels were built for (" + choices +
       ") and that fit " + to_string(shared_limit_) + " bytes of shared memory, got " +
       name_of(params.query.dtype) + " " + to_string(params.key_dim));
}

}  // namespace sdpa::cuda
