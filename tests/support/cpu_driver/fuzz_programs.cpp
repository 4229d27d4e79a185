// Feeds random and damaged programs and block lists to the reader, and runs all that it accepts
// through the kernels. Every tensor is a heap block of exactly its size, for the sanitizers.
//
//   fuzz_programs ISA FIRST_SEED COUNT    prints how many calls ran, were refused, and faulted
#include <cstdio>
#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>

#include "allocator.h"
#include "cpu/functions.h"
#include "cpu/kernels.h"

namespace sdpa::test {
namespace {

using namespace cpu;
using Words = std::vector<int64_t>;

void run_on_new_threads(int64_t workers, ThreadPool::Body body, const void* context) {
  std::vector<std::thread> threads;
  for (int64_t worker = 0; worker < workers; ++worker) {
    threads.emplace_back([=] {
      allow_allocations(0);  // A worker must not throw.
      body(worker, context);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

class Trial {
 public:
  enum Outcome { kRan, kRefused, kFaulted };

  explicit Trial(uint64_t seed) : random_(seed) {
    draw_attention();
    draw_operands();
    if (below(4)) {
      given_.score_program = program(Role::kScore);
      given_.gradient_program = program(Role::kGradient);
    }
    if (below(2)) {
      given_.mask_program = program(Role::kMask);
      draw_blocks();
    }
    for (Words* words : {&given_.score_program, &given_.gradient_program, &given_.mask_program}) {
      if (!words->empty() && below(4) == 0) damage(*words);
    }
  }

  Outcome run() {
    const ThreadPool pool{1 + below(4), run_on_new_threads};
    try {
      FunctionArguments for_forward = given_;
      for_forward.gradient_program.clear();
      const Functions forward(for_forward, params_, pool);
      params_.functions = &forward;
      run_forward(params_, pool);

      Functions functions(given_, params_, pool);
      for (size_t at = 0; at < given_.operands.captures.size(); ++at) {
        const Capture& capture = given_.operands.captures[at];
        const int64_t bytes = capture.type == Type::kFloat64 ? 8 : 4;
        if (functions.learns(at)) functions.set_gradient(at, zeros(capture.elements() * bytes));
      }
      params_.functions = &functions;
      run_backward(params_, pool);
      if (!given_.mask_program.empty()) classify(pool);
      return functions.faulted() ? kFaulted : kRan;
    } catch (const std::runtime_error&) {
      return kRefused;
    }
  }

 private:
  int64_t below(int64_t limit) { return random_() % limit; }

  int64_t any_number() {
    constexpr int64_t kEdges[] = {INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX, 1 << 22, 63, 64, 32};
    const uint64_t near_edge = uint64_t(kEdges[below(8)]) + below(3) - 1;
    return below(4) ? below(12) - 3 : below(2) ? near_edge : random_() >> below(64);
  }

  void* zeros(int64_t bytes) { return blocks_.emplace_back(new char[bytes]()).get(); }

  TensorView tensor(int64_t heads, int64_t rows, int64_t columns) {
    const int64_t count = params_.sequences * heads * rows * columns;
    void* data = zeros(count * element_bytes(dtype_));
    for (int64_t at = 0; at < count; ++at) {
      const double number = below(200) / 100.0 - 1;
      if (dtype_ == Dtype::kFloat64) static_cast<double*>(data)[at] = number;
      if (dtype_ == Dtype::kFloat32) static_cast<float*>(data)[at] = number;
    }
    return {data, dtype_, heads * rows * columns, rows * columns, columns, 1};
  }

  void draw_attention() {
    BackwardParams& p = params_;
    dtype_ = below(4) ? Dtype::kFloat32 : Dtype::kFloat64;
    p.sequences = p.key_batches = 1 + below(2);
    p.key_heads = p.value_heads = 1 + below(2);
    p.heads = p.key_heads * (1 + below(2));
    p.rows = p.max_rows = below(below(2) ? 18 : below(8) ? 80 : 300);
    p.keys = p.max_keys = below(below(2) ? 40 : 300);
    p.key_dim = p.value_dim = 1 + below(4);
    p.for_backward = true;
    p.softcap = below(4) ? 0 : 2;
    if (below(4) == 0) p.window = {below(50), below(50), below(20), below(2) == 0};
    for (TensorView* each : {&p.query, &p.out, &p.grad_out, &p.grad_query})
      *each = tensor(p.heads, p.rows, p.key_dim);
    for (TensorView* each : {&p.key, &p.value, &p.grad_key, &p.grad_value})
      *each = tensor(p.key_heads, p.keys, p.key_dim);
    for (TensorView* each : {&p.row_max, &p.row_sum}) *each = tensor(p.heads, p.rows, 1);
  }

  void draw_operands() {
    constexpr int64_t kBytes[] = {1, 8, 4, 8, 2, 2, 1, 1, 2, 4};  // By Type.
    Operands& operands = given_.operands;
    operands.score_type = dtype_ == Dtype::kFloat64 ? Type::kFloat64 : Type::kFloat32;
    operands.integers = {any_number(), any_number()};
    for (int64_t left = below(5); left > 0; --left) {
      Capture capture{nullptr, Type(below(2) ? below(10) : 1 + below(2)), {}, {}};
      const bool is_huge = below(8) == 0;  // Its gradient is summed in place.
      for (int64_t dim = is_huge ? 2 : below(4); dim > 0; --dim) {
        capture.sizes.push_back(is_huge ? 520 : below(below(2) ? 5 : 40));
        capture.strides.push_back(below(2) ? 1 : below(50));
      }
      const int64_t bytes = kBytes[int(capture.type)];
      char* data = static_cast<char*>(zeros(capture.span() * bytes));
      const bool is_tame = below(2);
      for (int64_t at = 0; at < capture.span(); ++at) {
        const int64_t number = is_tame ? below(9) - 2 : any_number();
        std::memcpy(data + at * bytes, &number, bytes);
      }
      capture.data = data;
      operands.captures.push_back(capture);
    }
  }

  void draw_blocks() {
    constexpr int64_t kSides[] = {1, 3, 16, 32, 50, 128, 1 << 30};
    BlockLists& lists = given_.blocks;
    lists.rows = kSides[below(7)], lists.keys = kSides[below(7)];
    const int64_t bands = ceil_div(params_.rows, lists.rows);
    const int64_t columns = ceil_div(params_.keys, lists.keys);
    const bool is_damaged = below(8) == 0;
    for (BlockList* list : {&lists.partial, &lists.full}) {
      const int64_t heads = below(2) ? params_.heads : 1, width = list->width = below(columns + 2);
      const auto table = [&](int64_t per_band, int64_t limit) {
        auto* numbers = static_cast<int32_t*>(zeros(heads * bands * per_band * 4));
        for (int64_t at = 0; at < heads * bands * per_band; ++at)
          numbers[at] = is_damaged && below(20) == 0 ? any_number() : below(limit);
        return TensorView{numbers, {}, 0, heads > 1 ? bands * per_band : 0, per_band, 1};
      };
      list->counts = table(1, width + 1);
      list->columns = table(width, columns + 1);
      if (below(2)) break;
    }
  }

  bool is_accepted(const Words& words, Role role) const {
    try {
      read_program(words, role, given_.operands);
      return true;
    } catch (const std::runtime_error&) {
      return false;
    }
  }

  // Grown by guesses, of which the reader itself picks the sound ones.
  Words program(Role role) {
    const int64_t type = int64_t(role == Role::kMask ? Type::kBool : given_.operands.score_type);
    Words words{kProgramVersion, 0, kNone, int64_t(Op::kConstant), type, 1, 0, 0};
    const auto count = [&] { return int64_t(words.size() - 3) / 5; };
    const auto type_at = [&](int64_t at) { return words[3 + 5 * at + 1]; };
    const auto keep_if_sound = [&](const Words& changed) {
      if (is_accepted(changed, role)) words = changed;
    };
    const auto guess = [&](Op op, int64_t own_type, int64_t a, int64_t b, int64_t c) {
      Words longer = words;
      longer.insert(longer.end(), {int64_t(op), own_type, a, b, c});
      keep_if_sound(longer);
    };
    for (int op = 0; op <= int(Op::kGrad); ++op)
      guess(Op(op), op == 0 || op == int(Op::kGrad) ? type : int64_t(Type::kInt64), 0, 0, 0);
    const auto earlier = [&] {
      return below(2) ? below(count()) : count() - 1 - below(smaller(count(), 3));
    };
    for (int64_t tries = below(200); tries > 0; --tries) {
      const Op op = Op(below(2) ? below(int(Op::kCos) + 1) : int(Op::kConstant) + below(12));
      const int64_t a = earlier(), b = earlier();
      if (op == Op::kConstant || op == Op::kInteger) {
        guess(op, below(4), any_number(), 0, 0);
      } else if (op == Op::kCapture && !given_.operands.captures.empty()) {
        const int64_t number = below(given_.operands.captures.size());
        const Capture& capture = given_.operands.captures[number];
        guess(op, int64_t(capture.type), number, 0, 0);
        for (size_t dim = 0; dim < capture.sizes.size(); ++dim)
          guess(Op::kIndex, int64_t(capture.type), count() - 1, below(2) ? 1 + below(5) : earlier(),
                0);
        const int64_t place = count() - 1, wide = int64_t(arithmetic_type(capture.type));
        guess(Op::kLoad, int64_t(capture.type), place, 0, 0);
        guess(Op::kCast, wide, earlier(), 0, 0);
        guess(Op::kAccumulate, wide, place, count() - 1, 0);
      } else {
        const bool gives_truth = is_comparison(op) || op == Op::kInRange;
        guess(op,
              op == Op::kCast ? below(below(2) ? 3 : 10)
              : gives_truth   ? 0
                              : type_at(op == Op::kWhere ? b : a),
              a, b, earlier());
      }
    }
    // The result takes in many values, so that few are dropped as unneeded.
    for (int64_t at = count() - 1; at > 0; at -= 1 + below(3)) {
      const int64_t before = count();
      guess(Op::kCast, type, at, 0, 0);
      if (count() == before) continue;
      guess(role == Role::kMask ? Op::kXor : Op::kAdd, type, before, words[1], 0);
      words[1] = count() - 1;
    }
    Words with_fault = words;
    with_fault[2] = below(count());
    keep_if_sound(with_fault);
    return words;
  }

  void damage(Words& words) {
    for (int64_t left = 1 + below(2); left > 0; --left) {
      int64_t& word = words[below(words.size())];
      word = below(2) ? any_number() : below(words.size() / 5 + 2);
    }
    if (below(8) == 0) words.resize(1 + below(words.size()));
  }

  void classify(const ThreadPool& pool) {
    const BlockLists& lists = given_.blocks;
    const Extents extents{params_.sequences, params_.heads, params_.rows, params_.keys};
    void* states = zeros(extents.batch * extents.heads * ceil_div(extents.rows, lists.rows) *
                         ceil_div(extents.keys, lists.keys));
    classify_blocks(read_program(given_.mask_program, Role::kMask, given_.operands),
                    given_.operands, extents, lists.rows, lists.keys, static_cast<uint8_t*>(states),
                    pool);
  }

  std::mt19937_64 random_;
  std::vector<std::unique_ptr<char[]>> blocks_;
  Dtype dtype_;
  BackwardParams params_;
  FunctionArguments given_;
};

}  // namespace
}  // namespace sdpa::test

int main(int count, char** arguments) {
  if (count != 4 || !sdpa::cpu::select_isa(arguments[1])) return EXIT_FAILURE;
  const uint64_t first = std::stoull(arguments[2]), trials = std::stoull(arguments[3]);
  int outcomes[3] = {};
  for (uint64_t seed = first; seed < first + trials; ++seed) {
    std::fprintf(stderr, "seed %lu\n", static_cast<unsigned long>(seed));  // In case of a crash.
    ++outcomes[sdpa::test::Trial(seed).run()];
  }
  std::printf("%d %d %d\n", outcomes[0], outcomes[1], outcomes[2]);
}
