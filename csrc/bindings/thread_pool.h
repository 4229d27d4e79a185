// torch's intra-op threads, as the CPU kernels see them.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "cpu/threads.h"

namespace sdpa::bindings {

inline cpu::ThreadPool torch_thread_pool() {
  return {torch::stable::get_num_threads(),
          [](int64_t workers, cpu::ThreadPool::Body body, const void* context) {
            torch::stable::parallel_for(0, workers, 1, [=](int64_t begin, int64_t end) {
              for (int64_t worker = begin; worker < end; ++worker) body(worker, context);
            });
          }};
}

}  // namespace sdpa::bindings
