// FlashAttention-2's backward pass. It walks the scores as forward does, with query tiles
// outermost; schedule.h says how threads then share the gradients without locks or atomics.
#pragma once

#include "cpu/dropout.h"
#include "cpu/faint_cells.h"
#include "cpu/gradient_sums.h"
#include "cpu/patch_scores.h"
#include "cpu/query_tile.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Operand>
class BackwardWorker {
  using Real = Accumulator<Operand>;
  using Rows = typename Products<Operand>::Rows;

  struct Tile : QueryTile<Operand> {
    explicit Tile(const ForwardParams& params)
        : QueryTile<Operand>(params, kDottedAndSummed),
          grad_out(params.value_dim, kDottedAndSummed),
          grad_query(params.key_dim) {}

    Rows grad_out;
    Panels<Real> grad_query;                     // key_dim x rows, not yet scaled
    alignas(kCacheLine) Real delta[kQueryTile];  // sum(out * grad_out) - grad_lse
  };

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    const int64_t operands = 2 * (params.key_dim + params.value_dim) * sizeof(Operand);
    return kQueryTile * (operands + params.key_dim * sizeof(Real));
  }

  BackwardWorker(const BackwardParams& params, const BackwardPlan& plan, const MaskMap<Real>& map,
                 const SharedSums<Real>& shared)
      : params_(params),
        plan_(plan),
        shared_(shared),
        map_(map),
        products_(params),
        faint_cells_(params, map),
        functions_(params.functions),
        key_tile_(params, map, kDottedAndSummed, kDotted),
        key_sums_(params, plan, shared),
        weights_(score_buffer(smaller(kKeyTile, params.max_keys))),
        grad_scores_(score_buffer(smaller(kKeyTile, params.max_keys))),
        cap_slopes_(params.softcap != 0 ? kKeyTile : 0, kPanelRows<Real>),
        memo_(keeps_memo(params) ? kKeyTile : 0, kPanelRows<Real>),
        out_(params.value_dim),
        tiles_(several<Tile>(plan.block_tiles, params)) {}

  // One round of one item. `upcoming` is the item that this worker takes next, if known.
  void differentiate(int64_t item, int64_t upcoming, int64_t round) {
    [[maybe_unused]] const typename Products<Operand>::Session session;
    round_ = round;
    for (std::optional<QueryBlock> next = plan_.first_block(params_, item); next;) {
      const QueryBlock block = *next;
      next = plan_.next_block(params_, item, block);
      sequence_ = Sequence(params_, block.sequence);
      if (plan_.begins_family(block)) {
        key_sums_.select(sequence_, block.first_head, key_part(block));
        if (round_ == 0) key_sums_.clear();
      }
      const TileSpan<Tile> tiles = place_tiles(tiles_, block, sequence_);
      for (Tile& query_tile : tiles) start(query_tile);

      const bool completes_keys = last_round() && (!next || plan_.begins_family(*next));
      look_ahead(block, next || upcoming == kNoItem ? next : plan_.first_block(params_, upcoming),
                 completes_keys);
      if (!block.tiles.empty()) {
        key_tile_.template sweep<kQueryTile>(
            tiles, sequence_, key_part(block), products_,
            [this](Tile& query_tile, const Patch& patch) { absorb(query_tile, patch); });
      }
      for (const Tile& query_tile : tiles) finish(query_tile);
      if (completes_keys) key_sums_.write();
    }
  }

  const FunctionRunner& functions() const { return functions_; }

 private:
  // Keys by rows. A panel that is narrower than the buffer walks down its columns.
  static Buffer<Real> score_buffer(int64_t keys) {
    return kPanelRows<Real> < kQueryTile ? Buffer<Real>::for_column_walks(keys, kQueryTile)
                                         : Buffer<Real>(keys, kQueryTile);
  }

  // Where values have a large mean, dP - delta is far smaller than dP, and keeps all its error.
  // Summing dP in two halves takes a quarter off that.
  int64_t value_stretch() const {
    return std::clamp(ceil_div(params_.value_dim, 2), kStretch / 4, kStretch);
  }

  Part key_part(const QueryBlock& block) const {
    return {(block.part.index + round_) % plan_.parts, plan_.parts};
  }
  bool last_round() const { return round_ == plan_.parts - 1; }

  // One step of the algorithm, with S, P, dP and dS transposed:
  //   P = exp(S - row_max) / row_sum,   dP = V dO,   dS = P * (dP - delta)
  //   dQ += K' dS,   dK += dS Q,   dV += P dO
  void absorb(Tile& query_tile, const Patch& patch) {
    for_each_piece<kPanelRows<Real>>(patch.rows, [&](Range rows) {
      const int64_t lane = rows.begin - patch.rows.begin;
      absorb_panel(query_tile, {patch.head, rows, patch.keys}, weights_.from(0, lane),
                   grad_scores_.from(0, lane));
    });
    products_.sum_over_rows(key_sums_.keys(patch), grad_scores_, query_tile.queries, patch);
    products_.sum_over_rows(key_sums_.values(patch), weights_, query_tile.grad_out, patch);
  }

  // All of the step that does not sum over rows.
  void absorb_panel(Tile& query_tile, const Patch& patch, Matrix<Real> weights,
                    Matrix<Real> grads) {
    const PatchScores<Real> scores{weights, patch,      sequence_,
                                   map_,    functions_, {cap_slopes_, memo_}};
    if (params_.grad_mask)
      products_.prefetcher.request(mask_rows(params_.grad_mask, sequence_, patch));
    scores.request_mask(params_.mask, products_.prefetcher);

    products_.dot(weights, key_tile_.keys, query_tile.queries, patch);
    adjust_scores(params_, scores);
    products_.dot(grads, key_tile_.values, query_tile.grad_out, patch, value_stretch());
    differentiate_softmax(query_tile, patch, weights, grads);
    if (params_.grad_mask) add_to_mask_gradient<Real>(params_.grad_mask, grads, sequence_, patch);
    if (params_.functions) functions_.differentiate(scores.grid(), grads, memo_);
    if (params_.softcap != 0) differentiate_softcap(patch, grads);
    products_.sum_over_keys(query_tile.grad_query, key_tile_.keys, grads, patch);
  }

  // Scores become the weights that multiplied V, and dP becomes dS.
  void differentiate_softmax(const Tile& query_tile, const Patch& patch, Matrix<Real> weights,
                             Matrix<Real> grads) const {
    const Real* delta = query_tile.delta + patch.first_lane();
    alignas(kCacheLine) Real shift[kPanelRows<Real>], normalizer[kPanelRows<Real>];
    for (int64_t row = 0; row < patch.rows.size(); row += kLanes<Real>) {
      const int64_t lane = patch.first_lane() + row;
      store(shift + row, exponent_shift(load(query_tile.row_max + lane)));
      store(normalizer + row, inverse_sum(load(query_tile.row_sum + lane)));
    }
    const auto step = [&, weights, grads, delta](int64_t key, int64_t row, Vector<Real> kept,
                                                 Real keep_scale) {
      const Vector<Real> weight =
          exp(load(weights[key] + row) - load(shift + row)) * load(normalizer + row);
      const Vector<Real> grad_weight = kept * keep_scale * load(grads[key] + row);
      store(grads[key] + row, weight * (grad_weight - load(delta + row)));
      store(weights[key] + row, kept * weight);
    };
    if (params_.dropout.seed) {
      const Real keep_scale = params_.dropout.keep_scale;
      return for_each_dropout_factor<Real>(
          params_.dropout, sequence_, patch,
          [&, keep_scale](int64_t key, int64_t row, Vector<Real> kept) {
            step(key, row, kept, keep_scale);
          });
    }
    for_each_vector<Real>(patch,
                          [&](int64_t key, int64_t row) { step(key, row, splat(Real{1}), 1); });
  }

  void differentiate_softcap(const Patch& patch, Matrix<Real> grads) const {
    const Matrix<Real> slopes = cap_slopes_;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t row) {
      store(grads[key] + row, load(grads[key] + row) * load(slopes[key] + row));
    });
  }

  TensorRows rows_in(const TensorView& tensor, const Tile& query_tile, int64_t columns) const {
    return query_tile.rows_in(tensor, sequence_, columns);
  }

  void start(Tile& query_tile) {
    products_.pack(query_tile.queries, rows_in(params_.query, query_tile, params_.key_dim),
                   params_.scale);
    products_.pack(query_tile.grad_out, rows_in(params_.grad_out, query_tile, params_.value_dim));
    load_row_statistics(query_tile);
    query_tile.least_cell =
        faint_cells_.vanish(query_tile, sequence_) ? Cell::kClear : Cell::kFaint;
    if (round_ == 0) {
      query_tile.grad_query.clear(query_tile.rows.size());
    } else {
      pack_transposed<Real>(query_tile.grad_query,
                            rows_in(shared_.grad_query, query_tile, params_.key_dim));
    }
  }

  void load_row_statistics(Tile& query_tile) {
    const auto statistic = [&](const TensorView& tensor, int64_t lane) {
      const Matrix<Real> values = rows_in(tensor, query_tile, 1).template as<Real>();
      return load_some<Real>(values[lane], values.stride, query_tile.rows.size() - lane);
    };
    pack_transposed<Real>(out_, rows_in(params_.out, query_tile, params_.value_dim));
    for (int64_t lane = 0; lane < query_tile.rows.size(); lane += kLanes<Real>) {
      const Matrix<Real> out = out_.from(0, lane);
      const Vector<Real> row_sum = statistic(params_.row_sum, lane);
      Vector<Real> delta = compensated_dot(out, query_tile.grad_out, lane);
      // Where one key has all the weight, delta must equal its dP, rounding errors included.
      if (min_lane(row_sum) <= 1) {
        delta = row_sum == 1 ? dot_like_products(out, query_tile.grad_out, lane) : delta;
      }
      if (params_.grad_lse) delta -= statistic(params_.grad_lse, lane);
      store(query_tile.delta + lane, delta);
      store(query_tile.row_max + lane, statistic(params_.row_max, lane));
      store(query_tile.row_sum + lane, row_sum);
    }
  }

  // An error in delta is common to a whole row of dS, so it does not average out. This is Kahan's
  // sum, of a few terms at a time to shorten its chain of latencies.
  static Vector<Real> compensated_dot(Matrix<Real> out, const Rows& grad_out, int64_t lane) {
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

  // In the order in which the widened products sum dP.
  Vector<Real> dot_like_products(Matrix<Real> out, const Rows& grad_out, int64_t lane) const {
    Vector<Real> sum{};
    for (int64_t first = 0; first < grad_out.dim; first += value_stretch()) {
      Vector<Real> stretch{};
      for (int64_t d = first; d < smaller(first + value_stretch(), grad_out.dim); ++d) {
        stretch += load(out[d]) * grad_out.column(d, lane);
      }
      sum += stretch;
    }
    return sum;
  }

  void finish(const Tile& query_tile) {
    Real factors[kQueryTile];
    std::fill_n(factors, kQueryTile, last_round() ? params_.scale : 1);
    const TensorView& target = last_round() ? params_.grad_query : shared_.grad_query;
    unpack_transposed<Real>(rows_in(target, query_tile, params_.key_dim), query_tile.grad_query,
                            factors);
    if (params_.sinks && last_round()) differentiate_sink(query_tile);
  }

  // A sink is a key whose value is zero, so its dS is -P * delta.
  void differentiate_sink(const Tile& query_tile) {
    const Real sink = *params_.sinks.at<Real>(0, query_tile.head);
    Real* terms = rows_in(shared_.sink_terms, query_tile, 1).template as<Real>().data;
    for (int64_t lane = 0; lane < query_tile.rows.size(); lane += kLanes<Real>) {
      const Vector<Real> weight = exp(sink - exponent_shift(load(query_tile.row_max + lane))) *
                                  inverse_sum(load(query_tile.row_sum + lane));
      store_some(terms + lane, -weight * load(query_tile.delta + lane),
                 query_tile.rows.size() - lane);
    }
  }

  void look_ahead(const QueryBlock& block, const std::optional<QueryBlock>& upcoming,
                  bool completes_keys) {
    Prefetcher& prefetcher = products_.prefetcher;
    prefetcher.forget();
    if (upcoming && !upcoming->tiles.empty()) {
      const Sequence sequence(params_, upcoming->sequence);
      key_tile_.request_first(prefetcher, *upcoming, sequence, key_part(*upcoming));
      request_rows(prefetcher, *upcoming, sequence, params_.out, params_.value_dim);
      request_rows(prefetcher, *upcoming, sequence, params_.grad_out, params_.value_dim);
      request_rows(prefetcher, *upcoming, sequence, params_.query, params_.key_dim);
    }
    if (completes_keys) key_sums_.request_gradients(prefetcher);
    request_rows(prefetcher, block, sequence_, params_.grad_query, params_.key_dim);
  }

  const BackwardParams& params_;
  const BackwardPlan& plan_;
  const SharedSums<Real>& shared_;
  const MaskMap<Real>& map_;
  Products<Operand> products_;
  FaintCells<Real> faint_cells_;
  FunctionRunner functions_;
  KeyTile<Operand> key_tile_;
  KeySums<Real> key_sums_;
  Buffer<Real> weights_, grad_scores_, cap_slopes_, memo_;  // keys x rows
  Panels<Real> out_;  // value_dim x rows, on their way into delta
  std::vector<Tile> tiles_;
  Sequence sequence_;
  int64_t round_ = 0;
};

template <class Operand>
void backward(const BackwardParams& params, const ThreadPool& pool) {
  using Worker = BackwardWorker<Operand>;
  const MaskMap<Accumulator<Operand>> map(params, pool);
  const BackwardPlan plan = plan_backward(params, pool.threads, Worker::tile_bytes(params));
  const SharedSums<Accumulator<Operand>> shared(params, plan);
  auto workers = several<Worker>(plan.workers, params, plan, map, shared);
  for (int64_t round = 0; round < plan.parts; ++round) {
    plan.share_out(pool, [&](int64_t worker, int64_t item, int64_t upcoming) {
      workers[worker].differentiate(item, upcoming, round);
    });
  }
  for (const Worker& worker : workers) worker.functions().hand_in_sums();
  if (params.sinks) shared.add_sink_gradients(params, plan);
}

}  // namespace sdpa::cpu::SDPA_ISA
