#pragma once

#include <shardlib/checkpoint/state.hpp>

#include <array>
#include <charconv>
#include <functional>
#include <string>
#include <utility>

/// @file
/// The entries of a state for what an engine keeps itself.

namespace shardlib {
namespace detail {

template <class T>
std::string value_text(T const& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return value;
  } else if constexpr (std::is_same_v<T, bool>) {
    return value ? "true" : "false";
  } else {
    std::array<char, 64> digits{};
    return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
  }
}

template <class T>
T parse_value(std::string const& text) {
  if constexpr (std::is_same_v<T, std::string>) {
    return text;
  } else {
    if constexpr (std::is_same_v<T, bool>) {
      if (text == "true" || text == "false") return text == "true";
    } else {
      T value{};
      auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
      if (error == std::errc{} && end == text.data() + text.size()) return value;
    }
    throw FileError("is ", quote(text.substr(0, 80)), ", which does not fit in ", dtype_of<T>,
                    ". Load it into the type that it was saved from.");
  }
}

State own_tensor(std::string name, Shard const& whole, bool per_rank);

template <class Array>
Shard whole_shard(Array& array, Memory memory) {
  Shape shape{static_cast<Index>(array.size())};
  if constexpr (requires { Shape{array.shape()}; }) shape = array.shape();
  return {nullptr,      Box::whole(shape),          {0, shape.numel()},
          array.data(), dtype_of<ElementOf<Array>>, memory};
}

}  // namespace detail

/// A value that your own functions turn into text and back.
State value(HeldValue const& held);

/// A number, a bool or a UTF-8 string that is the same on every rank: a step count, say. It is kept
/// in the manifest. A save reads `variable` and a load assigns to it, so it must outlive the state.
/// With ".optional." in its name, checkpoints may have it or lack it, and an empty string is left
/// out.
template <class T>
State value(std::string name, T& variable) {
  static_assert(
      std::is_arithmetic_v<T> || std::is_same_v<T, std::string>,
      "shardlib: a value is a number, a bool or a std::string; use `replicated` for an array");
  static_assert(!std::is_const_v<T>, "shardlib: a load assigns to a value, so it cannot be const");
  HeldValue const held{std::move(name), [&variable] { return detail::value_text(variable); },
                       [&variable](std::string const& text) -> std::function<void()> {
                         return [&variable, parsed = detail::parse_value<T>(text)] {
                           variable = parsed;
                         };
                       }};
  return shardlib::value(held);
}

/// An array that is the same on every rank, such as a model's buffer. A `TensorView` keeps its
/// shape. The array must not move or change its size while the state is in use.
template <WritableElements Array>
State replicated(std::string name, Array&& array, Memory memory = Memory::host) {
  return detail::own_tensor(std::move(name), detail::whole_shard(array, memory), false);
}

/// An array that differs from rank to rank, but not in size: a random generator's state, say. It
/// loads only on as many ranks as saved it.
template <WritableElements Array>
State per_rank(std::string name, Array&& array, Memory memory = Memory::host) {
  return detail::own_tensor(std::move(name), detail::whole_shard(array, memory), true);
}

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/entries.ipp>
#endif
