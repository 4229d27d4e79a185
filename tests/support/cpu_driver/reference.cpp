#include "reference.h"

#include <algorithm>
#include <sstream>

#include "common/philox.h"

namespace sdpa::test {
namespace {

constexpr double kHidden = -cpu::kInfinity<double>;

// A right value, and how far rounding may take a kernel from it.
struct Bounded {
  double value = 0, slack = 0;

  void add(Bounded weight, double factor) {
    value += weight.value * factor;
    slack += weight.slack * std::abs(factor);
  }
};

// A dense copy of a tensor's shape, which broadcasts as the tensor does.
template <class Element>
class Grid {
 public:
  Grid(const Shape& shape, Element filler)
      : shape_(shape), elements_(element_count(shape), filler) {}

  Element* row(int64_t batch, int64_t head, int64_t row) {
    const auto index = [&](int dim, int64_t at) { return shape_[dim] == 1 ? 0 : at; };
    return elements_.data() +
           ((index(0, batch) * shape_[1] + index(1, head)) * shape_[2] + index(2, row)) * shape_[3];
  }
  Element& operator[](const Shape& at) {
    return row(at[0], at[1], at[2])[shape_[3] == 1 ? 0 : at[3]];
  }

 private:
  Shape shape_;
  std::vector<Element> elements_;
};

Grid<double> widened(const Tensor& tensor) {
  Grid<double> grid(tensor.shape(), 0);
  for_each_index(tensor.shape(), [&](const Shape& at) { grid[at] = tensor.get(at); });
  return grid;
}

// What no sequence owns must not be written, and so stay NaN.
Grid<Bounded> unwritten(const Tensor& tensor) { return {tensor.shape(), {NAN, 0}}; }

// The relative error of rounding to a 16-bit type. The others' is within the error of the sums.
double rounding(Dtype dtype) {
  return dtype == Dtype::kBFloat16 ? 0x1p-8 : dtype == Dtype::kFloat16 ? 0x1p-11 : 0;
}

Bounded dot(const double* a, const double* b, int64_t size, double relative_error) {
  Bounded sum;
  for (int64_t i = 0; i < size; ++i) sum.add({a[i], std::abs(a[i]) * relative_error}, b[i]);
  return sum;
}

double error_over_rounding(const Tensor& tensor, Grid<Bounded>& exact) {
  const auto rounded = [](double value) { return cpu::widen(cpu::narrow<cpu::BFloat16>(value)); };
  double squares = 0, least_squares = 0;
  for_each_index(tensor.shape(), [&](const Shape& at) {
    const double want = exact[at].value;
    squares += std::pow(rounded(tensor.get(at)) - want, 2);
    least_squares += std::pow(rounded(want) - want, 2);
  });
  return std::sqrt(squares / least_squares);
}

// Which output the gradients are derived from.
enum class Saved { kKernels, kExact };

class Reference {
 public:
  Reference(const Problem& problem, const Results& got, Saved saved)
      : problem_(problem), params_(problem.params), got_(got) {
    for (int64_t index = 0; index < params_.sequences; ++index) {
      const Placement& sequence = problem.sequences[index];
      if (problem.differentiated) own_keys(sequence);
      for (int64_t head = 0; head < params_.heads; ++head) {
        for (int64_t row = 0; row < sequence.rows; ++row) {
          const Row place{index, head, row, {sequence.query_batch, head, sequence.first_row + row}};
          attend(place);
          for (int64_t d = 0; saved == Saved::kExact && d < params_.value_dim; ++d) {
            place.of(saved_out_)[d] = place.of(out_)[d].value;
          }
          if (problem.differentiated) differentiate(place);
        }
      }
    }
  }

  std::string first_error() {
    Tensor lse(Dtype::kFloat64, got_.row_max.shape());
    for_each_index(lse.shape(), [&](const Shape& at) {
      lse.set(at, got_.row_max.get(at) + std::log(got_.row_sum.get(at)));
    });
    compare("out", got_.out, out_);
    compare("lse", lse, lse_);
    compare("grad_query", got_.grad_query, grad_query_);
    compare("grad_key", got_.grad_key, grad_key_);
    compare("grad_value", got_.grad_value, grad_value_);
    compare("grad_mask", got_.grad_mask, grad_mask_);
    compare("grad_sinks", got_.grad_sinks, grad_sinks_);
    return error_.str();
  }

