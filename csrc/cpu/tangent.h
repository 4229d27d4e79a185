// The tangent of forward. A name that begins with t is a tangent:
//   tLSE = sum(P * tS),   tO = (P * tS) V + P tV - tLSE * O
//
// It runs the online softmax again and does not read forward's. That may come from a kernel which
// rounds scores otherwise, and where scores are huge, one last bit makes a weight wildly wrong.
#pragma once

#include "cpu/dropout.h"
#include "cpu/faint_cells.h"
#include "cpu/query_tile.h"
#include "cpu/score_tangents.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class TangentWorker {
  // Its two sums are not yet divided by row_sum.
  struct Tile : QueryTile<Real> {
    explicit Tile(const ForwardParams& params)
        : QueryTile<Real>(params, kDotted),
          tangent_queries(params.key_dim, kDotted),
          tangent_out(params.value_dim) {}

    typename Products<Real>::Rows tangent_queries;
    Panels<Real> tangent_out;  // value_dim x rows, without its last term
    alignas(kCacheLine) Real tangent_lse[kQueryTile];
  };

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    return kQueryTile * (2 * params.key_dim + params.value_dim) * sizeof(Real);
  }

  TangentWorker(const TangentParams& params, const MaskMap<Real>& map, int64_t block_tiles)
      : params_(params),
        tangents_(params.tangents),
        map_(map),
        products_(params),
        faint_cells_(params, map),
        key_tile_(params, map, kDotted, kSummed),
        moved_(params, params.tangents, kDotted, kSummed),
        weights_(smaller(kKeyTile, params.max_keys), kPanelRows<Real>),
        tangent_weights_(smaller(kKeyTile, params.max_keys), kPanelRows<Real>),
        squashed_(params.softcap != 0 ? kKeyTile : 0, kPanelRows<Real>),
        out_(params.value_dim),
        tiles_(several<Tile>(block_tiles, params)) {}

  void differentiate(const QueryBlock& block) {
    sequence_ = Sequence(params_, block.sequence);
    products_.prefetcher.forget();
    const TileSpan<Tile> tiles = place_tiles(tiles_, block, sequence_);
    for (Tile& tile : tiles) {
      const auto pack = [&](auto& rows, const TensorView& tensor) {
        products_.pack(rows, tile.rows_in(tensor, sequence_, params_.key_dim), params_.scale);
      };
      pack(tile.queries, params_.query);
      if (tangents_.query) pack(tile.tangent_queries, tangents_.query);
    }
    sweep(tiles, Cell::kClear);  // As in forward.
    for (Tile& tile : tiles) {
      if (!faint_cells_.vanish(tile, sequence_)) sweep({&tile, &tile + 1}, Cell::kFaint);
      finish(tile);
    }
  }

 private:
  void sweep(TileSpan<Tile> tiles, Cell least_cell) {
    for (Tile& tile : tiles) {
      const FirstLogit<Real> first(params_, tile.head);
      std::fill_n(tile.row_max, kQueryTile, first.row_max);
      std::fill_n(tile.row_sum, kQueryTile, first.row_sum);
      const bool sink_moves = tangents_.sinks && first.row_sum != 0;
      std::fill_n(tile.tangent_lse, kQueryTile,
                  sink_moves ? *tangents_.sinks.at<Real>(0, tile.head) : 0);
      tile.tangent_out.clear(tile.rows.size());
      tile.least_cell = least_cell;
    }
    key_tile_.template sweep<kPanelRows<Real>>(
        tiles, sequence_, Part{}, products_,
        [this](Tile& tile, const Patch& patch) { absorb(tile, patch); },
        [&](Range keys, int64_t rows) {
          moved_.pack(products_, sequence_, tiles.first->head, keys, rows);
        });
  }

  // One step for one panel, with every matrix transposed.
  void absorb(Tile& tile, const Patch& patch) {
    const int64_t lane = patch.first_lane();
    alignas(kCacheLine) Real rescale[kPanelRows<Real>];
    const PatchScores<Real> scores{weights_, patch,         sequence_,
                                   map_,     no_functions_, {squashed_, {}}};

    products_.dot(weights_, key_tile_.keys, tile.queries, patch);
    adjust_scores(params_, scores);
    moved_.dot(products_, tangent_weights_, key_tile_.keys, tile.queries, tile.tangent_queries,
               patch);
    moved_.adjust(tangent_weights_, scores);
    update_softmax<Real>(weights_, patch.keys.size(), patch.rows.size(), tile.row_max + lane,
                         tile.row_sum + lane, rescale);
    weigh(patch, tile.tangent_lse + lane, rescale);
    if (params_.dropout.seed) drop(patch);
    products_.sum_over_keys(tile.tangent_out, key_tile_.values, tangent_weights_, patch, rescale);
    if (tangents_.value) products_.sum_over_keys(tile.tangent_out, moved_.values, weights_, patch);
  }

  // tS becomes P * tS, which each row adds to its sum.
  void weigh(const Patch& patch, Real* sums, const Real* rescale) const {
    const Matrix<Real> weights = weights_, tangents = tangent_weights_;
    for (int64_t lane = 0; lane < patch.rows.size(); lane += kLanes<Real>) {
      Vector<Real> sum{};
      for_each_piece<kRowSumPart>({0, patch.keys.size()}, [&](Range keys) {
        Vector<Real> part{};
        for (int64_t key = keys.begin; key < keys.end; ++key) {
          const Vector<Real> weight = load(weights[key] + lane);
          const Vector<Real> term = weight * where_weighted(weight, load(tangents[key] + lane));
          store(tangents[key] + lane, term);
          part += term;
        }
        sum += part;
      });
      store(sums + lane, load(sums + lane) * load(rescale + lane) + sum);
    }
  }

  void drop(const Patch& patch) const {
    const Matrix<Real> weights = weights_, tangents = tangent_weights_;
    for_each_dropout_factor<Real>(params_.dropout, sequence_, patch,
                                  [=](int64_t key, int64_t lane, Vector<Real> kept) {
                                    store(weights[key] + lane, load(weights[key] + lane) * kept);
                                    store(tangents[key] + lane, load(tangents[key] + lane) * kept);
                                  });
  }

  void finish(Tile& tile) {
    const Real keep_scale = params_.dropout.keep_scale;
    alignas(kCacheLine) Real normalizers[kQueryTile];
    pack_transposed<Real>(out_, tile.rows_in(params_.out, sequence_, params_.value_dim));
    for (int64_t lane = 0; lane < tile.rows.size(); lane += kLanes<Real>) {
      const Matrix<Real> sums = tile.tangent_out.from(0, lane), out = out_.from(0, lane);
      const Vector<Real> sum = load(tile.tangent_lse + lane);
      for (int64_t d = 0; d < params_.value_dim; ++d) {
        store(sums[d], keep_scale * load(sums[d]) - sum * load(out[d]));
      }
      store(normalizers + lane, inverse_sum(load(tile.row_sum + lane)));
      store(tile.tangent_lse + lane, sum * load(normalizers + lane));
    }
    unpack_transposed<Real>(tile.rows_in(tangents_.out, sequence_, params_.value_dim),
                            tile.tangent_out, normalizers);
    tile.save_numbers(tangents_.lse, sequence_, tile.tangent_lse);
    tile.save_numbers(params_.row_max, sequence_, tile.row_max);
    tile.save_numbers(params_.row_sum, sequence_, tile.row_sum);
  }

  const ForwardParams& params_;
  const Tangents& tangents_;
  const MaskMap<Real>& map_;
  Products<Real> products_;
  FaintCells<Real> faint_cells_;
  FunctionRunner no_functions_{nullptr};
  KeyTile<Real> key_tile_;
  ScoreTangents<Real> moved_;
  Buffer<Real> weights_, tangent_weights_, squashed_;  // keys x a panel's rows
  Panels<Real> out_;                                   // value_dim x rows
  std::vector<Tile> tiles_;
  Sequence sequence_;
};

template <class Real>
void tangent(const TangentParams& params, const ThreadPool& pool) {
  using Worker = TangentWorker<Real>;
  const MaskMap<Real> map(params, pool);
  const ForwardPlan plan = plan_forward(params, pool.threads, Worker::tile_bytes(params));
  auto workers = several<Worker>(plan.workers, params, map, plan.block_tiles);
  share_out(pool, plan.workers, plan.runs, [&](int64_t worker, int64_t block, int64_t) {
    workers[worker].differentiate(plan.blocks[block]);
  });
}

}  // namespace sdpa::cpu::SDPA_ISA
