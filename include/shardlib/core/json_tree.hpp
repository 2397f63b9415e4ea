#pragma once

#include <shardlib/core/float16.hpp>
#include <shardlib/core/text.hpp>

#include <nlohmann/json.hpp>

#include <charconv>
#include <string>

// The one header that includes the JSON library. It is slow to compile, so only .ipp files include
// it, and the compiled mode builds them all in implementation/json.cpp.

namespace shardlib::detail {

/// Use only this type, whose objects sort their keys, and parse only from the iterators of a
/// `string_view`. Any other of either would compile the library's parser a second time.
using Json = nlohmann::json;

/// Rounds to nine digits, which tell any two floats apart and keep a file short. JSON has no
/// infinity or NaN, so those become null. The library's own test for them fails under -ffast-math.
inline Json json_number(double value) {
  if (!is_finite(value)) return nullptr;
  std::string const digits = concat(value);
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

}  // namespace shardlib::detail
