#include "cpu/kernels.h"

#include <algorithm>

#include "cpu/schedule.h"

namespace sdpa::cpu {
namespace {

std::atomic<const Isa*>& selection() {
  const auto& isas = compiled_isas();
  static std::atomic<const Isa*> selected{
      &*std::find_if(isas.begin(), isas.end(), [](const Isa& isa) { return isa.supported(); })};
  return selected;
}

Kernels kernels_for(Dtype dtype) { return selection().load()->kernels(dtype); }

// The bfloat16 kernels may round weights, so wide results come from the float32 ones. Training is
// the exception: both its passes must round scores alike, and only forward's results may be wide.
Kernels tiled_kernels(const ForwardParams& params, Dtype result_dtype) {
  return kernels_for(params.for_backward ? params.query.dtype : result_dtype);
}

struct Kinds {
  bool decoded = false, tiled = false;
};

// Which kernels a call's sequences need.
template <class Params>
Kinds kinds_of_sequences(const Params& params) {
  Kinds kinds;
  if (params.heads == 0) return kinds;
  const int64_t distinct =
      params.tables.cu_seqlens_q ? params.sequences : smaller(params.sequences, 1);
  for (int64_t index = 0; index < distinct; ++index) {
    (is_decoded(params, Sequence(params, index)) ? kinds.decoded : kinds.tiled) = true;
  }
  return kinds;
}

}  // namespace

void run_forward(const ForwardParams& params, const ThreadPool& pool) {
  const Kinds kinds = kinds_of_sequences(params);
  if (kinds.decoded) kernels_for(params.query.dtype).decode(params, pool);
  if (kinds.tiled) tiled_kernels(params, params.out.dtype).forward(params, pool);
}

void run_backward(const BackwardParams& params, const ThreadPool& pool) {
  const Kinds kinds = kinds_of_sequences(params);
  if (kinds.decoded) kernels_for(params.query.dtype).decode_backward(params, pool);
  if (kinds.tiled) tiled_kernels(params, params.grad_query.dtype).backward(params, pool);
}

void run_tangent(const TangentParams& params, const ThreadPool& pool) {
  if (kinds_of_sequences(params).tiled) kernels_for(params.query.dtype).tangent(params, pool);
}

void run_backward_tangent(const BackwardTangentParams& params, const ThreadPool& pool) {
  if (kinds_of_sequences<BackwardParams>(params).tiled)
    kernels_for(params.query.dtype).backward_tangent(params, pool);
}

std::unique_ptr<Interpreter> make_interpreter(const Routine& routine) {
  return selection().load()->interpreter(routine);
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
