// The attention ops' schemas (see docs/ops.md) and their CPU kernels.
#include "bindings/boxed.h"
#include "bindings/thread_pool.h"
#include "cpu/kernels.h"

namespace sdpa::bindings {
namespace {

void forward_on_cpu(const ForwardParams& params, int32_t /*device_index*/) {
  cpu::run_forward(params, torch_thread_pool());
}

void backward_on_cpu(const BackwardParams& params, int32_t /*device_index*/) {
  cpu::run_backward(params, torch_thread_pool());
}

}  // namespace

// Exported programs store these. Only ever append, and only arguments with defaults.
#define SDPA_ARGUMENTS                                                                           \
  "Tensor query, Tensor key, Tensor value, float scale, Tensor? mask=None, "                     \
  "SymInt window_left=-1, SymInt window_right=-1, bool bottom_right=False, SymInt diagonal=0, "  \
  "float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, "                            \
  "float dropout_p=0., Tensor? seed=None, "                                                      \
  "SymInt batch_offset=0, SymInt head_offset=0, SymInt row_offset=0, SymInt key_offset=0, "      \
  "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_rows=0, SymInt max_keys=0, " \
  "Tensor? key_starts=None, Tensor? key_ends=None, Tensor? cache_index=None, "                   \
  "Tensor? block_table=None, int num_splits=0, bool wide_results=False, "                        \
  "bool deterministic=False, bool for_backward=False"

STABLE_TORCH_LIBRARY(sdpa, library) {
  library.def("attention_forward(" SDPA_ARGUMENTS
              ") -> (Tensor out, Tensor row_max, Tensor row_sum)");
  library.def(
      "attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, "
      "Tensor row_sum, bool needs_mask_grad, " SDPA_ARGUMENTS
      ") -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_mask, "
      "Tensor grad_sinks)");
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("attention_forward", &boxed_forward<forward_on_cpu>);
  library.impl("attention_backward", &boxed_backward<backward_on_cpu>);
}

}  // namespace sdpa::bindings
