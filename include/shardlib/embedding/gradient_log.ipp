#pragma once

#include <shardlib/embedding/gradient_log.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace shardlib::detail {

SHARDLIB_BODY void sort_by_row(std::vector<RowUse>& uses, std::vector<RowUse>& spare, Index rows) {
  constexpr int widest_digit = 11;
  auto const bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(rows - 1)));
  int const passes = ceil_div(bits, widest_digit);
  fit(spare, std::ssize(uses));
  RowUse* from = uses.data();
  RowUse* to = spare.data();
  for (int pass = 0, digit = passes == 0 ? 0 : ceil_div(bits, passes); pass < passes; ++pass) {
    auto const key = [&](RowUse const& use) {
      return static_cast<std::size_t>(use.row >> (pass * digit) & ((1 << digit) - 1));
    };
    std::array<std::size_t, (1 << widest_digit) + 1> next{};
    for (RowUse const& use : std::span{from, uses.size()}) ++next[key(use) + 1];
    std::partial_sum(next.begin(), next.begin() + (1 << digit), next.begin());
    for (RowUse const& use : std::span{from, uses.size()}) to[next[key(use)]++] = use;
    std::swap(from, to);
  }
  if (from != uses.data()) std::copy_n(from, uses.size(), uses.data());
}

}  // namespace shardlib::detail
