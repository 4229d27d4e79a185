#include "problem.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <sstream>

#include "cpu/tiling.h"

namespace sdpa::test {
namespace {

constexpr double kHidden = -cpu::kInfinity<double>;

enum class Storage { kDense, kPacked, kCache, kPaged };

// Draws each part of a problem in turn. It uses none of <random>'s distributions, which differ
// between standard libraries.
class Drawing {
 public:
  Drawing(Problem& problem, uint64_t seed)
      : problem_(problem), params_(problem.params), bits_(seed) {}

  void draw(double most_work, const std::vector<Dtype>& dtypes) {
    dtype_ = dtypes[between(0, dtypes.size() - 1)];
    wide_ = dtype_ == Dtype::kFloat64 ? dtype_ : Dtype::kFloat32;
    const bool has_wide_kernels = std::count(dtypes.begin(), dtypes.end(), wide_);
    storage_ = one_of({Storage::kDense, Storage::kDense, Storage::kDense, Storage::kPacked,
                       Storage::kPacked, Storage::kCache, Storage::kPaged});
    problem_.threads = one_of<int64_t>({1, 2, 3, between(4, 16), between(17, 63), 64});
    if (one_in(5)) {
      draw_long_sizes(most_work);
    } else {
      draw_sizes(one_in(3) ? most_work : most_work / 20);
    }
    place_rows();
    place_keys();
    problem_.differentiated =
        !params_.tables.cache_index && !params_.tables.block_table && !one_in(4);
    params_.for_backward = problem_.differentiated && one_in(2);
    draw_inputs();
    draw_options();
    if (storage_ == Storage::kDense && !one_in(3)) draw_mask();
    // Training runs the query's own kernels whatever the results, and saves a wide output.
    const Dtype results = one_in(4) && (has_wide_kernels || params_.for_backward) ? wide_ : dtype_;
    allocate_results(params_.for_backward && !one_in(4) ? wide_ : results, results);
  }

  void draw(const Cancelling& cancelling) {
    dtype_ = Dtype::kBFloat16;
    wide_ = Dtype::kFloat32;
    problem_.threads = params_.sequences = 1;
    params_.heads = params_.key_heads = params_.value_heads = 2;
    params_.key_dim = params_.value_dim = 64;
    rows_ = 141;
    keys_ = 200;
    place_rows();
    place_keys();
    problem_.differentiated = params_.for_backward = true;
    params_.query = (problem_.query = random_rows(dtype_, params_.key_dim)).view();
    params_.key = (problem_.key = random_keys(params_.heads, params_.key_dim)).view();
    problem_.value = random_keys(params_.heads, params_.value_dim, cancelling.value_mean);
    params_.value = problem_.value.view();
    params_.grad_out = (problem_.grad_out = random_rows(dtype_, params_.value_dim)).view();
    params_.scale = 0.25;
    params_.window = {cancelling.window_left, 0, 0, true};
    if (cancelling.dropout_p > 0) params_.dropout = random_dropout(cancelling.dropout_p);
    allocate_results(wide_, dtype_);
  }

 private:
  int64_t between(int64_t least, int64_t most) { return least + bits_() % (most - least + 1); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  double uniform(double size) { return size * (double(bits_() >> 11) * 0x1p-52 - 1); }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, choices.size() - 1)];
  }

  template <class Iterator>
  void shuffle(Iterator first, int64_t count) {
    for (int64_t i = 1; i < count; ++i) std::swap(first[i], first[between(0, i)]);
  }

  int64_t length() {
    const int64_t near_edge = one_of({16, 32, 64, 128, 256}) + between(-1, 1);
    if (one_in(40)) return 0;
    return one_of({between(1, 40), near_edge, between(41, 400), between(400, 1200)});
  }

  int64_t dim() {
    if (one_in(50)) return 0;
    return one_of({between(1, 20), 16 * between(1, 8), between(21, 140), between(1, 270)});
  }

  void draw_sizes(double most_work) {
    const bool few_rows = one_in(3);
    for (double work = -1; work < 0 || work > most_work;) {
      params_.sequences = one_of({1, 1, 2, 3, 6});
      params_.heads = one_of({1, 1, 2, 4, 6, 12});
      for (int64_t* heads : {&params_.key_heads, &params_.value_heads}) {
        do *heads = between(1, params_.heads);
        while (params_.heads % *heads);
      }
      if (!one_in(4)) params_.value_heads = params_.key_heads;
      params_.key_dim = dim();
      params_.value_dim = one_in(2) ? dim() : params_.key_dim;
      rows_ = few_rows ? between(1, cpu::kMaxDecodeRows + 1) : length();
      keys_ = length() * (few_rows && one_in(2) ? 5 : 1);
      // Making the inputs costs as much as a few more rows and keys.
      work = double(params_.sequences) * params_.heads * (rows_ + 8) * (keys_ + 8) *
             (params_.key_dim + params_.value_dim + 32);
    }
  }

