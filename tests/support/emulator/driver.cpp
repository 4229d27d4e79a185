// Runs the emulated kernels without Python, for the sanitizers and for planted bugs.
//
//   driver HEAD_DIM SHARED_BYTES BACKWARDS [FILE LINE | overrun]
//
// prints a hash of each scenario's results. FILE and LINE name a barrier or wait to leave out, and
// `overrun` tells the kernels of one more key than there is.
// Every tensor has an allocation of just its size, so that AddressSanitizer sees any overrun.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>
#include <string_view>
#include <vector>

#include "cuda/launch.h"
#include "emulator.h"

namespace {

using namespace sdpa;

class Scenario {
 public:
  struct Sizes {
    int64_t batch, heads, key_heads, value_heads, rows, keys, key_batches = batch;
  };

  Scenario(const char* name, int64_t dim, Sizes sizes) : name_(name), sizes_(sizes) {
    params.sequences = sizes.batch;
    params.heads = sizes.heads;
    params.key_heads = sizes.key_heads;
    params.value_heads = sizes.value_heads;
    params.rows = params.max_rows = sizes.rows;
    params.keys = params.max_keys = sizes.keys;
    params.key_batches = sizes.key_batches;
    params.key_dim = params.value_dim = dim;
    params.scale = 0.125;
    params.query = random_input(like_query());
    params.key = random_input(like_key(sizes.key_heads));
    params.value = random_input(like_key(sizes.value_heads));
  }

  const int32_t* table(const std::vector<int32_t>& values) {
    const size_t bytes = values.size() * sizeof(int32_t);
    return static_cast<int32_t*>(std::memcpy(allocate(bytes, 0), values.data(), bytes));
  }

  void use_every_option() {
    static const int64_t seed = 7;
    params.softcap = 3;
    params.window = {70, 5, 0, true};
    params.dropout = {&seed, 1 << 14, 4. / 3, 0, 0, 0, 3};
    params.alibi_slopes = params.sinks = by_head();
    for (int head = 0; head < sizes_.heads; ++head) *params.sinks.at<float>(0, head) = 0.01f * head;
  }

  void forward() {
    params.out = result(like_query());
    params.row_max = result({sizes_.batch, sizes_.heads, sizes_.rows, 1}, Dtype::kFloat32);
    params.row_sum = result({sizes_.batch, sizes_.heads, sizes_.rows, 1}, Dtype::kFloat32);
    cuda::run_forward(params, device());
  }

  void forward_and_backward() {
    params.for_backward = true;
    forward();
    params.grad_out = random_input(like_query());
    params.grad_query = result(like_query());
    params.grad_key = result(like_key(sizes_.key_heads));
    params.grad_value = result(like_key(sizes_.value_heads));
    if (params.sinks) params.grad_sinks = by_head();
    cuda::run_backward(params, device());
  }

  ~Scenario() {
    size_t hash = 0;
    for (const auto& memory : kept_) {
      hash = hash * 31 + std::hash<std::string_view>()({memory.data(), memory.size()});
    }
    std::printf("%s %zx\n", name_, hash);
  }

  BackwardParams params;

 private:
  struct Shape {
    int64_t batch, heads, rows, columns;
    int64_t elements() const { return batch * heads * rows * columns; }
  };

  Shape like_query() const { return {sizes_.batch, sizes_.heads, sizes_.rows, params.key_dim}; }
  Shape like_key(int64_t heads) const {
    return {sizes_.key_batches, heads, sizes_.keys, params.key_dim};
  }

  void* allocate(size_t bytes, char fill) { return kept_.emplace_back(bytes, fill).data(); }

  TensorView result(Shape shape, Dtype dtype = Dtype::kFloat16) {
    void* data = allocate(shape.elements() * element_bytes(dtype), 0);
    const int64_t head_stride = shape.rows * shape.columns;
    return {data, dtype, shape.heads * head_stride, head_stride, shape.columns, 1};
  }

  TensorView by_head() {
    TensorView vector = result({1, sizes_.heads, 1, 1}, Dtype::kFloat32);
    vector.batch_stride = 0;
    return vector;
  }

  // Either sign, and a magnitude from 1/4 to 1.
  TensorView random_input(Shape shape) {
    const TensorView tensor = result(shape);
    for (int64_t i = 0; i < shape.elements(); ++i) {
      static_cast<uint16_t*>(tensor.data)[i] = (random_() & 0x87ff) + 0x3400;
    }
    return tensor;
  }

  cuda::Device device() {
    return {0, nullptr, [this](int64_t bytes) { return allocate(bytes, -1); }};
  }

  const char* name_;
  Sizes sizes_;
  std::list<std::vector<char>> kept_;
  std::mt19937 random_;
};

void below_one_tile(int dim) { Scenario(__func__, dim, {1, 2, 1, 1, 5, 9}).forward_and_backward(); }

void causal_off_the_grid(int dim) {
  Scenario scenario(__func__, dim, {1, 1, 1, 1, 150, 270});
  scenario.params.window = {Window::kUnbounded, 0, 0, true};
  scenario.forward_and_backward();
}

void deterministic_with_every_option(int dim) {
  Scenario scenario(__func__, dim, {1, 2, 2, 1, 140, 150});
  scenario.use_every_option();
  scenario.params.deterministic = true;
  scenario.forward_and_backward();
}

void deterministic_with_many_key_tiles(int dim) {
  Scenario scenario(__func__, dim, {1, 1, 1, 1, 10, 300});
  scenario.params.deterministic = true;
  scenario.forward_and_backward();
}

// The second sequence's keys run past the tensor, and the last one's rows do.
void packed_with_bad_offsets(int dim) {
  Scenario scenario(__func__, dim, {1, 2, 1, 1, 60, 70});
  scenario.params.sequences = 4;
  scenario.params.tables.cu_seqlens_q = scenario.table({0, 17, 20, 41, 999});
  scenario.params.tables.cu_seqlens_k = scenario.table({0, 33, 5000, 40, 70});
  scenario.forward_and_backward();
}

// The second sequence has a page that does not exist, and the last two impossible lengths.
void paged_decode(int dim) {
  Scenario scenario(__func__, dim, {4, 4, 1, 1, 2, 100, 5});
  scenario.params.tables.block_table = scenario.table({0, 2, 4, 1, 77, 3, 0, 1, 2, 0, 1, 2});
  scenario.params.tables.pages_per_sequence = 3;
  scenario.params.tables.key_ends = scenario.table({300, 290, -1, 301});
  scenario.params.max_keys = 300;
  scenario.params.num_splits = 2;
  scenario.forward();
}

void overrun(int dim) {
  Scenario scenario(__func__, dim, {1, 1, 1, 1, 5, 9});
  scenario.params.keys = scenario.params.max_keys = 10;
  scenario.forward();
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4 || count > 6) {
    std::fprintf(stderr, "usage: driver HEAD_DIM SHARED_BYTES BACKWARDS [FILE LINE | overrun]\n");
    return 2;
  }
  emulator::settings = {std::atoi(arguments[2]), 1, std::atoi(arguments[3])};
  if (count == 5) overrun(std::atoi(arguments[1]));
  if (count == 6) emulator::omit(arguments[4], std::atoi(arguments[5]));
  for (const auto run :
       {below_one_tile, causal_off_the_grid, deterministic_with_every_option,
        deterministic_with_many_key_tiles, packed_with_bad_offsets, paged_decode}) {
    run(std::atoi(arguments[1]));
  }
}