  std::array<double, 4> errors_over_rounding() {
    return {error_over_rounding(got_.out, out_), error_over_rounding(got_.grad_query, grad_query_),
            error_over_rounding(got_.grad_key, grad_key_),
            error_over_rounding(got_.grad_value, grad_value_)};
  }

 private:
  struct Row {
    int64_t sequence, head, row;
    Shape at;  // In the tensors that are shaped like the query.

    template <class Element>
    Element* of(Grid<Element>& grid) const {
      return grid.row(at[0], at[1], at[2]);
    }
  };

  struct SeenKey {
    int64_t index;
    Slot slot;
    double score, cap_slope, dropout, weight;
  };

  template <class Element>
  Element* key_row(Grid<Element>& grid, int64_t grid_heads, int64_t head, Slot slot) const {
    return grid.row(slot.batch, head * grid_heads / params_.heads, slot.row);
  }

  void own_keys(const Placement& sequence) {
    for (const Slot slot : sequence.keys) {
      for (int64_t head = 0; head < params_.heads; ++head) {
        std::fill_n(key_row(grad_key_, params_.key_heads, head, slot), params_.key_dim, Bounded{});
        std::fill_n(key_row(grad_value_, params_.value_heads, head, slot), params_.value_dim,
                    Bounded{});
      }
    }
  }

  double dropout_factor(const Row& place, int64_t key) const {
    const Dropout& dropout = params_.dropout;
    if (!dropout.seed) return 1;
    key += dropout.key_offset;
    uint64_t words[] = {uint64_t(key / 8), uint64_t(place.row + dropout.row_offset),
                        uint64_t(place.head + dropout.head_offset),
                        uint64_t(place.sequence + dropout.batch_offset)};
    philox(words, *dropout.seed);
    const uint32_t number = words[key % 8 / 2] >> key % 2 * 16 & 0xFFFF;
    return number >= dropout.threshold ? dropout.keep_scale : 0;
  }

  void score(const Row& place) {
    const Placement& sequence = problem_.sequences[place.sequence];
    const Window& window = params_.window;
    const int64_t keys = sequence.keys.size();
    const int64_t position =
        place.row + window.diagonal + (window.bottom_right ? keys - sequence.rows : 0);
    const double slope =
        problem_.alibi_slopes ? problem_.alibi_slopes.get({place.sequence, place.head}) : 0;
    seen_.clear();
    for (int64_t index = 0; index < keys; ++index) {
      const double bias =
          problem_.mask ? problem_.mask.get({place.sequence, place.head, place.row, index}) : 0;
      if (position - index > window.left || index - position > window.right || bias == kHidden)
        continue;
      const Slot slot = sequence.keys[index];
      const double* key = key_row(key_, params_.key_heads, place.head, slot);
      double score = params_.scale * dot(place.of(query_), key, params_.key_dim, 0).value;
      const double squashed = params_.softcap ? std::tanh(score / params_.softcap) : 0;
      if (params_.softcap) score = params_.softcap * squashed;
      seen_.push_back({index, slot, score - slope * std::abs(position - index) + bias,
                       1 - squashed * squashed, dropout_factor(place, index), 0});
    }
  }

  void attend(const Row& place) {
    score(place);
    const double sink = problem_.sinks ? problem_.sinks.get({0, place.head}) : kHidden;
    double row_max = sink;
    for (const SeenKey& key : seen_) row_max = std::max(row_max, key.score);
    const double sink_term = problem_.sinks ? std::exp(sink - row_max) : 0;
    double row_sum = sink_term;
    for (SeenKey& key : seen_) row_sum += key.weight = std::exp(key.score - row_max);
    sink_weight_ = problem_.sinks ? sink_term / row_sum : 0;
    const double lse = row_max + std::log(row_sum);
    *place.of(lse_) = {lse, seen_.empty() ? 0 : sum_error_ * (1 + std::abs(lse))};

    Bounded* out = place.of(out_);
    std::fill_n(out, params_.value_dim, Bounded{});
    for (SeenKey& key : seen_) {
      key.weight /= row_sum;
      const double* value = key_row(value_, params_.value_heads, place.head, key.slot);
      const Bounded weight = as_operand({key.weight * key.dropout, 0});
      for (int64_t d = 0; d < params_.value_dim; ++d) out[d].add(weight, value[d]);
    }
  }

