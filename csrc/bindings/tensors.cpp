#include "bindings/tensors.h"

#include <cctype>
#include <string>

namespace sdpa::bindings {
namespace {

Dtype kernel_dtype(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Bool:
      return Dtype::kBool;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Char:
      return Dtype::kInt8;
    case ScalarType::Float8_e4m3fn:
      return Dtype::kFloat8;
    default:
      fail("no kernel reads ", NameOf{dtype});
  }
}

TensorView view_at(const Argument& argument, void* data) {
  const auto stride = [&](int dim) { return argument.sizes[dim] == 1 ? 0 : argument.strides[dim]; };
  return {data, kernel_dtype(argument.dtype), stride(0), stride(1), stride(2), stride(3)};
}

// Dense strides for dimensions listed from outermost to innermost.
Tensor allocate(const Argument& neighbour, int rank, const Argument::Sizes& sizes,
                const std::array<int, Argument::kMaxRank>& order, ScalarType dtype) {
  Argument::Sizes strides{};
  int64_t stride = 1;
  bool overflows = false;
  for (int place = rank - 1; place >= 0; --place) {
    strides[order[place]] = stride;
    overflows |= __builtin_mul_overflow(stride, std::max<int64_t>(sizes[order[place]], 1), &stride);
  }
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  AtenTensorHandle handle = nullptr;
  SDPA_CHECK(
      !overflows && aoti_torch_empty_strided(rank, sizes.data(), strides.data(),
                                             to<int32_t>(from(dtype)), neighbour.device_type,
                                             neighbour.device_index, &handle) == AOTI_TORCH_SUCCESS,
      out_of_memory(neighbour.device_type), "a ", NameOf{dtype}, " result for ", neighbour.name,
      " of shape ", ShapeOf{neighbour});
  return Tensor(handle);
}

template <class Iterator>
std::string tuple_text(Iterator begin, Iterator end) {
  std::string text = "(";
  for (Iterator size = begin; size != end; ++size) {
    text += (size == begin ? "" : ", ") + std::to_string(*size);
  }
  return text + (end - begin == 1 ? ",)" : ")");
}

// A storage can shrink under its tensor, as FSDP's do while their parameters are sharded.
void check_storage(const Argument& argument) {
  int64_t elements = argument.tensor.storage_offset() + 1, bytes;
  for (int dim = 0; dim < argument.rank; ++dim) {
    if (argument.sizes[dim] == 0) return;
    elements += (argument.sizes[dim] - 1) * argument.strides[dim];
  }
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(argument.tensor.get(), &bytes));
  const int64_t needed = elements * argument.tensor.element_size();
  SDPA_CHECK(needed <= bytes, argument.name, " of shape ", ShapeOf{argument},
             " needs a storage of ", needed, " bytes, got one of ", bytes);
}

}  // namespace

Argument::Argument(const char* name, const Tensor& tensor, int rank)
    : name(name), tensor(tensor), rank(rank) {
  SDPA_CHECK(tensor.defined(), name, " must be a tensor, got None");
  const auto shape = tensor.sizes();
  SDPA_CHECK(static_cast<int>(shape.size()) == rank, name, " must have ", rank,
             " dimensions, got shape ", tuple_text(shape.begin(), shape.end()));
  std::copy_n(shape.begin(), rank, sizes.begin());
  std::copy_n(tensor.strides().begin(), rank, strides.begin());
  dtype = tensor.scalar_type();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type));
  device_index = tensor.get_device_index();
  check_storage(*this);
}

Argument::Argument(const char* name, const Tensor& tensor, int rank, const Argument& neighbour)
    : Argument(name, tensor, rank) {
  SDPA_CHECK(device_type == neighbour.device_type && device_index == neighbour.device_index, name,
             " must be on the same device as ", neighbour.name);
}

void Argument::check_dtype(std::initializer_list<ScalarType> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return;
  std::ostringstream choices;
  for (const ScalarType* choice = allowed.begin(); choice != allowed.end(); ++choice) {
    if (std::find(allowed.begin(), choice, *choice) != choice) continue;
    choices << (choice == allowed.begin() ? "" : " or ") << NameOf{*choice};
  }
  fail(name, " must have dtype ", choices.str(), ", got ", NameOf{dtype});
}

void Argument::check_shape(std::initializer_list<int64_t> expected, const char* meaning) const {
  SDPA_CHECK(std::equal(expected.begin(), expected.end(), sizes.begin()), name, " must have shape ",
             meaning, " = ", tuple_text(expected.begin(), expected.end()), ", got ",
             ShapeOf{*this});
}

// Asking for a mutable pointer would copy a copy-on-write tensor.
TensorView Argument::view() const {
  return view_at(*this, const_cast<void*>(tensor.const_data_ptr()));
}

TensorView Argument::mutable_view() const { return view_at(*this, tensor.mutable_data_ptr()); }

Tensor Argument::new_contiguous(std::initializer_list<int64_t> shape, ScalarType type) const {
  Sizes new_sizes{};
  std::copy(shape.begin(), shape.end(), new_sizes.begin());
  return allocate(*this, static_cast<int>(shape.size()), new_sizes, {0, 1, 2, 3}, type);
}

Tensor Argument::new_in_same_order(int64_t last_size, ScalarType type) const {
  std::array<int, kMaxRank> order{0, 1, 2, 3};
  int places[3], movable = 0;
  for (int dim = 0; dim < 3; ++dim) {
    if (sizes[dim] != 1 && strides[dim] != 0) places[movable++] = dim;
  }
  for (int sorted = 1; sorted < movable; ++sorted) {
    for (int i = sorted; i > 0 && strides[order[places[i - 1]]] < strides[order[places[i]]]; --i) {
      std::swap(order[places[i - 1]], order[places[i]]);
    }
  }
  return allocate(*this, kMaxRank, {sizes[0], sizes[1], sizes[2], last_size}, order, type);
}

std::ostream& operator<<(std::ostream& stream, ShapeOf shape) {
  const auto begin = shape.argument.sizes.begin();
  return stream << tuple_text(begin, begin + shape.argument.rank);
}

std::ostream& operator<<(std::ostream& stream, NameOf name) {
  switch (name.dtype) {
    case ScalarType::Half:
      return stream << "float16";
    case ScalarType::Float:
      return stream << "float32";
    case ScalarType::Double:
      return stream << "float64";
    case ScalarType::Byte:
      return stream << "uint8";
    case ScalarType::Char:
      return stream << "int8";
    case ScalarType::Short:
      return stream << "int16";
    case ScalarType::Int:
      return stream << "int32";
    case ScalarType::Long:
      return stream << "int64";
    default:
      for (const char* letter = toString(name.dtype); *letter; ++letter) {
        stream << static_cast<char>(std::tolower(*letter));
      }
      return stream;
  }
}

}  // namespace sdpa::bindings
