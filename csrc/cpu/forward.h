// FlashAttention-2's forward pass.
#pragma once

#include "cpu/dropout.h"
#include "cpu/faint_cells.h"
#include "cpu/schedule.h"
#include "cpu/scores.h"
#include "cpu/softmax.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class ForwardWorker {
  struct Tile : QueryTile<Real> {
    explicit Tile(const ForwardParams& params)
        : QueryTile<Real>(params), output(params.value_dim, kQueryTile) {}

    Buffer<Real> output;  // value_dim x rows, not yet divided by row_sum
  };

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    return kQueryTile * (params.key_dim + params.value_dim) * sizeof(Real);
  }

  ForwardWorker(const ForwardParams& params, const MaskMap<Real>& map, int64_t block_tiles)
      : params_(params),
        map_(map),
        scorer_(params, map),
        faint_cells_(params, map),
        key_tile_(params),
        scores_(smaller(kKeyTile, params.max_keys), kQueryTile),
        tiles_(several<Tile>(block_tiles, params)) {}

  void attend(const QueryBlock& block) {
    sequence_ = Sequence(params_, block.sequence);
    const TileSpan<Tile> tiles{tiles_.data(), tiles_.data() + block.tiles.size()};
    int64_t number = block.tiles.begin;
    for (Tile& query_tile : tiles) {
      query_tile.head = block.head_of(number);
      query_tile.rows = block.rows_of(number++, sequence_);
      query_tile.load_queries(params_, sequence_);
    }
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
  void sweep(TileSpan<Tile> tiles, Cell least_cell) {
    for (Tile& query_tile : tiles) {
      const FirstLogit<Real> first(params_, query_tile.head);
      std::fill_n(query_tile.row_max, kQueryTile, first.row_max);
      std::fill_n(query_tile.row_sum, kQueryTile, first.row_sum);
      std::fill_n(query_tile.output.data, params_.value_dim * kQueryTile, Real{0});
      query_tile.least_cell = least_cell;
    }
    key_tile_.sweep(tiles, sequence_, map_, 0, 1,
                    [this](Tile& query_tile, const Patch& patch) { absorb(query_tile, patch); });
  }

  // One step of the algorithm, with every matrix transposed:
  //   S = K Q,   P = exp(S - row_max),   O = O * rescale + V' P
  void absorb(Tile& query_tile, const Patch& patch) {
    const int64_t lane = patch.first_lane(), rows = patch.rows.size(), keys = patch.keys.size();
    const Matrix<Real> weights = scores_;
    alignas(kCacheLine) Real rescale[kQueryTile];

    scorer_.score(scores_, query_tile, key_tile_.keys(patch), patch, sequence_);
    update_softmax<Real>(scores_, keys, rows, query_tile.row_max + lane, query_tile.row_sum + lane,
                         rescale);
    if (params_.dropout.seed) {
      for_each_dropout_factor<Real>(params_.dropout, sequence_, patch,
                                    [weights](int64_t key, int64_t row, Vector<Real> factors) {
                                      store(weights[key] + row, load(weights[key] + row) * factors);
                                    });
    }
    multiply<Left::kTransposed, Real>({query_tile.output.from(0, lane), key_tile_.values(patch),
                                       weights, params_.value_dim, rows, keys, true, rescale});
  }

  void finish(const Tile& query_tile) {
    const auto rows_in = [&](const TensorView& tensor, int64_t columns) {
      return query_rows(tensor, sequence_, query_tile.head, query_tile.rows, columns);
    };
    alignas(kCacheLine) Real normalizers[kQueryTile];
    for (int64_t lane = 0; lane < kQueryTile; lane += kLanes<Real>) {
      store(normalizers + lane, inverse_sum(load(query_tile.row_sum + lane)));
    }
    unpack_transposed<Real>(rows_in(params_.out, params_.value_dim), query_tile.output,
                            normalizers);
    const int64_t rows = query_tile.rows.size();
    std::copy_n(query_tile.row_max, rows, rows_in(params_.row_max, 1).template as<Real>().data);
    std::copy_n(query_tile.row_sum, rows, rows_in(params_.row_sum, 1).template as<Real>().data);
  }

  const ForwardParams& params_;
  const MaskMap<Real>& map_;
  Scorer<Real> scorer_;
  FaintCells<Real> faint_cells_;
  KeyTile<Real> key_tile_;
  Buffer<Real> scores_;  // keys x rows
  std::vector<Tile> tiles_;
  Sequence sequence_;
};

template <class Real>
void forward(const ForwardParams& params, const ThreadPool& pool) {
  const MaskMap<Real> map(params, pool);
  const ForwardPlan plan =
      plan_forward(params, pool.threads, ForwardWorker<Real>::tile_bytes(params));
  auto workers = several<ForwardWorker<Real>>(plan.workers, params, map, plan.block_tiles);
  share_out(pool, plan.workers, plan.blocks.size(),
            [&](int64_t worker, int64_t block) { workers[worker].attend(plan.blocks[block]); });
}

}  // namespace sdpa::cpu::SDPA_ISA
