// FlashAttention-2's backward pass. It walks the scores as forward does, with query tiles
// outermost; schedule.h says how threads then share the gradients without locks or atomics.
#pragma once

#include "cpu/dropout.h"
#include "cpu/faint_cells.h"
#include "cpu/gradient_sums.h"
#include "cpu/schedule.h"
#include "cpu/scores.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class BackwardWorker {
  struct Tile : QueryTile<Real> {
    explicit Tile(const ForwardParams& params)
        : QueryTile<Real>(params),
          grad_out(params.value_dim, kQueryTile),
          grad_query(params.key_dim, kQueryTile),
          queries_by_row(kQueryTile, params.key_dim),
          grad_out_by_row(kQueryTile, params.value_dim) {}

    alignas(kCacheLine) Real delta[kQueryTile];  // sum(out * grad_out) - grad_lse
    Buffer<Real> grad_out, grad_query;           // dim x rows
    Buffer<Real> queries_by_row, grad_out_by_row;
  };

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    return kQueryTile * (3 * params.key_dim + 2 * params.value_dim) * sizeof(Real);
  }

  BackwardWorker(const BackwardParams& params, const BackwardPlan& plan, const MaskMap<Real>& map,
                 const SharedSums<Real>& shared)
      : params_(params),
        plan_(plan),
        map_(map),
        shared_(shared),
        scorer_(params, map),
        faint_cells_(params, map),
        key_tile_(params),
        key_sums_(params, plan, shared),
        weights_(kKeyTile, kQueryTile),
        grad_scores_(larger(kKeyTile, params.value_dim), kQueryTile),
        cap_slopes_(params.softcap != 0 ? kKeyTile : 0, kQueryTile),
        tiles_(several<Tile>(plan.block_tiles, params)) {}

  // One round of one part of a unit.
  void differentiate(const BackwardUnit& unit, int64_t part, int64_t round) {
    part_ = part;
    round_ = round;
    for (int64_t index = unit.sequences.begin; index < unit.sequences.end; ++index) {
      sequence_ = Sequence(params_, index);
      for (int64_t head = unit.heads.begin; head < unit.heads.end; head += plan_.family_heads) {
        key_sums_.select(sequence_, head, key_part());
        if (round_ == 0) key_sums_.clear();
        for (int64_t offset = 0; offset < plan_.family_heads; offset += plan_.group_heads) {
          differentiate_group(head + offset);
        }
        if (last_round()) key_sums_.write();
      }
    }
  }

 private:
  int64_t key_part() const { return (part_ + round_) % plan_.parts; }
  bool last_round() const { return round_ == plan_.parts - 1; }

  void differentiate_group(int64_t first_head) {
    TileSpan<Tile> block{tiles_.data(), tiles_.data()};
    const auto flush = [&] {
      key_tile_.sweep(block, sequence_, map_, key_part(), plan_.parts,
                      [this](Tile& query_tile, const Patch& patch) { absorb(query_tile, patch); });
      for (const Tile& query_tile : block) finish(query_tile);
      block.last = block.first;
    };
    for (int64_t index = 0; index * kQueryTile < sequence_.rows; ++index) {
      if (plan_.part_of(index * kQueryTile) != part_) continue;
      for (int64_t head = first_head; head < first_head + plan_.group_heads; ++head) {
        start(*block.last++, head, Range{0, sequence_.rows}.tile(index, kQueryTile));
        if (block.last - block.first == plan_.block_tiles) flush();
      }
    }
    flush();
  }

  // One step of the algorithm, with S, P, dP and dS transposed:
  //   P = exp(S - row_max) / row_sum,   dP = V dO,   dS = P * (dP - delta)
  //   dV += P dO,   dK += dS Q,   dQ += K' dS
  void absorb(Tile& query_tile, const Patch& patch) {
    const int64_t lane = patch.first_lane(), rows = patch.rows.size(), keys = patch.keys.size();
    const int64_t key_dim = params_.key_dim, value_dim = params_.value_dim;

    scorer_.score(weights_, query_tile, key_tile_.keys(patch), patch, sequence_, cap_slopes_);
    multiply<Left::kPlain, Real>({grad_scores_, key_tile_.values(patch),
                                  query_tile.grad_out.from(0, lane), keys, rows, value_dim});
    differentiate_softmax(query_tile, patch);
    if (params_.grad_mask)
      add_to_mask_gradient<Real>(params_.grad_mask, grad_scores_, sequence_, patch);
    if (params_.softcap != 0) differentiate_softcap(patch);

    multiply<Left::kTransposed, Real>({query_tile.grad_query.from(0, lane), key_tile_.keys(patch),
                                       grad_scores_, key_dim, rows, keys, true});
    multiply<Left::kPlain, Real>({key_sums_.keys(patch), grad_scores_,
                                  query_tile.queries_by_row.from(lane), keys, key_dim, rows, true});
    multiply<Left::kPlain, Real>({key_sums_.values(patch), weights_,
                                  query_tile.grad_out_by_row.from(lane), keys, value_dim, rows,
                                  true});
  }

  // Scores become the weights that multiplied V, and dP becomes dS.
  void differentiate_softmax(const Tile& query_tile, const Patch& patch) {
    const Matrix<Real> weights = weights_, grads = grad_scores_;
    const Real* delta = query_tile.delta + patch.first_lane();
    alignas(kCacheLine) Real shift[kQueryTile], normalizer[kQueryTile];
    for (int64_t row = 0; row < patch.rows.size(); row += kLanes<Real>) {
      const int64_t lane = patch.first_lane() + row;
      store(shift + row, exponent_shift(load(query_tile.row_max + lane)));
      store(normalizer + row, inverse_sum(load(query_tile.row_sum + lane)));
    }
    const auto step = [&, weights, grads, delta](int64_t key, int64_t row, Vector<Real> dropout) {
      const Vector<Real> weight =
          exp(load(weights[key] + row) - load(shift + row)) * load(normalizer + row);
      store(grads[key] + row, weight * (dropout * load(grads[key] + row) - load(delta + row)));
      store(weights[key] + row, dropout * weight);
    };
    if (params_.dropout.seed)
      return for_each_dropout_factor<Real>(params_.dropout, sequence_, patch, step);
    for_each_vector<Real>(patch, [&](int64_t key, int64_t row) { step(key, row, splat(Real{1})); });
  }

  void differentiate_softcap(const Patch& patch) {
    const Matrix<Real> grads = grad_scores_, slopes = cap_slopes_;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t row) {
      store(grads[key] + row, load(grads[key] + row) * load(slopes[key] + row));
    });
  }

  TensorRows rows_in(const TensorView& tensor, const Tile& query_tile, int64_t columns) const {
    return query_rows(tensor, sequence_, query_tile.head, query_tile.rows, columns);
  }

  void start(Tile& query_tile, int64_t head, Range rows) {
    query_tile.head = head;
    query_tile.rows = rows;
    query_tile.load_queries(params_, sequence_);
    const TensorRows grad_out = rows_in(params_.grad_out, query_tile, params_.value_dim);
    pack<Real>(query_tile.queries_by_row, rows_in(params_.query, query_tile, params_.key_dim),
               params_.scale);
    pack<Real>(query_tile.grad_out_by_row, grad_out);
    pack_transposed<Real>(query_tile.grad_out, grad_out);
    load_row_statistics(query_tile);
    query_tile.least_cell =
        faint_cells_.vanish(query_tile, sequence_) ? Cell::kClear : Cell::kFaint;
    if (round_ == 0) {
      std::fill_n(query_tile.grad_query.data, params_.key_dim * kQueryTile, Real{0});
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
    const Matrix<Real> out = grad_scores_;  // Idle between patches.
    pack_transposed(out, rows_in(params_.out, query_tile, params_.value_dim));
    for (int64_t lane = 0; lane < query_tile.rows.size(); lane += kLanes<Real>) {
      // Summed in the order of dP, so that the two cancel exactly where one key has all the weight.
      Vector<Real> delta{};
      for (int64_t d = 0; d < params_.value_dim; ++d) {
        delta += load(out[d] + lane) * load(query_tile.grad_out[d] + lane);
      }
      if (params_.grad_lse) delta -= statistic(params_.grad_lse, lane);
      store(query_tile.delta + lane, delta);
      store(query_tile.row_max + lane, statistic(params_.row_max, lane));
      store(query_tile.row_sum + lane, statistic(params_.row_sum, lane));
    }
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

  const BackwardParams& params_;
  const BackwardPlan& plan_;
  const MaskMap<Real>& map_;
  const SharedSums<Real>& shared_;
  Scorer<Real> scorer_;
  FaintCells<Real> faint_cells_;
  KeyTile<Real> key_tile_;
  KeySums<Real> key_sums_;
  Buffer<Real> weights_, grad_scores_, cap_slopes_;  // keys x rows
  std::vector<Tile> tiles_;
  Sequence sequence_;
  int64_t part_ = 0, round_ = 0;
};

template <class Real>
void backward(const BackwardParams& params, const ThreadPool& pool) {
  const MaskMap<Real> map(params, pool);
  const BackwardPlan plan =
      plan_backward(params, pool.threads, BackwardWorker<Real>::tile_bytes(params));
  const SharedSums<Real> shared(params, plan);
  auto workers = several<BackwardWorker<Real>>(plan.workers, params, plan, map, shared);
  for (int64_t round = 0; round < plan.parts; ++round) {
    share_out(
        pool, plan.workers, plan.units.size() * plan.parts, [&](int64_t worker, int64_t item) {
          workers[worker].differentiate(plan.units[item / plan.parts], item % plan.parts, round);
        });
  }
  if (params.sinks) shared.write_sink_gradients(params);
}

}  // namespace sdpa::cpu::SDPA_ISA
