// FlashAttention-2 backward (Dao, 2023). A block keeps one tile of keys and their gradients, and
// visits every tile of queries that sees them, in each head of its run:
//
//   P = exp(Q K' - lse)     dS = P * (dO V' - delta)     dV += P' dO     dK += dS' Q     dQ += dS K
//
// Blocks add to dQ atomically. In deterministic mode there are fewer of them, each with several
// tiles of keys and its own copy of the sums, so that the order of every addition is fixed.
#pragma once

#include "cuda/assignment.cuh"
#include "cuda/copies.cuh"
#include "cuda/dropout.cuh"
#include "cuda/products.cuh"
#include "cuda/query_sums.cuh"
#include "cuda/traits.cuh"

namespace sdpa::cuda {

template <class T>
struct BackwardShared {
  typename T::KeyTile key, value;
  typename T::QueryTile query[2], grad_out;  // The next queries arrive while these are in use.
  SharedTile<typename T::Element, T::kQueryTile, T::kKeyTile> weights, grad_scores;
  RowTerms row_terms[T::kQueryTile];
  Assignment assignment;
};

template <class T>
class BackwardBlock {
  using Scores = SquareFragment<T::kQueryTile, T::kKeyTile, T::kWarps>;
  using GradQuery = SquareFragment<T::kQueryTile, T::kHeadDim, T::kWarps>;
  using GradKey = SquareFragment<T::kKeyTile, T::kHeadDim, T::kWarps>;

 public:
  CUTE_DEVICE explicit BackwardBlock(const BackwardArguments& arguments)
      : arguments_(arguments),
        params_(arguments.params),
        plan_(arguments.plan),
        shared_(*reinterpret_cast<BackwardShared<T>*>(shared_memory)),
        work_(shared_.assignment.work),
        sequence_(shared_.assignment.sequence),
        mask_(shared_.assignment.mask) {}

  CUTE_DEVICE void run() {
    shared_.assignment.fill(params_, plan_);
    if (!sequence_.is_sound) return;
    CUTE_NO_UNROLL
    for (int first_key = work_.tile * T::kKeyTile; first_key < mask_.keys;
         first_key += plan_.tiles * T::kKeyTile) {
      const Range keys{first_key, min(first_key + T::kKeyTile, mask_.keys)};
      const Range tiles = sequence_.rows_seeing_any(keys).tiles(T::kQueryTile);
      GradKey grad_key, grad_value;
      if (!tiles.empty()) {
        differentiate(first_key, tiles.begin * T::kQueryTile, tiles.end * T::kQueryTile, grad_key,
                      grad_value);
      }
      __syncthreads();  // The keys are done with.
      write_gradient(grad_value, plan_.keep_scale, shared_.value, params_.grad_value, first_key);
      write_gradient(grad_key, plan_.scale, shared_.key, params_.grad_key, first_key);
      __syncthreads();  // Both have left the tiles that the next keys go to.
    }
  }

 private:
  CUTE_DEVICE void differentiate(int first_key, int begin_row, int end_row, GradKey& grad_key,
                                 GradKey& grad_value) {
    const int end_head = work_.first_head + plan_.heads_per_run;
    HeadRow tile{work_.first_head, begin_row};
    load_keys_and_values(first_key);
    load_rows(shared_.query[0], params_.query, tile);
    load_upstream(tile);

    CUTE_NO_UNROLL
    for (int stage = 0; tile.head < end_head; stage ^= 1) {
      const HeadRow next = tile.row + T::kQueryTile < end_row
                               ? HeadRow{tile.head, tile.row + T::kQueryTile}
                               : HeadRow{tile.head + 1, begin_row};
      cute::cp_async_wait<0>();
      __syncthreads();  // This tile is here, and the last is done with.
      if (next.head < end_head) load_rows(shared_.query[stage ^ 1], params_.query, next);

      Scores scores, grad_weights;
      add_product(scores, shared_.query[stage], transposed(shared_.key));
      add_product(grad_weights, shared_.grad_out, transposed(shared_.value));
      share_weights_and_gradients(scores, grad_weights, tile, first_key);
      __syncthreads();  // Every warp needs the others' parts of P and dS.

      add_product(grad_value, transposed(shared_.weights), shared_.grad_out);
      __syncthreads();  // dO is done with.
      if (next.head < end_head) load_upstream(next);

      GradQuery grad_query;
      add_product(grad_query, shared_.grad_scores, shared_.key);
      const int copy = params_.deterministic ? work_.tile : 0;
      HeadSums(arguments_, sequence_, tile.head, copy, T::kHeadDim)
          .add(grad_query, tile.row, mask_.rows);
      add_product(grad_key, transposed(shared_.grad_scores), shared_.query[stage]);
      tile = next;
    }
  }