  void differentiate(const Row& place) {
    const double *query = place.of(query_), *grad_out = place.of(grad_out_);
    // A float32 grad_out is rounded too, where the products take bfloat16.
    const double grad_rounding = problem_.grad_out.dtype() == Dtype::kFloat32 ? operand_error_ : 0;
    Bounded delta =
        dot(place.of(saved_out_), grad_out, params_.value_dim, sum_error_ + grad_rounding);
    if (problem_.grad_lse) delta.add({-1, sum_error_}, problem_.grad_lse.get(place.at));
    if (problem_.sinks) grad_sinks_[{0, place.head}].add(delta, -sink_weight_);

    Bounded* grad_query = place.of(grad_query_);
    std::fill_n(grad_query, params_.key_dim, Bounded{});
    for (const SeenKey& seen : seen_) {
      const double* key = key_row(key_, params_.key_heads, place.head, seen.slot);
      const double* value = key_row(value_, params_.value_heads, place.head, seen.slot);
      Bounded* grad_key = key_row(grad_key_, params_.key_heads, place.head, seen.slot);
      Bounded* grad_value = key_row(grad_value_, params_.value_heads, place.head, seen.slot);

      Bounded grad_score;
      grad_score.add(dot(value, grad_out, params_.value_dim, sum_error_ + grad_rounding),
                     seen.weight * seen.dropout);
      grad_score.add(delta, -seen.weight);
      if (got_.grad_mask) {
        grad_mask_[{place.sequence, place.head, place.row, seen.index}].add(grad_score, 1);
      }
      // 1 - tanh^2 cancels, so its slack does not shrink with it.
      const Bounded grad_dot = as_operand({grad_score.value * seen.cap_slope, grad_score.slack});
      for (int64_t d = 0; d < params_.key_dim; ++d) {
        grad_query[d].add(grad_dot, params_.scale * key[d]);
        grad_key[d].add(grad_dot, params_.scale * query[d]);
      }
      const double kept = seen.weight * seen.dropout;
      const Bounded weight = as_operand({kept, kept * grad_rounding});
      for (int64_t d = 0; d < params_.value_dim; ++d) grad_value[d].add(weight, grad_out[d]);
    }
  }

  Bounded as_operand(Bounded weight) const {
    return {weight.value, weight.slack + std::abs(weight.value) * (sum_error_ + operand_error_)};
  }

  void compare(const char* name, const Tensor& tensor, Grid<Bounded>& expected) {
    const double underflow = tensor.dtype() == Dtype::kFloat16 ? 0x1p-24 : 1e-30;
    for_each_index(tensor.shape(), [&](const Shape& at) {
      const auto [want, slack] = expected[at];
      const double got = tensor.get(at);
      const double limit = slack + rounding(tensor.dtype()) * (std::abs(want) + slack) + underflow;
      if (got == want || std::abs(got - want) <= limit || (std::isnan(got) && std::isnan(want)))
        return;
      if (error_.tellp() > 0) return;
      error_ << name << '[' << at[0] << ", " << at[1] << ", " << at[2] << ", " << at[3] << "] is "
             << got << ", want " << want << " within " << limit;
    });
  }

  const Problem& problem_;
  const BackwardParams& params_;
  const Results& got_;
  // The error of a weight or a sum, relative to its terms' sizes.
  const double sum_error_ = problem_.query.dtype() == Dtype::kFloat64 ? 1e-12 : 5e-5;
  // Only bfloat16 results, and training in bfloat16, may come from rounded weights.
  const Dtype operand_ = params_.for_backward ? problem_.query.dtype() : got_.out.dtype();
  const double operand_error_ = operand_ == Dtype::kBFloat16 ? rounding(operand_) : 0;

  Grid<double> query_ = widened(problem_.query), key_ = widened(problem_.key),
               value_ = widened(problem_.value), grad_out_ = widened(problem_.grad_out),
               saved_out_ = widened(got_.out);
  Grid<Bounded> out_ = unwritten(got_.out), lse_ = unwritten(got_.row_max),
                grad_query_ = unwritten(got_.grad_query), grad_key_ = unwritten(got_.grad_key),
                grad_value_ = unwritten(got_.grad_value), grad_mask_{got_.grad_mask.shape(), {}},
                grad_sinks_{got_.grad_sinks.shape(), {}};
  std::vector<SeenKey> seen_;  // By the row at hand,
  double sink_weight_ = 0;     // whose sink takes this share.
  std::ostringstream error_;
};

}  // namespace

std::string first_error(const Problem& problem, const Results& results) {
  return Reference(problem, results, Saved::kKernels).first_error();
}

std::array<double, 4> errors_over_rounding(const Problem& problem, const Results& results) {
  return Reference(problem, results, Saved::kExact).errors_over_rounding();
}

}  // namespace sdpa::test
