// The operators that take score and mask programs (see docs/ops.md), and their CPU kernels.
#include "bindings/boxed.h"
#include "bindings/thread_pool.h"
#include "cpu/functions.h"
#include "cpu/kernels.h"

namespace sdpa::bindings {
namespace {

using Words = std::vector<int64_t>;
constexpr int64_t kLargestBlock = 1 << 30;

cpu::Type type_of(ScalarType dtype) {
  // In the order of their numbers.
  constexpr ScalarType kDtypes[] = {ScalarType::Bool,   ScalarType::Long, ScalarType::Float,
                                    ScalarType::Double, ScalarType::Half, ScalarType::BFloat16,
                                    ScalarType::Byte,   ScalarType::Char, ScalarType::Short,
                                    ScalarType::Int};
  const ScalarType* found = std::find(std::begin(kDtypes), std::end(kDtypes), dtype);
  SDPA_CHECK(found != std::end(kDtypes), "no program reads a capture of ", NameOf{dtype});
  return cpu::Type(found - kDtypes);
}

cpu::Capture capture_of(const Tensor& tensor) {
  SDPA_CHECK(tensor.defined() && tensor.is_cpu(), "captures must be CPU tensors");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  SDPA_CHECK(sizes.size() <= cpu::kMostCaptureDims, "captures must be at most ", cpu::kMostCaptures,
             " tensors of at most ", cpu::kMostCaptureDims, " dimensions");
  cpu::Capture capture{nullptr,
                       type_of(tensor.scalar_type()),
                       {sizes.begin(), sizes.end()},
                       {strides.begin(), strides.end()}};
  if (capture.elements() == 0) return capture;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  const int64_t needed = (tensor.storage_offset() + capture.span()) * tensor.element_size();
  SDPA_CHECK(needed <= bytes, "a capture needs a storage of ", needed, " bytes, got one of ",
             bytes);
  capture.data = tensor.const_data_ptr();
  return capture;
}

cpu::Operands operands_of(Words integers, const std::vector<Tensor>& captures) {
  SDPA_CHECK(captures.size() <= cpu::kMostCaptures, "captures must be at most ", cpu::kMostCaptures,
             " tensors of at most ", cpu::kMostCaptureDims, " dimensions");
  cpu::Operands operands{cpu::Type::kFloat32, std::move(integers), {}};
  for (const Tensor& tensor : captures) operands.captures.push_back(capture_of(tensor));
  return operands;
}

void check_block_size(int64_t rows, int64_t keys) {
  check_between<int64_t>("block_rows", rows, 1, kLargestBlock);
  check_between<int64_t>("block_keys", keys, 1, kLargestBlock);
}

// What the attention operators take first. It owns the tensors.
struct FunctionInputs {
  explicit FunctionInputs(StackReader& stack)
      : score_program(stack.take<Words>()),
        mask_program(stack.take<Words>()),
        integers(stack.take<Words>()),
        captures(stack.take<std::vector<Tensor>>()),
        counts(stack.take<OptionalTensor>()),
        columns(stack.take<OptionalTensor>()),
        full_counts(stack.take<OptionalTensor>()),
        full_columns(stack.take<OptionalTensor>()),
        block_rows(stack.take<int64_t>()),
        block_keys(stack.take<int64_t>()) {}

  cpu::FunctionArguments checked(const AttentionArguments& arguments, const ForwardParams& params,
                                 Words gradient_program = {}) const {
    const Options tables =
        kCuSeqlensQ | kCuSeqlensK | kKeyStarts | kKeyEnds | kCacheIndex | kBlockTable;
    SDPA_CHECK(!(given_options(arguments) & tables),
               "programs cannot be combined with sequence offsets, lengths or a block table");
    SDPA_CHECK(mask_program.empty() == !counts && !counts == !columns,
               "mask_program, kv_num_blocks and kv_indices must be given together");
    SDPA_CHECK(!full_counts == !full_columns && (counts || !full_counts),
               "full_kv_num_blocks and full_kv_indices must be given together, with kv_num_blocks");
    check_block_size(block_rows, block_keys);
    const Argument query("query", arguments.query, 4);
    cpu::FunctionArguments given{score_program,
                                 mask_program,
                                 std::move(gradient_program),
                                 operands_of(integers, captures),
                                 {{}, {}, block_rows, block_keys}};
    given.operands.score_type = type_of(accumulation_dtype(query.dtype));
    if (counts) {
      given.blocks.partial =
          list_of({"kv_num_blocks", *counts, 3, query}, {"kv_indices", *columns, 4, query}, params);
    }
    if (full_counts) {
      given.blocks.full = list_of({"full_kv_num_blocks", *full_counts, 3, query},
                                  {"full_kv_indices", *full_columns, 4, query}, params);
    }
    return given;
  }

