// How backward, and its tangent, go over the scores: as forward does, with query tiles outermost.
// schedule.h says how threads then share the gradients without locks or atomics.
#pragma once

#include "cpu/faint_cells.h"
#include "cpu/gradient_sums.h"
#include "cpu/query_tile.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Operand>
struct GradientTile : QueryTile<Operand> {
  using Real = Accumulator<Operand>;

  explicit GradientTile(const ForwardParams& params)
      : QueryTile<Operand>(params, kDottedAndSummed),
        grad_out(params.value_dim, kDottedAndSummed),
        grad_query(params.key_dim) {}

  typename Products<Operand>::Rows grad_out;
  Panels<Real> grad_query;                     // key_dim x rows, not yet scaled
  alignas(kCacheLine) Real delta[kQueryTile];  // sum(out * grad_out) - grad_lse
};

// A key tile by a query tile. A panel that is narrower than the buffer walks down its columns.
template <class Real>
Buffer<Real> tile_of_scores(const ForwardParams& params) {
  const int64_t keys = smaller(kKeyTile, params.max_keys);
  return kPanelRows<Real> < kQueryTile ? Buffer<Real>::for_column_walks(keys, kQueryTile)
                                       : Buffer<Real>(keys, kQueryTile);
}

// An error in delta is common to a whole row of dS, so it does not average out. This is Kahan's
// sum, of a few terms at a time to shorten its chain of latencies.
template <class Real, class Rows>
Vector<Real> compensated_dot(Matrix<Real> out, const Rows& grad_out, int64_t lane) {
  constexpr int64_t kTerms = 4;
  Vector<Real> sum{}, lost{};
  for (int64_t first = 0; first < grad_out.dim; first += kTerms) {
    Vector<Real> part{};
    SDPA_UNROLL for (int64_t i = 0; i < kTerms; ++i) {
      const int64_t d = first + i;
      if (d < grad_out.dim) part += load(out[d]) * grad_out.column(d, lane);
    }
    const Vector<Real> before = sum;
    part += lost;
    sum += part;
    lost = part - (sum - before);
  }
  return sum;
}

// One worker's walk. It packs the operands, and loads and stores the sums of dQ, dK and dV.
template <class Operand>
class GradientWalk {
  using Real = Accumulator<Operand>;

 public:
  GradientWalk(const BackwardParams& params, const BackwardPlan& plan, const MaskMap<Real>& map,
               const SharedSums<Real>& shared)
      : products(params),
        key_tile(params, map, kDottedAndSummed, kDotted),
        key_sums(params, plan, shared),
        params_(params),
        plan_(plan),
        shared_(shared),
        faint_cells_(params, map) {}

  // One round of one item. `upcoming` is the item that this worker takes next, if known. It calls
  // start(tile) on each query tile that it has loaded, and passes `steps` to KeyTile::sweep.
  template <class Tile, class Start, class... Steps>
  void run(std::vector<Tile>& all_tiles, int64_t item, int64_t upcoming, int64_t round, Start start,
           Steps... steps) {
    [[maybe_unused]] const typename Products<Operand>::Session session;
    round_ = round;
    for (std::optional<QueryBlock> next = plan_.first_block(params_, item); next;) {
      const QueryBlock block = *next;
      next = plan_.next_block(params_, item, block);
      sequence = Sequence(params_, block.sequence);
      if (plan_.begins_family(block)) {
        key_sums.select(sequence, block.first_head, key_part(block));
        if (round_ == 0) key_sums.clear();
      }
      const TileSpan<Tile> tiles = place_tiles(all_tiles, block, sequence);
      for (Tile& query_tile : tiles) {
        load_tile(query_tile);
        start(query_tile);
      }

      const bool completes_keys = last_round() && (!next || plan_.begins_family(*next));
      look_ahead(block, next || upcoming == kNoItem ? next : plan_.first_block(params_, upcoming),
                 completes_keys);
      if (!block.tiles.empty())
        key_tile.template sweep<kQueryTile>(tiles, sequence, key_part(block), products, steps...);
      for (const Tile& query_tile : tiles) store_tile(query_tile);
      if (completes_keys) key_sums.write();
    }
  }

