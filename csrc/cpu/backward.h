// FlashAttention-2's backward pass.
#pragma once

#include "cpu/dropout.h"
#include "cpu/gradient_walk.h"
#include "cpu/patch_scores.h"

namespace sdpa::cpu::SDPA_ISA {

template <class Operand>
class BackwardWorker {
  using Real = Accumulator<Operand>;
  using Rows = typename Products<Operand>::Rows;
  using Tile = GradientTile<Operand>;

 public:
  static int64_t tile_bytes(const ForwardParams& params) {
    const int64_t operands = 2 * (params.key_dim + params.value_dim) * sizeof(Operand);
    return kQueryTile * (operands + params.key_dim * sizeof(Real));
  }

  BackwardWorker(const BackwardParams& params, const BackwardPlan& plan, const MaskMap<Real>& map,
                 const SharedSums<Real>& shared)
      : params_(params),
        shared_(shared),
        map_(map),
        walk_(params, plan, map, shared),
        functions_(params.functions),
        weights_(tile_of_scores<Real>(params)),
        grad_scores_(tile_of_scores<Real>(params)),
        squashed_(params.softcap != 0 ? kKeyTile : 0, kPanelRows<Real>),
        memo_(keeps_memo(params) ? kKeyTile : 0, kPanelRows<Real>),
        out_(params.value_dim),
        tiles_(several<Tile>(plan.block_tiles, params)) {}

  void differentiate(int64_t item, int64_t upcoming, int64_t round) {
    walk_.run(
        tiles_, item, upcoming, round, [this](Tile& query_tile) { start(query_tile); },
        [this](Tile& query_tile, const Patch& patch) { absorb(query_tile, patch); });
  }

  const FunctionRunner& functions() const { return functions_; }

 private:
  // Where values have a large mean, dP - delta is far smaller than dP, and keeps all its error.
  // Summing dP in two halves takes a quarter off that.
  int64_t value_stretch() const {
    return std::clamp(ceil_div(params_.value_dim, 2), kStretch / 4, kStretch);
  }

  // One step of the algorithm, with S, P, dP and dS transposed:
  //   P = exp(S - row_max) / row_sum,   dP = V dO,   dS = P * (dP - delta)
  //   dQ += K' dS,   dK += dS Q,   dV += P dO
  void absorb(Tile& query_tile, const Patch& patch) {
    for_each_piece<kPanelRows<Real>>(patch.rows, [&](Range rows) {
      const int64_t lane = rows.begin - patch.rows.begin;
      absorb_panel(query_tile, {patch.head, rows, patch.keys}, weights_.from(0, lane),
                   grad_scores_.from(0, lane));
    });
    Products<Operand>& products = walk_.products;
    products.sum_over_rows(walk_.key_sums.keys(patch), grad_scores_, query_tile.queries, patch);
    products.sum_over_rows(walk_.key_sums.values(patch), weights_, query_tile.grad_out, patch);
  }

  // All of the step that does not sum over rows.
  void absorb_panel(Tile& query_tile, const Patch& patch, Matrix<Real> weights,
                    Matrix<Real> grads) {
    Products<Operand>& products = walk_.products;
    const Sequence& sequence = walk_.sequence;
    const PatchScores<Real> scores{weights, patch, sequence, map_, functions_, {squashed_, memo_}};
    if (params_.grad_mask)
      products.prefetcher.request(mask_rows(params_.grad_mask, sequence, patch));
    scores.request_mask(params_.mask, products.prefetcher);

    products.dot(weights, walk_.key_tile.keys, query_tile.queries, patch);
    adjust_scores(params_, scores);
    products.dot(grads, walk_.key_tile.values, query_tile.grad_out, patch, value_stretch());
    differentiate_softmax(query_tile, patch, weights, grads);
    if (params_.grad_mask) add_to_mask_gradient<Real>(params_.grad_mask, grads, sequence, patch);
    if (params_.functions) functions_.differentiate(scores.grid(), grads, memo_);
    if (shared_.slope_terms) add_to_slope_terms<Real>(shared_.slope_terms, grads, sequence, patch);
    if (params_.softcap != 0) differentiate_softcap(patch, grads);
    products.sum_over_keys(query_tile.grad_query, walk_.key_tile.keys, grads, patch);
  }

  // Scores become the weights that multiplied V, and dP becomes dS.
  void differentiate_softmax(const Tile& query_tile, const Patch& patch, Matrix<Real> weights,
                             Matrix<Real> grads) const {
    const int64_t first = patch.first_lane();
    const Real* delta = query_tile.delta + first;
    const FinalSoftmax<Real> softmax(query_tile.row_max + first, query_tile.row_sum + first,
                                     patch.rows.size());
    const auto step = [&, weights, grads, delta](int64_t key, int64_t row, Vector<Real> kept,
                                                 Real keep_scale) {
      const Vector<Real> weight = softmax.weigh(load(weights[key] + row), row);
      const Vector<Real> grad_weight = kept * keep_scale * load(grads[key] + row);
      store(grads[key] + row, weight * (grad_weight - load(delta + row)));
      store(weights[key] + row, kept * weight);
    };
    for_each_weight<Real>(params_.dropout, walk_.sequence, patch, step);
  }

  void differentiate_softcap(const Patch& patch, Matrix<Real> grads) const {
    const Matrix<Real> squashed = squashed_;
    for_each_vector<Real>(patch, [=](int64_t key, int64_t row) {
      store(grads[key] + row, load(grads[key] + row) * Softcap::slope(load(squashed[key] + row)));
    });
  }

  void start(Tile& query_tile) {
    pack_transposed<Real>(out_, query_tile.rows_in(params_.out, walk_.sequence, params_.value_dim));
    for (int64_t lane = 0; lane < query_tile.rows.size(); lane += kLanes<Real>) {
      const Matrix<Real> out = out_.from(0, lane);
      const Vector<Real> row_sum = load(query_tile.row_sum + lane);
      Vector<Real> delta = compensated_dot(out, query_tile.grad_out, lane);
      // Where one key has all the weight, delta must equal its dP, rounding errors included.
      if (min_lane(row_sum) <= 1) {
        delta = row_sum == 1 ? dot_like_products(out, query_tile.grad_out, lane) : delta;
      }
      if (params_.grad_lse)
        delta -= query_tile.load_numbers(params_.grad_lse, walk_.sequence, lane);
      store(query_tile.delta + lane, delta);
      // A sink is a key whose value is zero, so its dS is -P * delta.
      if (params_.sinks) walk_.set_sink_terms(query_tile, lane, -delta);
    }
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

  const BackwardParams& params_;
  const SharedSums<Real>& shared_;
  const MaskMap<Real>& map_;
  GradientWalk<Operand> walk_;
  FunctionRunner functions_;
  Buffer<Real> weights_, grad_scores_, squashed_, memo_;  // keys x rows
  Panels<Real> out_;  // value_dim x rows, on their way into delta
  std::vector<Tile> tiles_;
};

template <class Operand>
void backward(const BackwardParams& params, const ThreadPool& pool) {
  using Worker = BackwardWorker<Operand>;
  run_rounds<Worker, Accumulator<Operand>>(
      params, pool, [](const Worker& worker) { worker.functions().hand_in_sums(); });
}

}  // namespace sdpa::cpu::SDPA_ISA