  // One long, narrow head, whose rows and keys the threads must share out.
  void draw_long_sizes(double most_work) {
    params_.sequences = params_.heads = params_.key_heads = params_.value_heads = 1;
    params_.key_dim = between(1, 9);
    params_.value_dim = between(1, 9);
    const int64_t longest = std::sqrt(most_work / 32);
    rows_ = between(longest / 2, longest);
    keys_ = between(longest / 2, longest);
  }

  int64_t ragged(int64_t most) { return one_of({most, between(0, most), between(0, most) / 8}); }

  const int32_t* table(std::vector<int32_t>& entries) {
    entries.shrink_to_fit();
    return entries.data();
  }

  void place_rows() {
    const bool packed = storage_ == Storage::kPacked || (storage_ == Storage::kPaged && one_in(2));
    params_.rows = params_.max_rows = rows_;
    if (packed) problem_.cu_seqlens_q = {int32_t(one_in(4) ? 3 : 0)};
    for (int64_t index = 0; index < params_.sequences; ++index) {
      problem_.sequences.push_back({index, 0, rows_, {}});
      if (!packed) continue;
      const int64_t first = problem_.cu_seqlens_q.back(), rows = ragged(rows_);
      problem_.sequences.back() = {0, first, rows, {}};
      problem_.cu_seqlens_q.push_back(first + rows);
    }
    if (!packed) return;
    params_.tables.cu_seqlens_q = table(problem_.cu_seqlens_q);
    params_.rows = problem_.cu_seqlens_q.back() + (one_in(4) ? 2 : 0);
    params_.max_rows = one_in(4) ? params_.rows : smaller(rows_, params_.rows);
  }

  void place_keys() {
    params_.key_batches = params_.sequences;
    params_.keys = params_.max_keys = keys_;
    if (storage_ == Storage::kPacked) {
      pack_keys();
    } else if (storage_ == Storage::kPaged) {
      page_keys();
    } else {
      batch_keys();
    }
    if (storage_ != Storage::kDense && one_in(2)) trim_keys();
  }

  void batch_keys() {
    if (storage_ == Storage::kCache && one_in(2)) {
      params_.key_batches = between(1, params_.sequences + 1);
      problem_.cache_index.resize(params_.sequences);
      for (int32_t& entry : problem_.cache_index) entry = between(0, params_.key_batches - 1);
      params_.tables.cache_index = table(problem_.cache_index);
    }
    for (int64_t index = 0; index < params_.sequences; ++index) {
      const int64_t batch = params_.tables.cache_index ? problem_.cache_index[index] : index;
      for (int64_t key = 0; key < keys_; ++key)
        problem_.sequences[index].keys.push_back({batch, key});
    }
  }

  void pack_keys() {
    int32_t total = one_in(4) ? 5 : 0;
    problem_.cu_seqlens_k = {total};
    for (Placement& sequence : problem_.sequences) {
      for (int64_t left = ragged(keys_); left > 0; --left) sequence.keys.push_back({0, total++});
      problem_.cu_seqlens_k.push_back(total);
    }
    params_.tables.cu_seqlens_k = table(problem_.cu_seqlens_k);
    params_.key_batches = 1;
    params_.keys = total + (one_in(4) ? 2 : 0);
    params_.max_keys = one_in(4) ? params_.keys : smaller(keys_, params_.keys);
  }

  void page_keys() {
    const int64_t page = one_of<int64_t>({1, 16, 256, between(2, 150)});
    const int64_t pages = larger(ceil_div(keys_, page), 1);
    problem_.block_table.resize(params_.sequences * pages);
    std::iota(problem_.block_table.begin(), problem_.block_table.end(), 0);
    shuffle(problem_.block_table.begin(), problem_.block_table.size());
    problem_.cu_seqlens_k = {0};
    for (int64_t index = 0; index < params_.sequences; ++index) {
      const int64_t keys = ragged(keys_);
      int32_t* own = &problem_.block_table[index * pages];
      for (int64_t key = 0; key < keys; ++key) {
        problem_.sequences[index].keys.push_back({own[key / page], key % page});
      }
      std::fill(own + ceil_div(keys, page), own + pages, INT32_MAX);  // Never to be followed.
      problem_.cu_seqlens_k.push_back(problem_.cu_seqlens_k.back() + keys);
    }
    params_.tables.cu_seqlens_k = table(problem_.cu_seqlens_k);
    params_.tables.block_table = table(problem_.block_table);
    params_.tables.pages_per_sequence = pages;
    params_.key_batches = problem_.block_table.size();
    params_.keys = page;
  }

