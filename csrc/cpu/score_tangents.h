// The tangent of scores.h's steps. A name that begins with t is a tangent:
//   tS = softcap's slope * (K tQ + tK Q) - t(ALiBi's slope) * distance + t(mask)
#pragma once

#include <functional>

#include "cpu/patch_scores.h"
#include "cpu/products.h"

namespace sdpa::cpu::SDPA_ISA {

// The tangents of a key tile, and of the scores that it makes with a query tile.
template <class Real>
class ScoreTangents {
  using Rows = typename Products<Real>::Rows;
  using Keys = typename Products<Real>::Keys;

 public:
  ScoreTangents(const ForwardParams& params, const Tangents& tangents, Uses key_uses,
                Uses value_uses)
      : keys(tangents.key ? smaller(kKeyTile, params.max_keys) : 0, params.key_dim, key_uses),
        values(tangents.value ? smaller(kKeyTile, params.max_keys) : 0, params.value_dim,
               value_uses),
        params_(params),
        tangents_(tangents) {}

  void pack(Products<Real>& products, const Sequence& sequence, int64_t head, Range range,
            int64_t rows) {
    const KeyRows of_keys{tangents_.key, sequence, params_.key_head(head), range, keys.dim};
    const KeyRows of_values{tangents_.value, sequence, params_.value_head(head), range, values.dim};
    if (tangents_.key) products.pack(keys, of_keys, rows);
    if (tangents_.value) products.pack(values, of_values, rows);
  }

  // K tQ + tK Q
  void dot(Products<Real>& products, Matrix<Real> result, const Keys& key_tile, const Rows& queries,
           const Rows& tangent_queries, const Patch& patch) const {
    products.dot_sum(
        result, patch,
        {{tangents_.query, key_tile, tangent_queries}, {tangents_.key, keys, queries}});
  }

  // From that to tS, in place. `scores` has been adjusted, and has kept its softcap's tanh.
  void adjust(Matrix<Real> result, const PatchScores<Real>& scores) const {
    PatchScores<Real> moved = scores;
    moved.scores = result;
    if (params_.softcap != 0) {
      moved.update([](Vector<Real> tangent, ScorePlace<Real> place) {
        return tangent * Softcap::slope(load(place.squashed + place.offset));
      });
    }
    if (tangents_.alibi_slopes) Alibi::add(tangents_.alibi_slopes, moved);
    if (!tangents_.mask) return;
    with_mask_element<Real>(tangents_.mask.dtype, [&](auto element) {
      moved.template update_with<decltype(element)>(tangents_.mask, std::plus<>{}, false);
    });
  }

  Keys keys, values;

 private:
  const ForwardParams& params_;
  const Tangents& tangents_;
};

// A score that has no weight may have any tangent, as the log of zero does.
template <class Reals>
SDPA_INLINE Reals where_weighted(Reals weights, Reals tangents) {
  return weights == 0 ? Reals{} : tangents;
}

}  // namespace sdpa::cpu::SDPA_ISA
