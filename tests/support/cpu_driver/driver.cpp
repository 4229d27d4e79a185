// Runs the CPU kernels on seeded random problems, without torch, and checks every result.
//
//   driver                                          lists the instruction sets that this CPU has
//   driver ISA FIRST_SEED COUNT MOST_WORK DTYPE...  runs problems of up to MOST_WORK multiply-adds
//   driver ISA VALUE_MEAN WINDOW_LEFT DROPOUT_P     prints the errors of a `Cancelling` problem
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "allocator.h"
#include "cpu/kernels.h"
#include "reference.h"

namespace sdpa::test {
namespace {

int64_t most_workers = 1;

void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", complaint);
  std::abort();
}

bool keeps_denormals() {
  volatile float least_normal = std::numeric_limits<float>::min();
  volatile float denormal = least_normal / 2;
  return denormal * 2 == least_normal;
}

void run_on_new_threads(int64_t workers, cpu::ThreadPool::Body body, const void* context) {
  allow_allocations(kUnlimited);  // For the threads themselves.
  most_workers = larger(most_workers, workers);
  std::vector<std::thread> threads;
  for (int64_t worker = 0; worker < workers; ++worker) {
    threads.emplace_back([=] {
      allow_allocations(0);  // A worker must not throw, so one that allocates ends the program.
      body(worker, context);
      require(keeps_denormals(), "a pool thread's floating-point mode changed");
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// The last worker takes nearly every item, which must not change a bit of the results.
void run_in_reverse(int64_t workers, cpu::ThreadPool::Body body, const void* context) {
  while (workers > 0) body(--workers, context);
}

// Makes ever later allocations fail, until the pass gets through. It must throw, and leak nothing.
template <class Pass>
void run_despite_failures(Pass pass) {
  for (int64_t allowed = 0;; allowed += 1 + allowed / 16) {
    try {
      allow_allocations(allowed);
      pass();
      return allow_allocations(kUnlimited);
    } catch (const std::bad_alloc&) {
      require(keeps_denormals(), "a failed call changed the floating-point mode");
    }
  }
}

template <class Run>
Results solve(const Problem& problem, const cpu::ThreadPool& pool, Run run) {
  Results results = problem.blank_results;
  const BackwardParams params = problem.params_writing_to(results);
  run([&] { cpu::run_forward(params, pool); });
  if (problem.differentiated) run([&] { cpu::run_backward(params, pool); });
  require(keeps_denormals(), "the caller's floating-point mode changed");
  return results;
}

// Runs both passes over tangents, with the inputs as their own direction. Python checks values.
// Here the passes must stay inside their tensors, and repeat.
template <class Run>
Results solve_tangents(const Problem& problem, const Results& known, const cpu::ThreadPool& pool,
                       Run run) {
  Results results = problem.blank_results, spare = problem.blank_results;
  BackwardTangentParams second;
  static_cast<BackwardParams&>(second) = problem.params_writing_to(results);
  const TensorView mask = second.mask.dtype == Dtype::kBool ? TensorView{} : second.mask;
  second.tangents = {
      second.query, second.key,          second.value, mask,
      second.sinks, second.alibi_slopes, second.out,   problem.params_writing_to(spare).row_max};
  second.tangent_grad_out = second.grad_out;
  second.out = problem.params_writing_to(known).out;
  second.may_decode = false;
  const TangentParams first{second, second.tangents};
  run([&] { cpu::run_tangent(first, pool); });
  if (problem.differentiated) run([&] { cpu::run_backward_tangent(second, pool); });
  return results;
}

bool identical(const Results& a, const Results& b) {
  const auto tensors = {&Results::out,        &Results::row_max,   &Results::row_sum,
                        &Results::grad_query, &Results::grad_key,  &Results::grad_value,
                        &Results::grad_mask,  &Results::grad_sinks};
  return std::all_of(tensors.begin(), tensors.end(),
                     [&](auto tensor) { return (a.*tensor).bytes() == (b.*tensor).bytes(); });
}

std::string check(const Problem& problem, bool again) {
  const cpu::ThreadPool threaded{problem.threads, run_on_new_threads},
      reversed{problem.threads, run_in_reverse};
  const auto once = [](auto pass) { pass(); };
  const auto despite_failures = [](auto pass) { run_despite_failures(pass); };
  const Results results = solve(problem, threaded, once);
  const std::string error = first_error(problem, results);
  if (!error.empty() || !again) return error;
  const Results alone = solve(problem, {1, run_in_reverse}, once);
  if (alone.out.bytes() != results.out.bytes()) return "forward differs on one thread";
  const bool repeats = identical(results, solve(problem, reversed, despite_failures)) &&
                       identical(solve_tangents(problem, results, threaded, once),
                                 solve_tangents(problem, results, reversed, despite_failures));
  return repeats ? "" : "results differ after failed allocations, in another order";
}

int print_errors(const std::vector<std::string>& arguments) {
  const Problem problem(
      Cancelling{std::stod(arguments[1]), std::stoll(arguments[2]), std::stod(arguments[3])});
  const Results results = solve(problem, {1, run_in_reverse}, [](auto pass) { pass(); });
  for (const double error : errors_over_rounding(problem, results)) std::printf("%g\n", error);
  return EXIT_SUCCESS;
}

int check_problems(const std::vector<std::string>& arguments) {
  constexpr uint64_t kRepeatEvery = 4;
  const std::map<std::string, Dtype> names{{"float16", Dtype::kFloat16},
                                           {"bfloat16", Dtype::kBFloat16},
                                           {"float32", Dtype::kFloat32},
                                           {"float64", Dtype::kFloat64}};
  require(arguments.size() > 4, "usage: driver ISA FIRST_SEED COUNT MOST_WORK DTYPE...");
  const uint64_t first = std::stoull(arguments[1]), count = std::stoull(arguments[2]);
  std::vector<Dtype> dtypes;
  for (size_t i = 4; i < arguments.size(); ++i) dtypes.push_back(names.at(arguments[i]));

  uint64_t right = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    std::fprintf(stderr, "seed %lu\n", static_cast<unsigned long>(seed));  // In case of a crash.
    const Problem problem(seed, std::stod(arguments[3]), dtypes);
    const std::string error = check(problem, seed % kRepeatEvery == 0);
    right += error.empty();
    if (!error.empty()) {
      std::printf("seed %lu: %s\n%s\n", static_cast<unsigned long>(seed), error.c_str(),
                  problem.describe().c_str());
    }
  }
  std::printf("%d right, on up to %d threads\n", int(right), int(most_workers));
  return right == count ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run(const std::vector<std::string>& arguments) {
  require(cpu::select_isa(arguments[0]), "this CPU or this build lacks that instruction set");
  return arguments.size() == 4 ? print_errors(arguments) : check_problems(arguments);
}

}  // namespace
}  // namespace sdpa::test

int main(int count, char** arguments) {
  if (count > 1) return sdpa::test::run({arguments + 1, arguments + count});
  for (const char* name : sdpa::cpu::supported_isas()) std::puts(name);
}
