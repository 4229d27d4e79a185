// The tangent of backward: each of its lines, by the product rule. A name that begins with t is a
// tangent. Second derivatives are symmetric, so this is also the gradient of backward, and the
// gradient of forward's tangent.
#pragma once

#include "cpu/dropout.h"
#include "cpu/gradient_walk.h"
#include "cpu/score_tangents.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Real>
class BackwardTangentWorker {
  struct Tile : GradientTile<Real> {
    explicit Tile(const ForwardParams& params)
        : GradientTile<Real>(params),
          tangent_queries(params.key_dim, kDottedAndSummed),
          tangent_grad_out(params.value_dim, kDottedAndSummed) {}

    typename Products<Real>::Rows tangent_queries, tangent_grad_out;
    alignas(kCacheLine) Real tangent_lse[kQueryTile];
    alignas(kCacheLine) Real tangent_delta[kQueryTile];
  };

  // Keys by rows. They begin as S, tS, dP and tdP, and end as P, tP, dS and tdS.
  struct Scores {
    Matrix<Real> weights, tangent_weights, grads, tangent_grads;
  };

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    return kQueryTile * (5 * params.key_dim + 4 * params.value_dim) * sizeof(Real);
  }

  BackwardTangentWorker(const BackwardTangentParams& params, const BackwardPlan& plan,
                        const MaskMap<Real>& map, const SharedSums<Real>& shared)
      : params_(params),
        tangents_(params.tangents),
        shared_(shared),
        map_(map),
        walk_(params, plan, map, shared),
        moved_(params, params.tangents, kDottedAndSummed, kDotted),
        storage_{tile_of_scores<Real>(params), tile_of_scores<Real>(params),
                 tile_of_scores<Real>(params), tile_of_scores<Real>(params)},
        squashed_(params.softcap != 0 ? kKeyTile : 0, kPanelRows<Real>),
        bends_(params.softcap != 0 ? kKeyTile : 0, kPanelRows<Real>),
        out_(params.value_dim),
        tangent_out_(params.value_dim),
        tiles_(several<Tile>(plan.block_tiles, params)) {}

  void differentiate(int64_t item, int64_t upcoming, int64_t round) {
    walk_.run(
        tiles_, item, upcoming, round, [this](Tile& tile) { start(tile); },
        [this](Tile& tile, const Patch& patch) { absorb(tile, patch); },
        [this](Range keys, int64_t rows) {
          moved_.pack(walk_.products, walk_.sequence, tiles_[0].head, keys, rows);
        });
  }

 private:
  Scores scores_from(int64_t lane) const {
    return {storage_[0].from(0, lane), storage_[1].from(0, lane), storage_[2].from(0, lane),
            storage_[3].from(0, lane)};
  }

  // One step of the algorithm, with every matrix of scores transposed:
  //   tP = P * (tS - tLSE),   tdP = V tdO + tV dO,   tdS = tP * (dP - delta) + P * (tdP - tdelta)
  //   tdQ += K' tdS + tK' dS,   tdK += tdS Q + dS tQ,   tdV += tP dO + P tdO
  void absorb(Tile& tile, const Patch& patch) {
    for_each_piece<kPanelRows<Real>>(patch.rows, [&](Range rows) {
      absorb_panel(tile, {patch.head, rows, patch.keys},
                   scores_from(rows.begin - patch.rows.begin));
    });
    Products<Real>& products = walk_.products;
    const auto [weights, tangent_weights, grads, tangent_grads] = scores_from(0);
    const Matrix<Real> keys = walk_.key_sums.keys(patch), values = walk_.key_sums.values(patch);
    products.sum_over_rows(keys, tangent_grads, tile.queries, patch);
    if (tangents_.query) products.sum_over_rows(keys, grads, tile.tangent_queries, patch);
    products.sum_over_rows(values, tangent_weights, tile.grad_out, patch);
    if (params_.tangent_grad_out)
      products.sum_over_rows(values, weights, tile.tangent_grad_out, patch);
  }

  // All of the step that does not sum over rows.
  void absorb_panel(Tile& tile, const Patch& patch, const Scores& scores) {
    Products<Real>& products = walk_.products;
    const Sequence& sequence = walk_.sequence;
    const auto &keys = walk_.key_tile.keys, &values = walk_.key_tile.values;
    const auto [weights, tangent_weights, grads, tangent_grads] = scores;
    const PatchScores<Real> adjusted{weights, patch,         sequence,
                                     map_,    no_functions_, {squashed_, {}}};

    products.dot(weights, keys, tile.queries, patch);
    adjust_scores(params_, adjusted);
    moved_.dot(products, tangent_weights, keys, tile.queries, tile.tangent_queries, patch);
    if (params_.softcap != 0) keep_bends(patch, tangent_weights);
    moved_.adjust(tangent_weights, adjusted);

    products.dot(grads, values, tile.grad_out, patch);
    products.dot_sum(tangent_grads, patch,
                     {{params_.tangent_grad_out, values, tile.tangent_grad_out},
                      {tangents_.value, moved_.values, tile.grad_out}});
    differentiate_softmax(tile, patch, scores);
    if (params_.grad_mask) add_to_mask_gradient(params_.grad_mask, tangent_grads, sequence, patch);
    if (shared_.slope_terms)
      add_to_slope_terms(shared_.slope_terms, tangent_grads, sequence, patch);
    if (params_.softcap != 0) differentiate_softcap(patch, grads, tangent_grads);

    products.sum_over_keys(tile.grad_query, keys, tangent_grads, patch);
    if (tangents_.key) products.sum_over_keys(tile.grad_query, moved_.keys, grads, patch);
  }

  void differentiate_softmax(const Tile& tile, const Patch& patch, const Scores scores) const {
    const int64_t first = patch.first_lane();
    const Real *delta = tile.delta + first, *tangent_delta = tile.tangent_delta + first;
    const Real* tangent_lse = tile.tangent_lse + first;
    const FinalSoftmax<Real> softmax(tile.row_max + first, tile.row_sum + first, patch.rows.size());
    const auto step = [&, scores](int64_t key, int64_t row, Vector<Real> kept, Real keep_scale) {
      const auto at = [&](Matrix<Real> matrix) { return matrix[key] + row; };
      const Vector<Real> weight = softmax.weigh(load(at(scores.weights)), row);
      const Vector<Real> tangent_weight =
          weight *
          where_weighted(weight, load(at(scores.tangent_weights)) - load(tangent_lse + row));
      const Vector<Real> excess = kept * keep_scale * load(at(scores.grads)) - load(delta + row);
      const Vector<Real> tangent_excess =
          kept * keep_scale * load(at(scores.tangent_grads)) - load(tangent_delta + row);
      store(at(scores.weights), kept * weight);
      store(at(scores.tangent_weights), kept * tangent_weight);
      store(at(scores.grads), weight * excess);
      store(at(scores.tangent_grads), tangent_weight * excess + weight * tangent_excess);
    };
    for_each_weight<Real>(params_.dropout, walk_.sequence, patch, step);
  }

  // The tangent of the log of the softcap's slope.
  void keep_bends(const Patch& patch, Matrix<Real> tangent_products) const {
    const Matrix<Real> squashed = squashed_, bends = bends_;
    const Real factor = -2 / params_.softcap;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t row) {
      store(bends[key] + row,
            factor * load(squashed[key] + row) * load(tangent_products[key] + row));
    });
  }

  void differentiate_softcap(const Patch& patch, Matrix<Real> grads, Matrix<Real> tangents) const {
    const Matrix<Real> squashed = squashed_, bends = bends_;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t row) {
      const Vector<Real> slope = Softcap::slope(load(squashed[key] + row));
      const Vector<Real> grad = slope * load(grads[key] + row);
      store(grads[key] + row, grad);
      store(tangents[key] + row, slope * load(tangents[key] + row) + grad * load(bends[key] + row));
    });
  }

  void start(Tile& tile) {
    const Sequence& sequence = walk_.sequence;
    const auto like_out = [&](const TensorView& tensor) {
      return tile.rows_in(tensor, sequence, params_.value_dim);
    };
    if (tangents_.query) {
      walk_.products.pack(tile.tangent_queries,
                          tile.rows_in(tangents_.query, sequence, params_.key_dim), params_.scale);
    }
    if (params_.tangent_grad_out)
      walk_.products.pack(tile.tangent_grad_out, like_out(params_.tangent_grad_out));
    pack_transposed<Real>(out_, like_out(params_.out));
    pack_transposed<Real>(tangent_out_, like_out(tangents_.out));
    for (int64_t lane = 0; lane < tile.rows.size(); lane += kLanes<Real>) start_rows(tile, lane);
  }

  void start_rows(Tile& tile, int64_t lane) {
    const auto numbers = [&](const TensorView& tensor) {
      return tensor ? tile.load_numbers(tensor, walk_.sequence, lane) : Vector<Real>{};
    };
    const Matrix<Real> out = out_.from(0, lane), tangent_out = tangent_out_.from(0, lane);
    const Vector<Real> tangent_lse = numbers(tangents_.lse);
    const Vector<Real> delta =
        compensated_dot(out, tile.grad_out, lane) - numbers(params_.grad_lse);
    Vector<Real> tangent_delta =
        compensated_dot(tangent_out, tile.grad_out, lane) - numbers(params_.tangent_grad_lse);
    if (params_.tangent_grad_out)
      tangent_delta += compensated_dot(out, tile.tangent_grad_out, lane);
    store(tile.tangent_lse + lane, tangent_lse);
    store(tile.delta + lane, delta);
    store(tile.tangent_delta + lane, tangent_delta);
    if (!params_.sinks) return;
    // A sink is a key whose value is zero.
    const Real tangent_sink = tangents_.sinks ? *tangents_.sinks.at<Real>(0, tile.head) : 0;
    walk_.set_sink_terms(tile, lane, (tangent_lse - tangent_sink) * delta - tangent_delta);
  }

  const BackwardTangentParams& params_;
  const Tangents& tangents_;
  const SharedSums<Real>& shared_;
  const MaskMap<Real>& map_;
  GradientWalk<Real> walk_;
  FunctionRunner no_functions_{nullptr};
  ScoreTangents<Real> moved_;
  Buffer<Real> storage_[4];
  Buffer<Real> squashed_, bends_;   // keys x a panel's rows
  Panels<Real> out_, tangent_out_;  // value_dim x rows, on their way into delta and its tangent
  std::vector<Tile> tiles_;
};

template <class Real>
void backward_tangent(const BackwardTangentParams& params, const ThreadPool& pool) {
  run_rounds<BackwardTangentWorker<Real>, Real>(params, pool, [](const auto&) {});
}

}  // namespace sdpa::cpu::SDPA_ISA
