#pragma once

#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/torch/pickle.hpp>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

// PyTorch's dtypes and sizes, in the terms of safetensors.

namespace shardlib::detail {

struct TorchDType {
  std::string_view name;
  /// The class of its storages. Newer dtypes have none, and lie in untyped ones.
  std::string_view storage;
  std::string_view format_name;
  /// Safetensors has one complex dtype. The others show as pairs of reals, in a last dimension.
  bool is_pair = false;

  [[nodiscard]] FormatDType const& format() const { return *find_format_dtype(format_name); }
  [[nodiscard]] Index bytes() const {
    return Index{ceil_div(format().bits, 8)} * (is_pair ? 2 : 1);
  }
};

inline constexpr std::array<TorchDType, 22> torch_dtypes{{
    {"float32", "FloatStorage", "F32"},
    {"bfloat16", "BFloat16Storage", "BF16"},
    {"float16", "HalfStorage", "F16"},
    {"float64", "DoubleStorage", "F64"},
    {"int8", "CharStorage", "I8"},
    {"uint8", "ByteStorage", "U8"},
    {"int16", "ShortStorage", "I16"},
    {"uint16", "", "U16"},
    {"int32", "IntStorage", "I32"},
    {"uint32", "", "U32"},
    {"int64", "LongStorage", "I64"},
    {"uint64", "", "U64"},
    {"bool", "BoolStorage", "BOOL"},
    {"complex32", "", "F16", true},
    {"complex64", "ComplexFloatStorage", "C64"},
    {"complex128", "ComplexDoubleStorage", "F64", true},
    {"float8_e4m3fn", "", "F8_E4M3"},
    {"float8_e5m2", "", "F8_E5M2"},
    {"float8_e8m0fnu", "", "F8_E8M0"},
    {"float8_e4m3fnuz", "", "F8_E4M3FNUZ"},
    {"float8_e5m2fnuz", "", "F8_E5M2FNUZ"},
    {"float4_e2m1fn_x2", "", "F4"},
}};

/// A tensor that errors can name.
struct TensorLabel {
  std::string_view name;
  /// What holds it, such as a quoted path.
  std::string_view subject;

  [[noreturn]] void refuse(std::string_view fault) const {
    throw FileError(quote(name), " in ", subject, ' ', fault, '.');
  }
  [[noreturn]] void refuse_damage(std::string_view fault) const {
    refuse(concat("is damaged: ", fault, ". Download or save it again"));
  }
};

/// The dtype that a pickled dtype, or a class of storages, stands for.
inline TorchDType const& torch_dtype(Pickled pickled, TensorLabel const& label) {
  std::string_view const name = pickled.name_in("torch");
  for (TorchDType const& dtype : torch_dtypes) {
    if (!name.empty() && (name == dtype.name || name == dtype.storage)) return dtype;
  }
  label.refuse(concat("has the unknown dtype ", quote(pickled[1].text().substr(0, 40)),
                      ". Convert it to another before it is saved"));
}

/// The items of a tuple, a list or a `torch.Size`.
inline Pickled without_size_class(Pickled pickled) {
  return pickled.callee().name_in("torch") == "Size" ? pickled.arguments()[0] : pickled;
}

/// A number for each dimension: a size, an offset or a stride. The dimension of pairs gets `last`.
inline Shape per_dimension(Pickled pickled, TorchDType const& dtype, Index last,
                           TensorLabel const& label) {
  Pickled const items = without_size_class(pickled);
  if (!items.is_sequence()) label.refuse_damage("it has no shape");
  if (items.size() + (dtype.is_pair ? 1 : 0) > Shape::max_dimensions) {
    label.refuse(concat("has more than the limit of ", Shape::max_dimensions,
                        " dimensions. Leave it out, or reshape it"));
  }
  std::vector<Index> numbers;
  for (std::size_t i = 0; i < items.size(); ++i) {
    numbers.push_back(items[i].count().value_or(-1));
    if (numbers.back() < 0 || numbers.back() > Shape::max_elements)
      label.refuse_damage("a size, an offset or a stride is not a whole number from 0 to 2^59");
  }
  if (dtype.is_pair) numbers.push_back(last);
  return Shape{numbers};
}

/// A row-major piece of these sizes, with no place in a file yet.
inline StoredPiece unplaced_piece(Pickled sizes, TorchDType const& dtype,
                                  TensorLabel const& label) {
  Shape const shape = per_dimension(sizes, dtype, 2, label);
  Shape format_shape = shape;
  if (dtype.format().bits == 4) {  // PyTorch counts the bytes, and safetensors their halves
    if (shape.ndim() == 0) label.refuse("is a pair of 4-bit floats with no dimension. Give it one");
    format_shape[shape.ndim() - 1] *= 2;
  }
  Shape padded = format_shape;  // even an empty tensor's strides must not overflow
  for (int dim = 0; dim < shape.ndim(); ++dim) padded[dim] = std::max<Index>(padded[dim], 1);
  if (!is_within_limits(padded))
    label.refuse_damage(concat("its shape ", shape, " overflows the limit of 2^59 elements"));
  return {{std::string{label.name}, format_shape, dtype.format().dtype, dtype.format().name},
          Box::whole(shape)};
}

}  // namespace shardlib::detail