  void trim_keys() {
    const bool pads_left = one_in(2);
    for (Placement& sequence : problem_.sequences) {
      const int64_t end = ragged(sequence.keys.size()), start = pads_left ? ragged(end) / 2 : 0;
      sequence.keys = {sequence.keys.begin() + start, sequence.keys.begin() + end};
      problem_.key_starts.push_back(start);
      problem_.key_ends.push_back(end);
    }
    if (pads_left) params_.tables.key_starts = table(problem_.key_starts);
    params_.tables.key_ends = table(problem_.key_ends);
  }

  Layout dense_layout() {
    Layout layout;
    shuffle(layout.order.begin(), 3);
    return layout;
  }

  Layout any_layout() {
    Layout layout;
    shuffle(layout.order.begin(), one_in(6) ? 4 : 3);
    for (int64_t& gap : layout.gaps) gap = one_in(8) ? between(1, 2) : 0;
    return layout;
  }

  Shape like_query(int64_t columns) const {
    const int64_t batch = params_.tables.cu_seqlens_q ? 1 : params_.sequences;
    return {batch, params_.heads, params_.rows, columns};
  }

  // Only what a sequence owns gets a value. The rest stays NaN, and must not reach a result.
  Tensor random_rows(Dtype dtype, int64_t columns) {
    Tensor tensor(dtype, like_query(columns), any_layout());
    for (const Placement& sequence : problem_.sequences) {
      for_each_index({1, params_.heads, sequence.rows, columns}, [&](const Shape& at) {
        tensor.set({sequence.query_batch, at[1], sequence.first_row + at[2], at[3]}, uniform(2));
      });
    }
    return tensor;
  }

  Tensor random_keys(int64_t heads, int64_t columns, double mean = 0) {
    Tensor tensor(dtype_, {params_.key_batches, heads, params_.keys, columns}, any_layout());
    for (const Placement& sequence : problem_.sequences) {
      for_each_index({1, heads, int64_t(sequence.keys.size()), columns}, [&](const Shape& at) {
        const Slot slot = sequence.keys[at[2]];
        tensor.set({slot.batch, at[1], slot.row, at[3]}, mean + uniform(2));
      });
    }
    return tensor;
  }

  Tensor random_numbers(Shape shape, double size) {
    Tensor tensor(wide_, shape, any_layout());
    for_each_index(shape, [&](const Shape& at) { tensor.set(at, uniform(size)); });
    return tensor;
  }

  void draw_inputs() {
    params_.query = (problem_.query = random_rows(dtype_, params_.key_dim)).view();
    params_.key = (problem_.key = random_keys(params_.key_heads, params_.key_dim)).view();
    params_.value = (problem_.value = random_keys(params_.value_heads, params_.value_dim)).view();
    if (!problem_.differentiated) return;
    problem_.grad_out = random_rows(one_in(4) ? wide_ : dtype_, params_.value_dim);
    params_.grad_out = problem_.grad_out.view();
    if (one_in(2)) params_.grad_lse = (problem_.grad_lse = random_rows(wide_, 1)).view();
  }

  void draw_options() {
    params_.scale = one_of({1.0, 1.0, 1.0, 4.0, -1.0, 0.0}) / std::sqrt(params_.key_dim + 1);
    if (one_in(3)) params_.window.left = between(0, keys_ / 2);
    if (one_in(2)) params_.window.right = one_in(2) ? 0 : between(0, keys_ / 2);
    if (one_in(4)) params_.window.diagonal = between(-rows_ / 2, keys_);
    params_.window.bottom_right = one_in(2);
    if (one_in(4)) params_.softcap = one_of({0.5, 5.0, 50.0});
    if (one_in(4)) params_.num_splits = one_of({1, 2, 7, 1000});
    if (one_in(4)) {
      const int64_t batch = one_in(2) ? 1 : params_.sequences;
      problem_.alibi_slopes = random_numbers({batch, params_.heads, 1, 1}, 0.03);
      params_.alibi_slopes = problem_.alibi_slopes.view();
    }
    if (one_in(4)) {
      params_.sinks = (problem_.sinks = random_numbers({1, params_.heads, 1, 1}, 4)).view();
    }
    if (one_in(5)) params_.dropout = random_dropout(one_of({0.1, 0.1, 0.6, 1.0}));
  }