  cpu::BlockList list_of(const Argument& numbers, const Argument& indices,
                         const ForwardParams& params) const {
    const int64_t batch = numbers.sizes[0] == 1 ? 1 : params.sequences;
    const int64_t heads = numbers.sizes[1] == 1 ? 1 : params.heads;
    const int64_t bands = larger(numbers.sizes[2], ceil_div(params.rows, block_rows));
    numbers.check_shape({batch, heads, bands}, "(batch or 1, heads or 1, rows of blocks)");
    indices.check_shape({batch, heads, bands, indices.sizes[3]}, "(the counts' shape, any)");
    const auto view_of = [](const Argument& list) {
      list.check_dtype({ScalarType::Int});
      const auto stride = [&](int dim) { return list.sizes[dim] == 1 ? 0 : list.strides[dim]; };
      return TensorView{const_cast<int32_t*>(list.elements<int32_t>()),
                        {},
                        stride(0),
                        stride(1),
                        stride(2),
                        stride(3)};
    };
    return {view_of(numbers), view_of(indices), indices.sizes[3]};
  }

  Words score_program, mask_program, integers;
  std::vector<Tensor> captures;
  OptionalTensor counts, columns, full_counts, full_columns;
  int64_t block_rows, block_keys;
};

void check_no_fault(const cpu::Functions& functions) {
  SDPA_CHECK(!functions.faulted(),
             "a score_mod or mask_mod indexed a captured tensor out of range, or divided an "
             "integer by zero, at a score that is not hidden");
}

void flex_forward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const FunctionInputs inputs(reader);
  const AttentionArguments arguments = read_arguments(reader);
  ForwardParams params;
  const auto results = Call(kCpuKernels, arguments, params).allocate_outputs(params);
  run_kernel([&] {
    const cpu::Functions functions(inputs.checked(arguments, params), params, torch_thread_pool());
    params.functions = &functions;
    cpu::run_forward(params, torch_thread_pool());
    check_no_fault(functions);
  });
  for (const Tensor& result : results) *stack++ = torch::stable::detail::from(result);
}

void flex_backward(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const FunctionInputs inputs(reader);
  const Words gradient_program = reader.take<Words>();
  const GradientArguments given = read_gradient_arguments(reader);
  const AttentionArguments arguments = read_arguments(reader);
  SDPA_CHECK(gradient_program.empty() == inputs.score_program.empty(),
             "score_program and gradient_program must be given together");
  BackwardParams params;
  const auto gradients = Call(kCpuKernels, arguments, params).allocate_gradients(given, params);
  std::vector<Tensor> results(gradients.begin(), gradients.end());
  run_kernel([&] {
    cpu::Functions functions(inputs.checked(arguments, params, gradient_program), params,
                             torch_thread_pool());
    for (size_t at = 0; at < inputs.captures.size(); ++at) {
      const Tensor& capture = inputs.captures[at];
      results.push_back(functions.learns(at)
                            ? torch::stable::new_zeros(capture, capture.sizes(),
                                                       accumulation_dtype(capture.scalar_type()))
                            : torch::stable::new_empty(given.row_max, {0}));
      if (functions.learns(at)) functions.set_gradient(at, results.back().mutable_data_ptr());
    }
    params.functions = &functions;
    cpu::run_backward(params, torch_thread_pool());
    check_no_fault(functions);
  });
  stack[0] = torch::stable::detail::from(results);
}

void classify_blocks(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  StackReader reader(stack);
  const Tensor like = reader.take<Tensor>();
  const Words words = reader.take<Words>(), integers = reader.take<Words>();
  const auto captures = reader.take<std::vector<Tensor>>();
  const cpu::Extents extents{reader.take<int64_t>(), reader.take<int64_t>(), reader.take<int64_t>(),
                             reader.take<int64_t>()};
  const int64_t block_rows = reader.take<int64_t>(), block_keys = reader.take<int64_t>();
  check_block_size(block_rows, block_keys);
  for (const int64_t size : {extents.batch, extents.heads, extents.rows, extents.keys})
    check_between<int64_t>("batch, heads, rows and keys", size, 0, int64_t{1} << 48);
  const cpu::Operands operands = operands_of(integers, captures);
  const cpu::Program mask = cpu::read_program(words, cpu::Role::kMask, operands);
  const Tensor states =
      Argument("like", like, 1)
          .new_contiguous({extents.batch, extents.heads, ceil_div(extents.rows, block_rows),
                           ceil_div(extents.keys, block_keys)},
                          ScalarType::Byte);
  run_kernel([&] {
    cpu::classify_blocks(mask, operands, extents, block_rows, block_keys,
                         static_cast<uint8_t*>(states.mutable_data_ptr()), torch_thread_pool());
  });
  stack[0] = torch::stable::detail::from(states);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sdpa, library) {
  library.def("flex_forward" SDPA_FLEX_FORWARD_SCHEMA);
  library.def("flex_backward" SDPA_FLEX_BACKWARD_SCHEMA);
  library.def(
      "classify_blocks(Tensor like, int[] mask_program, SymInt[] integers, Tensor[] captures, "
      "SymInt batch, SymInt heads, SymInt rows, SymInt keys, SymInt block_rows, "
      "SymInt block_keys) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sdpa, CPU, library) {
  library.impl("flex_forward", &flex_forward);
  library.impl("flex_backward", &flex_backward);
  library.impl("classify_blocks", &classify_blocks);
}

}  // namespace sdpa::bindings
