// Plans and launches a backward call.
#include "cuda/gradient_steps.cuh"
#include "cuda/launcher.cuh"

namespace sdpa::cuda {
namespace {

// Under a causal mask blocks differ in length, and it takes a few rounds of them to even that out.
constexpr int kRoundsOfBlocks = 3;

// A long run of heads sums dK and dV in registers. Shorter ones are for filling the device.
Plan plan_backward(const BackwardParams& params, const BackwardKernel& kernel,
                   int multiprocessors) {
  Plan plan = start_plan(params);
  plan.tiles = ceil_div(params.max_keys, kernel.key_tile);
  if (params.deterministic) {
    plan.tiles = smaller(plan.tiles, ceil_div(multiprocessors, params.sequences * params.heads));
  }
  const int longest = plan.heads_per_run;
  const int64_t blocks_at_most = params.sequences * params.heads * plan.tiles;
  int length = larger(1, smaller(longest, blocks_at_most / (kRoundsOfBlocks * multiprocessors)));
  while (longest % length != 0) --length;
  plan.heads_per_run = length;
  plan.runs = params.heads / length;
  return plan;
}

QuerySums new_query_sums(const BackwardParams& params, const Plan& plan, const Launcher& launcher) {
  QuerySums sums;
  sums.copies = params.deterministic ? plan.tiles : 1;
  sums.strips =
      ceil_div(params.rows, kBlockSide) + (params.tables.cu_seqlens_q ? params.sequences : 0);
  sums.copy_stride =
      query_extent(params).batches * params.heads * sums.strips * kBlockSide * params.key_dim;
  sums.data =
      static_cast<float*>(launcher.scratch(sums.copies * sums.copy_stride * sizeof(float), true));
  return sums;
}

// Where the main kernel should put a gradient with this many heads, and how to finish it.
SumRunsArguments by_runs(const TensorView& gradient, int64_t heads,
                         const BackwardArguments& arguments, const Launcher& launcher) {
  const BackwardParams& params = arguments.params;
  const int runs = arguments.plan.runs;
  SumRunsArguments sum{key_extent(params, heads), static_cast<int>(runs / heads), gradient,
                       gradient};
  if (sum.runs_per_head > 1) {
    const SequenceTables& tables = params.tables;
    const bool may_skip_keys =
        tables.cu_seqlens_q || tables.cu_seqlens_k || tables.key_starts || tables.key_ends;
    sum.by_run = launcher.float_scratch(key_extent(params, runs), may_skip_keys);
  }
  return sum;
}

}  // namespace

void run_backward(const BackwardParams& given, const Device& device) {
  check_supported(given);
  const Launcher launcher(device);
  const BackwardKernel& kernel = launcher.choose(compiled_kernels().backward, given);
  if (given.sequences == 0 || given.heads == 0) return;

  BackwardArguments arguments{
      given, plan_backward(given, kernel, launcher.multiprocessors()), {}, {}};
  BackwardParams& params = arguments.params;
  const Extent queries = query_extent(params);
  launcher.make_inputs_loadable(params);
  params.out = launcher.loadable(params.out, queries, params.out.dtype);
  params.grad_out = launcher.loadable(params.grad_out, queries, params.query.dtype);

  arguments.row_terms =
      static_cast<RowTerms*>(launcher.scratch(queries.all_rows() * sizeof(RowTerms), false));
  arguments.query_sums = new_query_sums(params, arguments.plan, launcher);
  const SumRunsArguments keys = by_runs(given.grad_key, params.key_heads, arguments, launcher);
  const SumRunsArguments values =
      by_runs(given.grad_value, params.value_heads, arguments, launcher);
  params.grad_key = keys.by_run;
  params.grad_value = values.by_run;

  launcher.launch(prepare_row_terms, arguments, blocks_for_groups<kQuad>(queries.all_rows()));
  launcher.launch(kernel, arguments);
  launcher.launch(finish_query_gradients, arguments,
                  blocks_for_groups<kQuad>(params.sequences * params.heads * params.max_rows));
  for (const SumRunsArguments& sum : {keys, values}) {
    if (sum.runs_per_head > 1)
      launcher.launch(sum_runs, sum, blocks_for_groups<kQuad>(sum.extent.all_rows()));
  }
  if (params.grad_sinks) {
    launcher.launch(sum_sink_gradients, arguments, params.heads, kRowKernelThreads,
                    kRowKernelThreads / kWarpSize * sizeof(float));
  }
}

}  // namespace sdpa::cuda
