// FlashAttention-2's forward pass.
#pragma once

#include "cpu/dropout.h"
#include "cpu/faint_cells.h"
#include "cpu/patch_scores.h"
#include "cpu/query_tile.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Operand>
class ForwardWorker {
  using Real = Accumulator<Operand>;

  struct Tile : QueryTile<Operand> {
    explicit Tile(const ForwardParams& params)
        : QueryTile<Operand>(params, kDotted), output(params.value_dim) {}

    Panels<Real> output;  // value_dim x rows, not yet divided by row_sum
    alignas(kCacheLine) Real rounded_sum[kQueryTile];  // row_sum, of the weights as they multiply V
  };

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    return kQueryTile * (params.key_dim * sizeof(Operand) + params.value_dim * sizeof(Real));
  }

  ForwardWorker(const ForwardParams& params, const MaskMap<Real>& map, int64_t block_tiles)
      : params_(params),
        map_(map),
        products_(params),
        faint_cells_(params, map),
        functions_(params.functions),
        key_tile_(params, map, kDotted, kSummed),
        scores_(smaller(kKeyTile, params.max_keys), kPanelRows<Real>),
        tiles_(several<Tile>(block_tiles, params)) {}

  // `upcoming` is the block that this worker takes next, if known.
  void attend(const QueryBlock& block, const QueryBlock* upcoming) {
    [[maybe_unused]] const typename Products<Operand>::Session session;
    sequence_ = Sequence(params_, block.sequence);
    const TileSpan<Tile> tiles = place_tiles(tiles_, block, sequence_);
    for (Tile& query_tile : tiles) {
      products_.pack(query_tile.queries,
                     query_tile.rows_in(params_.query, sequence_, params_.key_dim), params_.scale);
    }
    look_ahead(block, upcoming);
    // Only the final row_max can prove that the mask's faint cells do not count. It nearly always
    // does, so leave them out, and redo the rare tile where it does not.
    sweep(tiles, Cell::kClear);
    for (Tile& query_tile : tiles) {
      if (!faint_cells_.vanish(query_tile, sequence_)) {
        sweep({&query_tile, &query_tile + 1}, Cell::kFaint);
      }
      finish(query_tile);
    }
  }

 private:
  // Divided by any other sum than that of the rounded weights, the output is off by a share of the
  // values' mean. That hides in its own rounding, but does not cancel in backward's dP - delta.
  bool sums_rounded_weights() const {
    return Products<Operand>::kRoundsWeights && params_.for_backward && !adds_remainders();
  }

  // A sink's gradient sums the output over all rows, and that of a bias shared by all keys sums dS
  // over a row. Either may cancel to less than any rounding. A captured tensor may be such a bias.
  bool adds_remainders() const {
    const TensorView& mask = params_.mask;
    const bool keys_share_bias = mask && mask.dtype != Dtype::kBool && mask.column_stride == 0;
    const bool may_learn = params_.functions && params_.functions->may_learn();
    return params_.for_backward && (params_.sinks || keys_share_bias || may_learn);
  }

  void sweep(TileSpan<Tile> tiles, Cell least_cell) {
    for (Tile& query_tile : tiles) {
      const FirstLogit<Real> first(params_, query_tile.head);
      std::fill_n(query_tile.row_max, kQueryTile, first.row_max);
      std::fill_n(query_tile.row_sum, kQueryTile, first.row_sum);
      if (sums_rounded_weights()) std::fill_n(query_tile.rounded_sum, kQueryTile, first.row_sum);
      query_tile.output.clear(query_tile.rows.size());
      query_tile.least_cell = least_cell;
    }
    key_tile_.template sweep<kPanelRows<Real>>(
        tiles, sequence_, Part{}, products_,
        [this](Tile& query_tile, const Patch& patch) { absorb(query_tile, patch); });
  }

  // One step of the algorithm for one panel, with every matrix transposed:
  //   S = K Q,   P = exp(S - row_max),   O = O * rescale + V' P
  void absorb(Tile& query_tile, const Patch& patch) {
    Real* row_max = query_tile.row_max + patch.first_lane();
    Real* row_sum = query_tile.row_sum + patch.first_lane();
    alignas(kCacheLine) Real rescale[kPanelRows<Real>];
    const PatchScores<Real> scores{scores_, patch, sequence_, map_, functions_};

    scores.request_mask(params_.mask, products_.prefetcher);
    products_.dot(scores_, key_tile_.keys, query_tile.queries, patch);
    adjust_scores(params_, scores);
    update_softmax<Real>(scores_, patch.keys.size(), patch.rows.size(), row_max, row_sum, rescale);
    if constexpr (Products<Operand>::kRoundsWeights) {
      Real* rounded_sum = query_tile.rounded_sum + patch.first_lane();
      if (sums_rounded_weights()) products_.sum_rounded(rounded_sum, scores_, patch, rescale);
    }
    if (params_.dropout.seed) drop(scores_, patch);
    products_.sum_over_keys(query_tile.output, key_tile_.values, scores_, patch, rescale);
    if constexpr (Products<Operand>::kRoundsWeights) {
      if (!adds_remainders()) return;
      products_.keep_remainders(scores_, patch);
      products_.sum_over_keys(query_tile.output, key_tile_.values, scores_, patch);
    }
  }

  void drop(Matrix<Real> weights, const Patch& patch) const {
    for_each_dropout_factor<Real>(params_.dropout, sequence_, patch,
                                  [weights](int64_t key, int64_t row, Vector<Real> kept) {
                                    store(weights[key] + row, load(weights[key] + row) * kept);
                                  });
  }

  void finish(const Tile& query_tile) {
    const Real* sums = sums_rounded_weights() ? query_tile.rounded_sum : query_tile.row_sum;
    const Real keep_scale = params_.dropout.keep_scale;
    alignas(kCacheLine) Real normalizers[kQueryTile];
    for (int64_t lane = 0; lane < kQueryTile; lane += kLanes<Real>) {
      store(normalizers + lane, keep_scale * inverse_sum(load(sums + lane)));
    }
    unpack_transposed<Real>(query_tile.rows_in(params_.out, sequence_, params_.value_dim),
                            query_tile.output, normalizers);
    query_tile.save_numbers(params_.row_max, sequence_, query_tile.row_max);
    query_tile.save_numbers(params_.row_sum, sequence_, query_tile.row_sum);
  }

  void look_ahead(const QueryBlock& block, const QueryBlock* upcoming) {
    Prefetcher& prefetcher = products_.prefetcher;
    prefetcher.forget();
    if (upcoming) {
      const Sequence sequence(params_, upcoming->sequence);
      key_tile_.request_first(prefetcher, *upcoming, sequence, Part{});
      request_rows(prefetcher, *upcoming, sequence, params_.query, params_.key_dim);
    }
    request_rows(prefetcher, block, sequence_, params_.out, params_.value_dim);
  }

  const ForwardParams& params_;
  const MaskMap<Real>& map_;
  Products<Operand> products_;
  FaintCells<Real> faint_cells_;
  FunctionRunner functions_;
  KeyTile<Operand> key_tile_;
  Buffer<Real> scores_;  // keys x a panel's rows
  std::vector<Tile> tiles_;
  Sequence sequence_;
};

template <class Operand>
void forward(const ForwardParams& params, const ThreadPool& pool) {
  using Worker = ForwardWorker<Operand>;
  const MaskMap<Accumulator<Operand>> map(params, pool);
  const ForwardPlan plan = plan_forward(params, pool.threads, Worker::tile_bytes(params));
  auto workers = several<Worker>(plan.workers, params, map, plan.block_tiles);
  share_out(pool, plan.workers, plan.runs, [&](int64_t worker, int64_t block, int64_t upcoming) {
    workers[worker].attend(plan.blocks[block],
                           upcoming == kNoItem ? nullptr : &plan.blocks[upcoming]);
  });
}

}  // namespace sdpa::cpu::SDPA_ISA
