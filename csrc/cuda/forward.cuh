// FlashAttention-2 forward (Dao, 2023). A block takes one tile of query rows, split across its
// warps, past every tile of keys that they see.
//
// Decode is the same loop with three additions: the heads of a run are folded into the rows, so
// that their keys are read once; the keys are split across blocks; and they may lie in pages.
#pragma once

#include "cuda/assignment.cuh"
#include "cuda/copies.cuh"
#include "cuda/dropout.cuh"
#include "cuda/products.cuh"
#include "cuda/rounded_sums.cuh"
#include "cuda/softmax.cuh"
#include "cuda/traits.cuh"

namespace sdpa::cuda {

template <class T>
struct ForwardShared {
  typename T::QueryTile query;
  typename T::KeyTile key, value;
  Assignment assignment;
};

template <class T, bool kIsDecode>
class ForwardBlock {
  using Scores = Fragment<T::kQueryTile, T::kKeyTile, T::kWarps, 1>;
  using Out = Fragment<T::kQueryTile, T::kHeadDim, T::kWarps, 1>;
  using Softmax = OnlineSoftmax<Out::kOwnRows>;

 public:
  CUTE_DEVICE explicit ForwardBlock(const ForwardArguments& arguments)
      : params_(arguments.params),
        plan_(arguments.plan),
        shared_(*reinterpret_cast<ForwardShared<T>*>(shared_memory)),
        work_(shared_.assignment.work),
        sequence_(shared_.assignment.sequence),
        mask_(shared_.assignment.mask) {}

  CUTE_DEVICE void run() {
    shared_.assignment.fill(params_, plan_);
    if (first_folded() >= sequence_.rows * fold()) return;
    if (!sequence_.is_sound) return write_not_a_number();
    const Range tiles = own_key_tiles();
    if (kIsDecode && sequence_.pages && !has_sound_pages(tiles)) return write_not_a_number();

    Out out;
    Softmax softmax;
    if (!tiles.empty()) attend(tiles.begin * T::kKeyTile, tiles.end * T::kKeyTile, out, softmax);
    write_results(out, softmax);
  }

 private:
  // Values arrive while the scores are computed, and the next keys while the values are used.
  CUTE_DEVICE void attend(int begin_key, int end_key, Out& out, Softmax& softmax) {
    load_queries();
    load_keys(begin_key);
    CUTE_NO_UNROLL
    for (int first_key = begin_key; first_key < end_key; first_key += T::kKeyTile) {
      cute::cp_async_wait<0>();
      __syncthreads();  // The keys are here, and the last values are done with.
      load_values(first_key);

      Scores scores;
      add_product(scores, shared_.query, transposed(shared_.key));

      cute::cp_async_wait<0>();
      __syncthreads();  // The values are here, and the keys are done with.
      const int next_key = first_key + T::kKeyTile;
      if (next_key < end_key) load_keys(next_key);

      if constexpr (T::kHasOptions) make_logits(scores, first_key);
      if (!mask_.shows_all(place(0).row, last_row(), first_key, T::kKeyTile)) {
        mask_.hide(scores, [&](int r) { return own_place(r).row; }, first_key);
      }
      softmax.update(scores, score_unit(), [&](const float* factors) {
        out.for_each([&](float& value, int r, int) { value *= factors[r]; });
        if (sums_rounded_weights()) rounded_sums_.scale(factors);
      });
      if (sums_rounded_weights()) rounded_sums_.add(scores);
      if (T::uses(kDropout, plan_)) drop_weights(scores, first_key);
      add_rounded_product(out, scores, shared_.value);
      if (adds_remainders()) {
        keep_remainders<typename T::Element>(scores);
        add_rounded_product(out, scores, shared_.value);
      }
    }
  }

  // The basic variant never scales its scores: softmax does it in a multiply that it needs anyway.
  CUTE_DEVICE float score_unit() const { return T::kHasOptions ? 1 : plan_.scale; }

