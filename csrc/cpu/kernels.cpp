#include "cpu/kernels.h"

#include <algorithm>

#include "cpu/tiling.h"

namespace sdpa::cpu {
namespace {

std::atomic<const Isa*>& selection() {
  const auto& isas = compiled_isas();
  static std::atomic<const Isa*> selected{
      &*std::find_if(isas.begin(), isas.end(), [](const Isa& isa) { return isa.supported(); })};
  return selected;
}

Kernels kernels_for(Dtype dtype) { return selection().load()->kernels(dtype); }

}  // namespace

void run_forward(const ForwardParams& params, const ThreadPool& pool) {
  if (params.sequences == 0 || params.heads == 0) return;
  // Decode sums a score in another order than backward does. Where scores are huge, that last bit
  // would make backward's exp(score - row_max) wildly wrong.
  const bool decodes =
      params.max_rows <= kMaxDecodeRows && !params.dropout.seed && !params.for_backward;
  if (decodes) return kernels_for(params.query.dtype).decode(params, pool);
  // The tiled kernels go by the results' dtype, so that wide ones never come from rounded weights.
  kernels_for(params.out.dtype).forward(params, pool);
}

void run_backward(const BackwardParams& params, const ThreadPool& pool) {
  if (params.sequences == 0 || params.heads == 0) return;
  kernels_for(params.grad_query.dtype).backward(params, pool);
}

std::vector<const char*> supported_isas() {
  std::vector<const char*> names;
  for (const Isa& isa : compiled_isas()) {
    if (isa.supported()) names.push_back(isa.name);
  }
  return names;
}

const char* selected_isa() { return selection().load()->name; }

bool select_isa(std::string_view name) {
  for (const Isa& isa : compiled_isas()) {
    if (name != isa.name || !isa.supported()) continue;
    selection() = &isa;
    return true;
  }
  return false;
}

}  // namespace sdpa::cpu
