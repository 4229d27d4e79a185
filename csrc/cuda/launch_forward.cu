// Plans and launches a forward call.
#include "cuda/combine.cuh"
#include "cuda/launcher.cuh"

namespace sdpa::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;  // Of decode, so that one loads while one computes.
constexpr int kLeastTilesPerSplit = 2;
constexpr int kMostChosenSplits = 128;

int count_splits(const ForwardParams& params, const ForwardKernel& kernel, int64_t blocks,
                 int multiprocessors) {
  const int64_t reach = params.window.left + params.window.right + params.max_rows;
  const int64_t key_tiles = ceil_div(smaller(params.max_keys, reach), kernel.key_tile);
  if (params.num_splits) return larger(1, smaller(params.num_splits, key_tiles));
  const int64_t to_fill = kBlocksPerMultiprocessor * multiprocessors / blocks;
  return larger(1, smaller(smaller(to_fill, kMostChosenSplits), key_tiles / kLeastTilesPerSplit));
}

void prefill(ForwardArguments& arguments, const ForwardKernel& kernel, const Launcher& launcher) {
  auto& [params, plan] = arguments;
  plan.heads_per_run = 1;
  plan.runs = params.heads;
  plan.tiles = ceil_div(params.max_rows, kernel.query_tile);
  launcher.launch(kernel, arguments);
}

void decode(ForwardArguments& arguments, const ForwardKernel& kernel, const Launcher& launcher) {
  auto& [params, plan] = arguments;
  if (params.rows * plan.heads_per_run > kLongestSequence) {
    plan.heads_per_run = 1;
    plan.runs = params.heads;
  }
  plan.tiles = ceil_div(params.max_rows * plan.heads_per_run, kernel.query_tile);
  const int64_t blocks = params.sequences * plan.runs * plan.tiles;
  plan.splits = count_splits(params, kernel, blocks, launcher.multiprocessors());
  if (plan.splits == 1) return launcher.launch(kernel, arguments);

  const Results whole{params.out, params.row_max, params.row_sum};
  const Extent extent = query_extent(params);
  const Extent statistics{extent.batches * plan.splits, extent.heads, extent.rows, 1};
  const bool may_skip_rows = params.tables.cu_seqlens_q;
  params.out = launcher.float_scratch(
      {statistics.batches, extent.heads, extent.rows, extent.columns}, false);
  params.row_max = launcher.float_scratch(statistics, false);
  params.row_sum = launcher.float_scratch(statistics, may_skip_rows);
  launcher.launch(kernel, arguments);

  const Results parts{params.out, params.row_max, params.row_sum};
  const int64_t warps = extent.all_rows() * extent.columns / kQuadColumns;
  launcher.launch(combine_splits, {extent, plan.splits, parts, whole},
                  blocks_for_groups<kWarpSize>(warps));
}

}  // namespace

void run_forward(const ForwardParams& params, const Device& device) {
  check_supported(params);
  const Launcher launcher(device);
  const ForwardKernel& decoder = launcher.choose(compiled_kernels().decode, params);
  if (params.sequences == 0 || params.heads == 0 || params.max_rows == 0) return;

  ForwardArguments arguments{params, start_plan(params)};
  launcher.make_inputs_loadable(arguments.params);
  const bool suits_decode = params.max_rows <= decoder.query_tile || params.num_splits > 1;
  if (params.tables.block_table || (suits_decode && !params.for_backward)) {
    decode(arguments, decoder, launcher);
  } else {
    prefill(arguments, launcher.choose(compiled_kernels().prefill, params), launcher);
  }
}

}  // namespace sdpa::cuda
