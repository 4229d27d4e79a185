// The CPU kernels' front door: the choice of instruction set, and of a kernel within it.
#pragma once

#include <string_view>
#include <vector>

#include "common/params.h"
#include "cpu/programs/interpreter.h"
#include "cpu/threads.h"

namespace sdpa::cpu {

// These throw std::bad_alloc, and nothing else. Rows and keys that no sequence owns are not
// written.
void run_forward(const ForwardParams& params, const ThreadPool& pool);
void run_backward(const BackwardParams& params, const ThreadPool& pool);
// These two take no functions, and `may_decode` must be false.
void run_tangent(const TangentParams& params, const ThreadPool& pool);
void run_backward_tangent(const BackwardTangentParams& params, const ThreadPool& pool);

// The instruction sets that this CPU has, best first. The best is selected at first.
std::vector<const char*> supported_isas();
const char* selected_isa();
[[nodiscard]] bool select_isa(std::string_view name);

// What gen/ fills in.

struct Kernels {
  void (*forward)(const ForwardParams&, const ThreadPool&);
  void (*decode)(const ForwardParams&, const ThreadPool&);
  void (*backward)(const BackwardParams&, const ThreadPool&);
  void (*decode_backward)(const BackwardParams&, const ThreadPool&);
  void (*tangent)(const TangentParams&, const ThreadPool&);
  void (*backward_tangent)(const BackwardTangentParams&, const ThreadPool&);
};

struct Isa {
  const char* name;
  bool (*supported)();
  Kernels (*kernels)(Dtype dtype);
  std::unique_ptr<Interpreter> (*interpreter)(const Routine& routine);
};

// Best first.
const std::vector<Isa>& compiled_isas();

}  // namespace sdpa::cpu
