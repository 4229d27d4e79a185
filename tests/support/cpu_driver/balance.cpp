// Plays the planners' work items through threads.h on simulated clocks, and prints how evenly the
// threads are loaded.
//
//   balance forward|backward|decode THREADS HEADS KV_HEADS causal|full ROWSxKEYS...
//
// It prints the time that the call takes, over the mean of all threads' busy times and over the
// time on one thread divided by THREADS. Both are 1 at best; the second includes the extra work of
// cutting finer.
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <numeric>
#include <string>
#include <thread>

#include "cpu/patch.h"
#include "cpu/schedule.h"

namespace sdpa::cpu::portable {
namespace {

// Costs are in scores, counted from the patches that the kernels compute and not from the planners'
// estimates. These are what else takes time, with AVX-512.
constexpr int64_t kVectorRows = 16;
constexpr double kRowCost = 48, kKeyCost = 6, kItemCost = 500;
constexpr int64_t kDim = 64;
constexpr int64_t kTileBytes = 1;  // So that the machine's cache size does not matter.

// A pool whose workers take turns: the one whose clock is earliest runs.
class Clocks {
 public:
  static void run(int64_t workers, ThreadPool::Body body, const void* context) {
    times_.assign(workers, 0);
    turns_ = std::vector<std::condition_variable>(workers);
    std::vector<std::thread> threads;
    for (int64_t worker = 0; worker < workers; ++worker) {
      threads.emplace_back([=] {
        advance(worker, 0);
        body(worker, context);
        advance(worker, kInfinity<double>);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  // Returns when it is this worker's turn again.
  static void advance(int64_t worker, double time) {
    std::unique_lock lock(mutex_);
    times_[worker] += time;
    turns_[earliest()].notify_one();
    if (std::isfinite(time)) turns_[worker].wait(lock, [=] { return earliest() == worker; });
  }

 private:
  static int64_t earliest() {
    return std::min_element(times_.begin(), times_.end()) - times_.begin();
  }

  static inline std::mutex mutex_;
  static inline std::vector<double> times_;
  static inline std::vector<std::condition_variable> turns_;
};

struct Timing {
  double elapsed = 0, busy = 0;

  template <class Cost>
  void add_round(int64_t workers, const std::vector<Run>& runs, Cost cost) {
    std::vector<double> loads(workers);
    const auto work = [&](int64_t worker, int64_t item, int64_t) {
      const double time = kItemCost + cost(item);
      loads[worker] += time;
      if (workers > 1) Clocks::advance(worker, time);
    };
    share_out({workers, Clocks::run}, workers, runs, work);
    elapsed += *std::max_element(loads.begin(), loads.end());
    busy += std::accumulate(loads.begin(), loads.end(), 0.0);
  }
};

double block_cost(const ForwardParams& params, const QueryBlock& block, Part key_part) {
  const Sequence sequence(params, block.sequence);
  const MaskMap<float> no_mask(params, {});
  double cost = 0;
  for (int64_t tile = block.tiles.begin; tile < block.tiles.end; ++tile) {
    cost += kRowCost * block.rows_of(tile, sequence).size();
  }
  for (int64_t index = key_part.first_from(0); index * kKeyTile < sequence.keys;
       index = key_part.first_from(index + 1)) {
    Range packed;
    for (int64_t tile = block.tiles.begin; tile < block.tiles.end; ++tile) {
      const Patches patches({0, block.rows_of(tile, sequence)},
                            Range{0, sequence.keys}.tile(index, kKeyTile), sequence, no_mask);
      for (const Patch& patch : patches) {
        cost += round_up(patch.rows.size(), kVectorRows) * patch.keys.size();
      }
      packed = packed.hull(patches.keys());
    }
    cost += kKeyCost * packed.size();
  }
  return cost;
}

Timing time_forward(const BackwardParams& params, int64_t threads) {
  const ForwardPlan plan = plan_forward(params, threads, kTileBytes);
  Timing timing;
  timing.add_round(plan.workers, plan.runs,
                   [&](int64_t item) { return block_cost(params, plan.blocks[item], {}); });
  return timing;
}

Timing time_backward(const BackwardParams& params, int64_t threads) {
  const BackwardPlan plan = plan_backward(params, threads, kTileBytes);
  Timing timing;
  for (int64_t round = 0; round < plan.parts; ++round) {
    timing.add_round(plan.workers, plan.runs, [&](int64_t item) {
      double cost = 0;
      for (std::optional block = plan.first_block(params, item); block;
           block = plan.next_block(params, item, *block)) {
        cost += block_cost(params, *block, {(block->part.index + round) % plan.parts, plan.parts});
      }
      return cost;
    });
  }
  return timing;
}

Timing time_decode(const BackwardParams& params, int64_t threads) {
  const DecodePlan plan = plan_decode(params, threads);
  Timing timing;
  timing.add_round(plan.workers, plan.runs, [&](int64_t index) {
    const DecodeItem& item = plan.items[index];
    const int64_t rows = plan.group_heads * Sequence(params, item.sequence).rows;
    const int64_t keys = item.keys_of(item.own.end - 1).end - item.keys_of(item.own.begin).begin;
    return item.own.size() * rows * kRowCost + keys * (kKeyCost + rows);
  });
  return timing;
}

void report(const std::vector<std::string>& arguments) {
  std::vector<int32_t> rows{0}, keys{0};
  BackwardParams params;
  for (size_t i = 5; i < arguments.size(); ++i, ++params.sequences) {
    const int32_t own_rows = std::stoi(arguments[i]);
    const int32_t own_keys = std::stoi(arguments[i].substr(arguments[i].find('x') + 1));
    rows.push_back(params.rows += own_rows);
    keys.push_back(params.keys += own_keys);
    params.max_rows = larger(params.max_rows, own_rows);
    params.max_keys = larger(params.max_keys, own_keys);
  }
  params.tables = {rows.data(), keys.data()};
  params.heads = std::stoi(arguments.at(2));
  params.key_heads = params.value_heads = std::stoi(arguments.at(3));
  params.key_dim = params.value_dim = kDim;
  params.window.bottom_right = true;
  if (arguments.at(4) == "causal") params.window.right = 0;

  const std::string& pass = arguments[0];
  const auto time = pass == "forward"  ? time_forward
                    : pass == "decode" ? time_decode
                                       : time_backward;
  const int64_t threads = std::stoi(arguments[1]);
  const Timing shared = time(params, threads), alone = time(params, 1);
  std::printf("%.3f %.3f\n", shared.elapsed * threads / shared.busy,
              shared.elapsed * threads / alone.elapsed);
}

}  // namespace
}  // namespace sdpa::cpu::portable

int main(int count, char** arguments) {
  sdpa::cpu::portable::report({arguments + 1, arguments + count});
}