  // These rows' shares of their sink's gradient are its weight times `factors`.
  void set_sink_terms(const GradientTile<Operand>& tile, int64_t lane, Vector<Real> factors) const {
    Real* terms = tile.rows_in(shared_.sink_terms, sequence, 1).template as<Real>().data;
    const Vector<Real> sink = splat(*params_.sinks.at<Real>(0, tile.head));
    const FinalSoftmax<Real> softmax(tile.row_max + lane, tile.row_sum + lane, kLanes<Real>);
    store_some(terms + lane, softmax.weigh(sink, 0) * factors, tile.rows.size() - lane);
  }

  Sequence sequence;
  Products<Operand> products;
  KeyTile<Operand> key_tile;
  KeySums<Real> key_sums;

 private:
  Part key_part(const QueryBlock& block) const {
    return {(block.part.index + round_) % plan_.parts, plan_.parts};
  }
  bool last_round() const { return round_ == plan_.parts - 1; }

  void load_tile(GradientTile<Operand>& tile) {
    products.pack(tile.queries, tile.rows_in(params_.query, sequence, params_.key_dim),
                  params_.scale);
    products.pack(tile.grad_out, tile.rows_in(params_.grad_out, sequence, params_.value_dim));
    for (int64_t lane = 0; lane < tile.rows.size(); lane += kLanes<Real>) {
      store(tile.row_max + lane, tile.load_numbers(params_.row_max, sequence, lane));
      store(tile.row_sum + lane, tile.load_numbers(params_.row_sum, sequence, lane));
    }
    tile.least_cell = faint_cells_.vanish(tile, sequence) ? Cell::kClear : Cell::kFaint;
    if (round_ == 0) {
      tile.grad_query.clear(tile.rows.size());
    } else {
      pack_transposed<Real>(tile.grad_query,
                            tile.rows_in(shared_.grad_query, sequence, params_.key_dim));
    }
  }

  void store_tile(const GradientTile<Operand>& tile) const {
    Real factors[kQueryTile];
    std::fill_n(factors, kQueryTile, last_round() ? params_.scale : 1);
    const TensorView& target = last_round() ? params_.grad_query : shared_.grad_query;
    unpack_transposed<Real>(tile.rows_in(target, sequence, params_.key_dim), tile.grad_query,
                            factors);
  }

  void look_ahead(const QueryBlock& block, const std::optional<QueryBlock>& upcoming,
                  bool completes_keys) {
    Prefetcher& prefetcher = products.prefetcher;
    prefetcher.forget();
    if (upcoming && !upcoming->tiles.empty()) {
      const Sequence next(params_, upcoming->sequence);
      key_tile.request_first(prefetcher, *upcoming, next, key_part(*upcoming));
      request_rows(prefetcher, *upcoming, next, params_.out, params_.value_dim);
      request_rows(prefetcher, *upcoming, next, params_.grad_out, params_.value_dim);
      request_rows(prefetcher, *upcoming, next, params_.query, params_.key_dim);
    }
    if (completes_keys) key_sums.request_gradients(prefetcher);
    request_rows(prefetcher, block, sequence, params_.grad_query, params_.key_dim);
  }

  const BackwardParams& params_;
  const BackwardPlan& plan_;
  const SharedSums<Real>& shared_;
  FaintCells<Real> faint_cells_;
  int64_t round_ = 0;
};

// Plans a pass and runs it. It ends with retire(worker) on each worker in turn.
template <class Worker, class Real, class Params, class Retire>
void run_rounds(const Params& params, const ThreadPool& pool, Retire retire) {
  const MaskMap<Real> map(params, pool);
  const BackwardPlan plan = plan_backward(params, pool.threads, Worker::tile_bytes(params));
  const SharedSums<Real> shared(params, plan);
  auto workers = several<Worker>(plan.workers, params, plan, map, shared);
  for (int64_t round = 0; round < plan.parts; ++round) {
    plan.share_out(pool, [&](int64_t worker, int64_t item, int64_t upcoming) {
      workers[worker].differentiate(item, upcoming, round);
    });
  }
  for (const Worker& worker : workers) retire(worker);
  shared.add_up_row_terms(params, plan);
}

}  // namespace sdpa::cpu::SDPA_ISA
