#include "cpu/cache.h"

#include "common/sequence.h"
#include "cpu/buffer.h"
#include "cpu/quantize.h"

namespace sdpa::cpu {
namespace {

// Below this many elements, waking a thread costs more than it saves.
constexpr int64_t kElementsPerWorker = 1 << 15;

int64_t workers_for(const ThreadPool& pool, int64_t items, int64_t elements) {
  return smaller(smaller(pool.threads, items), 1 + elements / kElementsPerWorker);
}

template <class Element>
struct Row {
  Row(const TensorView& view, int64_t batch, int64_t head, int64_t row)
      : data(view.at<Element>(batch, head, row)), stride(view.column_stride) {}
  explicit Row(Element* elements) : data(elements), stride(1) {}

  Element& operator[](int64_t column) const { return data[column * stride]; }

  Element* data;
  int64_t stride;
};

template <class Element>
void copy_columns(Row<Element> in, Row<Element> out, Range columns) {
  if (in.stride == 1 && out.stride == 1 && !columns.empty()) {
    std::memmove(&out[columns.begin], &in[columns.begin], columns.size() * sizeof(Element));
    return;
  }
  for (int64_t column = columns.begin; column < columns.end; ++column) out[column] = in[column];
}

template <class Element, class Angle>
void rotate_row(const Rotation& rotation, int64_t position, Row<Element> in, Row<Element> out,
                int64_t dim) {
  using Real = Accumulator<Element>;
  const int64_t step = rotation.interleaved ? 2 : 1;
  const int64_t gap = rotation.interleaved ? 1 : rotation.pairs;
  for (int64_t pair = 0; pair < rotation.pairs; ++pair) {
    const Real cos = widen(*rotation.cos.at<Angle>(position, pair));
    const Real sin = widen(*rotation.sin.at<Angle>(position, pair));
    const int64_t first = pair * step, second = first + gap;
    const Real x = widen(in[first]), y = widen(in[second]);
    out[first] = narrow<Element>(x * cos - y * sin);
    out[second] = narrow<Element>(x * sin + y * cos);
  }
  copy_columns(in, out, {2 * rotation.pairs, dim});
}

// Calls visit(Element{}, Angle{}). The tables hold float32 or the rows' own type.
template <class Visit>
void with_types(Dtype dtype, const Rotation& rotation, const Visit& visit) {
  const auto with_angle = [&](auto element) {
    if (rotation.cos.dtype == dtype) return visit(element, element);
    if (rotation.cos.dtype == Dtype::kFloat32) return visit(element, float{});
    unexpected(rotation.cos.dtype);
  };
  if (dtype == Dtype::kFloat64) return with_angle(double{});
  with_element<float>(dtype, with_angle);
}

// `scratch` has room for the row. Returns its scale.
template <class Element>
float quantize_into(const TensorView& to, Slot slot, int64_t head, Row<Element> row, int64_t dim,
                    float* scratch) {
  for (int64_t d = 0; d < dim; ++d) scratch[d] = widen(row[d]);
  return with_byte(to.dtype, [&](auto byte) {
    return quantize_row(scratch, dim, to.at<decltype(byte)>(slot.batch, head, slot.row),
                        to.column_stride);
  });
}

// The keys, or the values.
struct Side {
  const TensorView &tokens, &cache, &scales;
  int64_t dim;
  Rotation rotation;
};

template <class Element, class Angle>
void append_head(const AppendParams& params, const Side& side, int64_t head, Element* turned,
                 float* scratch) {
  for (int64_t index = 0; index < params.sequences; ++index) {
    const Sequence sequence(params, index);
    const int64_t old_keys = sequence.keys - params.rows;  // Negative if tokens fall in padding.
    for (int64_t key = larger(old_keys, int64_t{0}); key < sequence.keys; ++key) {
      const Slot slot = sequence.slot(key);
      const Row<Element> to =
          side.scales ? Row<Element>(turned) : Row<Element>(side.cache, slot.batch, head, slot.row);
      rotate_row<Element, Angle>(side.rotation, sequence.first_key + key,
                                 {side.tokens, index, head, key - old_keys}, to, side.dim);
      if (!side.scales) continue;
      const float scale = quantize_into(side.cache, slot, head, to, side.dim, scratch);
      *side.scales.at<float>(slot.batch, head, slot.row) = scale;
      if (params.is_latent) *params.value_scales.at<float>(slot.batch, head, slot.row) = scale;
    }
  }
}

}  // namespace

void rotary(const RotaryParams& params, const ThreadPool& pool) {
  const int64_t tokens = params.sequences * params.rows;
  const int64_t workers = workers_for(pool, tokens, tokens * params.heads * params.dim);
  with_types(params.in.dtype, params.rotation, [&](auto element, auto angle) {
    share_out(pool, workers, tokens, [&](int64_t, int64_t token) {
      const int64_t sequence = token / params.rows, row = token % params.rows;
      const int64_t position = params.positions[sequence] + (params.advance ? row : 0);
      for (int64_t head = 0; head < params.heads; ++head) {
        rotate_row<decltype(element), decltype(angle)>(
            params.rotation, position, {params.in, sequence, head, row},
            {params.out, sequence, head, row}, params.dim);
      }
    });
  });
}

// Workers share out heads, not sequences, so two sequences that name one slot never race for it.
void append(const AppendParams& params, const ThreadPool& pool) {
  const int64_t heads = params.key_heads + (params.is_latent ? 0 : params.value_heads);
  const int64_t width = params.key_heads * params.key_dim + params.value_heads * params.value_dim;
  const int64_t workers = workers_for(pool, heads, params.sequences * params.rows * width);
  const Side keys{params.new_key, params.key, params.key_scales, params.key_dim, params.rotation};
  const Side values{params.new_value, params.value, params.value_scales, params.value_dim, {}};
  const int64_t spare_rows = params.key_scales ? larger(workers, 1) : 0;
  const int64_t dim = params.key_scales ? larger(params.key_dim, params.value_dim) : 0;
  with_types(params.new_key.dtype, params.rotation, [&](auto element, auto angle) {
    const Buffer<decltype(element)> turned(spare_rows, dim);
    const Buffer<float> scratch(spare_rows, dim);
    share_out(pool, workers, heads, [&](int64_t worker, int64_t head) {
      const bool is_key = head < params.key_heads;
      append_head<decltype(element), decltype(angle)>(params, is_key ? keys : values,
                                                      is_key ? head : head - params.key_heads,
                                                      turned[worker], scratch[worker]);
    });
  });
}

void quantize(const QuantizeParams& params, const ThreadPool& pool) {
  constexpr int64_t kRowsPerItem = 64;
  const Range all{0, params.batch * params.heads * params.rows};
  const int64_t items = ceil_div(all.size(), kRowsPerItem);
  const int64_t workers = workers_for(pool, items, all.size() * params.dim);
  const Buffer<float> scratch(larger(workers, 1), params.dim);
  with_types(params.in.dtype, {}, [&](auto element, auto) {
    share_out(pool, workers, items, [&](int64_t worker, int64_t item) {
      const Range own = all.tile(item, kRowsPerItem);
      for (int64_t index = own.begin; index < own.end; ++index) {
        const int64_t head = index / params.rows % params.heads;
        const Slot slot{index / params.rows / params.heads, index % params.rows};
        const Row<decltype(element)> row(params.in, slot.batch, head, slot.row);
        *params.scales.at<float>(slot.batch, head, slot.row) =
            quantize_into(params.out, slot, head, row, params.dim, scratch[worker]);
      }
    });
  });
}

}  // namespace sdpa::cpu
