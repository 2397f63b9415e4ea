#include <shardlib/core/scope.hpp>
#include <shardlib/embedding/plan_file.hpp>

#include <array>
#include <clocale>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "support/checks.hpp"

namespace {

/// Until the scope ends, C writes numbers with a decimal comma. Few machines have such a locale
/// installed, so this writes one in glibc's format.
sl::Scope use_decimal_comma(std::filesystem::path const& folder) {
  struct {
    std::uint32_t magic = 0x20031115 ^ LC_NUMERIC;
    std::uint32_t count = 6;
    /// Of the decimal mark, the separator, the grouping, the first two as wide ones, the code set.
    std::array<std::uint32_t, 6> offsets{32, 33, 33, 36, 40, 44};
    std::array<char, 4> mark{","};
    std::array<std::uint32_t, 2> wide{',', 0};
    std::array<char, 8> code_set{"UTF-8"};
  } const numeric;
  create_directory(folder / "comma");
  std::ofstream{folder / "comma" / "LC_NUMERIC", std::ios::binary}.write(
      reinterpret_cast<char const*>(&numeric), sizeof(numeric));
  ::setenv("LOCPATH", folder.c_str(), 1);
  std::setlocale(LC_NUMERIC, "comma");
  ::unsetenv("LOCPATH");
  return sl::Scope{[] { std::setlocale(LC_NUMERIC, "C"); }};
}

}  // namespace

TEST_CASE("plans and messages have a decimal point in any locale") {
  test::ScratchFolder const folder;
  sl::Scope const comma = use_decimal_comma(folder.path());
  std::array<char, 8> by_c{};
  std::snprintf(by_c.data(), by_c.size(), "%g", 0.5);
  REQUIRE(std::string{by_c.data()} == "0,5");

  CHECK(sl::detail::concat(0.5, ' ', 0.1F, ' ', 1e-8) == "0.5 0.100000001 1e-08");
  sl::EmbeddingPlan const plan{.forward = {sl::Wire::fp16, 0.5F}};
  sl::save_plan(folder.path() / "plan", plan);
  CHECK(sl::load_plan(folder.path() / "plan") == plan);
}
