#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/error.hpp>
#include <shardlib/interop/c.h>

#include <iterator>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

namespace shardlib::detail::c {

// How the pointers, numbers and structs of C become checked C++ values.

template <class T>
T* required(T* pointer, char const* name) {
  if (pointer == nullptr) throw UsageError("the argument `", name, "` is null. Give it a value.");
  return pointer;
}

/// A caller's array, which may be null only if it is empty.
template <class T>
std::span<T> list_of(T* first, std::size_t count, char const* name) {
  return {count == 0 ? first : required(first, name), count};
}

/// Refuses a struct with a reserved word set, so that a program for a later version does not run
/// here with a new option ignored.
template <class Struct>
Struct understood(Struct const& given, char const* name) {
  for (std::size_t word = 0; word < std::size(given.reserved); ++word) {
    if (given.reserved[word] == 0) continue;
    throw UsageError(name, ".reserved[", word, "] is ", given.reserved[word],
                     ". Zero the whole struct first, or link the version of shardlib that the "
                     "program was compiled for.");
  }
  return given;
}

template <class Options>
Options or_zeros(Options const* options) {
  return options == nullptr ? Options{} : understood(*options, "options");
}

/// The C enumerators have the numbers of the C++ ones, which run from zero to `last`.
template <class Enum>
Enum enumerator(std::int64_t value, Enum last, char const* c_enum) {
  if (value >= 0 && value <= static_cast<int>(last)) return static_cast<Enum>(value);
  throw UsageError("there is no ", c_enum, ' ', value, ". Use one of that enum's names.");
}

static_assert(SHARDLIB_BOOL == static_cast<int>(DType::boolean));

inline DType dtype_named(int value) { return enumerator(value, DType::boolean, "shardlib_dtype"); }

/// Copies a C option to its C++ counterpart. Zero leaves the default, and `SHARDLIB_OFF` is zero.
template <class Option, class Given>
void take(Option& option, Given given) {
  if (given == 0) return;
  option = given == static_cast<Given>(SHARDLIB_OFF) ? Option{} : static_cast<Option>(given);
}

template <class Option, class Given>
void take(std::optional<Option>& option, Given given) {
  if (given != 0) take(option.emplace(), given);
}

/// Calls `visit` with a zero of the type that a model can train in.
template <class Visit>
auto visit_training_type(DType dtype, std::string_view option, Visit visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(bf16{});
  if (dtype == DType::float16) return visit(fp16{});
  throw UsageError(option, " is ", dtype, ". Use float32, bfloat16 or float16.");
}

}  // namespace shardlib::detail::c