  // Turns Q K' and dO V' into P and dS, and puts those in shared memory. Both lack a constant
  // factor, dropout's and the scale, which the finished gradients get instead.
  CUTE_DEVICE void share_weights_and_gradients(Scores& scores, Scores& grads, HeadRow tile,
                                               int first_key) {
    const auto place = [&](int r) { return HeadRow{tile.head, tile.row + Scores::row(r)}; };
    const auto terms = [&](int r) -> const RowTerms& { return shared_.row_terms[Scores::row(r)]; };

    const bool drops = T::uses(kDropout, plan_);
    KeptWeights<Scores> kept;
    if (drops) {
      kept.draw(params_.dropout, work_.sequence, place, first_key);
      kept.zero_the_rest(grads);
      grads.scale(plan_.keep_scale);
    }
    grads.for_each([&](float& grad, int r, int) { grad -= terms(r).delta; });

    if (T::uses(kSoftcap, plan_)) {
      apply_softcap(scores, plan_, [&](float slope, int r, int c) { grads.values[r][c] *= slope; });
    } else {
      apply_scale(scores, plan_);
    }
    if (T::uses(kAlibi, plan_)) {
      apply_alibi(scores, params_.alibi_slopes, work_.sequence, sequence_.diagonal, place,
                  first_key);
    }
    if (!mask_.shows_all(tile.row, tile.row + T::kQueryTile - 1, first_key, T::kKeyTile)) {
      mask_.hide(scores, [&](int r) { return place(r).row; }, first_key);
    }

    scores.for_each([&](float& score, int r, int c) {
      score = exp2f((score - terms(r).row_max) * kLog2E - terms(r).log2_sum);
      grads.values[r][c] *= score;
    });
    if (drops) kept.zero_the_rest(scores);
    scores.round_into(shared_.weights);
    grads.round_into(shared_.grad_scores);
  }

  CUTE_DEVICE void load_keys_and_values(int first_key) {
    const Assignment& own = shared_.assignment;
    load_async<T::kThreads>(shared_.key, mask_.keys, own.keys, first_key, params_.key.row_stride);
    load_async<T::kThreads>(shared_.value, mask_.keys, own.values, first_key,
                            params_.value.row_stride);
  }

  CUTE_DEVICE void load_rows(typename T::QueryTile& target, const TensorView& source,
                             HeadRow tile) {
    const auto* start = source.at<uint16_t>(sequence_.query_batch, tile.head, sequence_.first_row);
    load_async<T::kThreads>(target, mask_.rows, start, tile.row, source.row_stride);
  }

  CUTE_DEVICE void load_upstream(HeadRow tile) {
    load_rows(shared_.grad_out, params_.grad_out, tile);
    static_assert(T::kQueryTile <= T::kThreads);
    if (threadIdx.x >= T::kQueryTile) return;
    const int row = tile.row + threadIdx.x;
    const int64_t head_start = (sequence_.query_batch * params_.heads + tile.head) * params_.rows;
    copy_async(&shared_.row_terms[threadIdx.x],
               arguments_.row_terms + head_start + sequence_.first_row + row, row < mask_.rows);
  }

  CUTE_DEVICE void write_gradient(GradKey& gradient, float factor, typename T::KeyTile& staging,
                                  const TensorView& target, int first_key) {
    gradient.scale(factor);
    store_rows(gradient, staging, mask_.keys - first_key, target, [&](int key) {
      return RowIndex{sequence_.key_batch, work_.run, sequence_.first_key + first_key + key};
    });
  }

  const BackwardArguments& arguments_;
  const BackwardParams& params_;
  const Plan& plan_;
  BackwardShared<T>& shared_;
  const Work& work_;
  const CheckedSequence& sequence_;
  const Mask& mask_;
};

template <class T>
__global__ void __launch_bounds__(T::kThreads)
    attention_backward(CUTE_GRID_CONSTANT const BackwardArguments arguments) {
  SDPA_FROM_SM80(BackwardBlock<T>(arguments).run());
}

template <class T>
BackwardKernel backward_kernel() {
  return T::template describe<BackwardShared<T>>(attention_backward<T>);
}

}  // namespace sdpa::cuda
