#pragma once

#include <string>
#include <string_view>

namespace gpt {

/// Valid UTF-8 that cannot steer a terminal. Newlines and tabs stay; other control characters, and
/// bytes that are not UTF-8, become \xNN.
std::string printable(std::string_view bytes);

}  // namespace gpt