  CUTE_DEVICE bool adds_remainders() const { return !kIsDecode && T::uses(kRemainders, plan_); }
  CUTE_DEVICE bool sums_rounded_weights() const {
    return !kIsDecode && params_.for_backward && !adds_remainders();
  }

  CUTE_DEVICE void make_logits(Scores& scores, int first_key) const {
    if (T::uses(kSoftcap, plan_)) {
      apply_softcap(scores, plan_, [](float, int, int) {});
    } else {
      apply_scale(scores, plan_);
    }
    if (!T::uses(kAlibi, plan_)) return;
    apply_alibi(
        scores, params_.alibi_slopes, work_.sequence, sequence_.diagonal,
        [&](int r) { return own_place(r); }, first_key);
  }

  CUTE_DEVICE void drop_weights(Scores& weights, int first_key) const {
    KeptWeights<Scores> kept;
    kept.draw(params_.dropout, work_.sequence, [&](int r) { return own_place(r); }, first_key);
    kept.zero_the_rest(weights);
  }

  // The tile's rows count through (row, head of the run), the head fastest.
  CUTE_DEVICE int fold() const { return kIsDecode ? plan_.heads_per_run : 1; }
  // Under a causal mask the last tiles have the most to do, so they start first.
  CUTE_DEVICE int first_folded() const { return (plan_.tiles - 1 - work_.tile) * T::kQueryTile; }
  CUTE_DEVICE int rows_left() const { return mask_.rows * fold() - first_folded(); }
  CUTE_DEVICE HeadRow place(int tile_row) const {
    const unsigned folded = first_folded() + tile_row;
    return {work_.first_head + static_cast<int>(folded % fold()),
            static_cast<int>(folded / fold())};
  }
  CUTE_DEVICE HeadRow own_place(int r) const { return place(Scores::row(r)); }
  CUTE_DEVICE int last_row() const { return place(min(rows_left(), T::kQueryTile) - 1).row; }

  CUTE_DEVICE RowIndex query_index(HeadRow at) const {
    return {sequence_.query_batch, at.head, sequence_.first_row + at.row};
  }
  CUTE_DEVICE RowIndex result_index(HeadRow at) const {
    RowIndex index = query_index(at);
    if (kIsDecode) index.batch = index.batch * plan_.splits + work_.split;
    return index;
  }

  CUTE_DEVICE Range own_key_tiles() const {
    const Range tiles =
        sequence_.keys_seen_by_any({place(0).row, last_row() + 1}).tiles(T::kKeyTile);
    if (!kIsDecode) return tiles;
    const int share = (static_cast<int>(tiles.size()) + plan_.splits - 1) / plan_.splits;
    return Range{0, tiles.size()}.tile(work_.split, share).shifted(tiles.begin);
  }

  // A bad page spoils its whole sequence, so the splits also share out those that none reads.
  CUTE_DEVICE bool has_sound_pages(Range tiles) const {
    const Range keys{mask_.first_seen(), mask_.last_seen() + 1};
    const Range read{tiles.begin * T::kKeyTile, tiles.end * T::kKeyTile};
    const Range share = keys.tile(work_.split, (mask_.keys + plan_.splits - 1) / plan_.splits);
    return sequence_.has_sound_pages(params_, keys.intersect(read)) &&
           sequence_.has_sound_pages(params_, share);
  }

  CUTE_DEVICE void load_queries() {
    gather_async<T::kThreads>(shared_.query, rows_left(), [&](int row) {
      return query_index(place(row)).template in<uint16_t>(params_.query);
    });
  }

  CUTE_DEVICE void load_keys(int first_key) {
    load_slots(shared_.key, params_.key, shared_.assignment.keys, first_key);
  }

  CUTE_DEVICE void load_values(int first_key) {
    load_slots(shared_.value, params_.value, shared_.assignment.values, first_key);
  }