  Dropout random_dropout(double p) {
    const auto offset = [&] { return one_of<int64_t>({0, between(1, 99), (1ll << 32) - 9}); };
    problem_.dropout_seed = bits_();
    return {&problem_.dropout_seed,
            uint32_t(p * 65536 + 0.5),
            p == 1 ? 0 : 1 / (1 - p),
            offset(),
            offset(),
            offset(),
            offset()};
  }

  // Blocks that are wholly hidden, faint, clear or mixed, so that every kind of cell occurs.
  void draw_mask() {
    Shape shape{params_.sequences, params_.heads, params_.rows, params_.keys};
    for (int64_t& size : shape) size = one_in(3) ? 1 : size;
    const Dtype dtype = one_of({Dtype::kBool, Dtype::kFloat32, dtype_});
    Tensor& mask = problem_.mask = Tensor(dtype, shape, any_layout());
    mask.broadcast_columns();
    const double faint = dtype == Dtype::kFloat16 || one_in(2) ? kHidden : -1e30;
    const int64_t height = one_of({7, 32, 50, 5000}), width = one_of({5, 16, 48, 200, 5000});
    const uint64_t salt = bits_();
    for_each_index(shape, [&](const Shape& at) {
      const uint64_t block = ((at[0] * 13 + at[1]) * 997 + at[2] / height) * 997 + at[3] / width;
      const uint64_t hash = (block + salt) * 0x9E3779B97F4A7C15;
      const double mixed = one_in(5) ? kHidden : dtype == Dtype::kBool ? 0 : uniform(2);
      const double kinds[] = {kHidden, faint, 0, mixed};
      mask.set(at, kinds[(hash ^ hash >> 29) * 0x9E3779B97F4A7C15 >> 62]);
    });
    params_.mask = mask.view();
  }

  void allocate_results(Dtype out_dtype, Dtype dtype) {
    Results& results = problem_.blank_results;
    results.out = Tensor(out_dtype, like_query(params_.value_dim), dense_layout());
    results.row_max = results.row_sum = Tensor(wide_, like_query(1));
    if (!problem_.differentiated) return;
    results.grad_query = Tensor(dtype, problem_.query.shape(), dense_layout());
    results.grad_key = Tensor(dtype, problem_.key.shape(), dense_layout());
    results.grad_value = Tensor(dtype, problem_.value.shape(), dense_layout());
    if (problem_.mask && problem_.mask.dtype() != Dtype::kBool && !one_in(3)) {
      results.grad_mask = Tensor(wide_, problem_.mask.shape());
      results.grad_mask.broadcast_columns();
      results.grad_mask.fill(0);
    }
    results.grad_sinks = Tensor(wide_, problem_.sinks.shape());
    results.grad_sinks.fill(0);
  }

  Problem& problem_;
  BackwardParams& params_;
  std::mt19937_64 bits_;
  Dtype dtype_{}, wide_{};
  Storage storage_{};
  int64_t rows_ = 0, keys_ = 0;  // No sequence has more.
};

}  // namespace

Problem::Problem(uint64_t seed, double most_work, const std::vector<Dtype>& dtypes) {
  Drawing(*this, seed).draw(most_work, dtypes);
}

Problem::Problem(const Cancelling& cancelling) { Drawing(*this, 0).draw(cancelling); }

BackwardParams Problem::params_writing_to(const Results& results) const {
  BackwardParams all = params;
  all.out = results.out.view();
  all.row_max = results.row_max.view();
  all.row_sum = results.row_sum.view();
  all.grad_query = results.grad_query.view();
  all.grad_key = results.grad_key.view();
  all.grad_value = results.grad_value.view();
  all.grad_mask = results.grad_mask.view();
  all.grad_sinks = results.grad_sinks.view();
  return all;
}

std::string Problem::describe() const {
  std::ostringstream text;
  const auto show = [&](const char* name, const Tensor& tensor) {
    text << "  " << name << ' ' << name_of(tensor.dtype());
    for (const int64_t size : tensor.shape()) text << ' ' << size;
    text << '\n';
  };
  show("query", query);
  show("key", key);
  show("value", value);
  show("out", blank_results.out);
  if (mask) show("mask", mask);
  text << "  rows x keys:";
  for (const Placement& sequence : sequences)
    text << ' ' << sequence.rows << 'x' << sequence.keys.size();
  text << "\n  threads " << threads << ", scale " << params.scale << ", softcap " << params.softcap
       << (params.tables.block_table ? ", paged" : "") << (alibi_slopes ? ", ALiBi" : "")
       << (sinks ? ", sinks" : "") << (params.dropout.seed ? ", dropout" : "");
  return text.str();
}

}  // namespace sdpa::test