  CUTE_DEVICE void load_slots(typename T::KeyTile& tile, const TensorView& source,
                              const uint16_t* start, int first_key) {
    if (!kIsDecode || !sequence_.pages) {
      return load_async<T::kThreads>(tile, mask_.keys, start, first_key, source.row_stride);
    }
    const unsigned page_size = params_.keys, first_slot = sequence_.first_key;
    const int least = mask_.first_seen(), most = mask_.last_seen();
    const auto address_of = [&](int key) {
      const unsigned slot = first_slot + key;
      return start + sequence_.pages[slot / page_size] * source.batch_stride +
             slot % page_size * source.row_stride;
    };
    const bool is_in_one_page = (first_slot + first_key) % page_size + T::kKeyTile <= page_size;
    if (is_in_one_page && least <= first_key && first_key + T::kKeyTile - 1 <= most) {
      return load_async<T::kThreads>(tile, T::kKeyTile, address_of(first_key), 0,
                                     source.row_stride);
    }
    // A page outside every window may have been freed, so its hidden keys repeat a visible one.
    gather_async<T::kThreads>(tile, mask_.keys - first_key, [&](int key) {
      return address_of(min(max(first_key + key, least), most));
    });
  }

  CUTE_DEVICE void write_results(Out& out, Softmax& softmax) {
    const bool takes_sink = params_.sinks && (!kIsDecode || work_.split == 0);
    CUTE_UNROLL
    for (int r = 0; r < Out::kOwnRows; ++r) {
      const RowIndex index = result_index(own_place(r));
      const float sink = takes_sink ? *params_.sinks.at<float>(0, index.head) : -INFINITY;
      float factor = plan_.keep_scale;
      if (sums_rounded_weights()) factor *= rounded_sums_.correction(r, softmax.row_sum[r]);
      factor *= softmax.finish(r, score_unit(), sink);
      CUTE_UNROLL
      for (float& value : out.values[r]) value *= factor;
      if (Out::row(r) < rows_left() && Out::column(0) == 0) {
        *index.in<float>(params_.row_max) = softmax.row_max[r];
        *index.in<float>(params_.row_sum) = softmax.row_sum[r];
      }
    }
    store_rows(out, shared_.query, rows_left(), params_.out,
               [&](int row) { return result_index(place(row)); });
  }

  // Reaches the rows beyond the grid too, which a sequence longer than max_rows has.
  CUTE_DEVICE void write_not_a_number() const {
    static_assert(T::kQueryTile <= T::kThreads);
    if (threadIdx.x >= T::kQueryTile) return;
    const int64_t end = sequence_.rows * fold(), stride = plan_.tiles * T::kQueryTile;
    CUTE_NO_UNROLL
    for (int64_t row = threadIdx.x; first_folded() + row < end; row += stride) {
      const RowIndex index = result_index(place(row));
      *index.in<float>(params_.row_max) = *index.in<float>(params_.row_sum) = NAN;
      CUTE_NO_UNROLL
      for (int column = 0; column < T::kHeadDim; column += kChunk) {
        Chunk::not_a_number().store(params_.out, index, column);
      }
    }
  }

  const ForwardParams& params_;
  const Plan& plan_;
  ForwardShared<T>& shared_;
  const Work& work_;
  const CheckedSequence& sequence_;
  const Mask& mask_;
  RoundedSums<typename T::Element, Scores> rounded_sums_;
};

template <class T, bool kIsDecode>
__global__ void __launch_bounds__(T::kThreads)
    attention_forward(CUTE_GRID_CONSTANT const ForwardArguments arguments) {
  SDPA_FROM_SM80((ForwardBlock<T, kIsDecode>(arguments).run()));
}

template <class T>
ForwardKernel prefill_kernel() {
  return T::template describe<ForwardShared<T>>(attention_forward<T, false>);
}

template <class T>
ForwardKernel decode_kernel() {
  return T::template describe<ForwardShared<T>>(attention_forward<T, true>);
}

}  // namespace sdpa::cuda
