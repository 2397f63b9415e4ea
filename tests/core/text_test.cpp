#include <shardlib/core/json_limits.hpp>

#include <string>

#include "support/checks.hpp"

namespace {

std::string repeated_text(std::string_view text, std::size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

std::string limit_passed_by(std::string const& document) {
  return sl::detail::find_passed_limit(document).value_or("none");
}

}  // namespace

TEST_CASE("text from a file cannot steer a terminal, start a line or turn the text round") {
  CHECK(sl::printable("é 权重 שכבה 🙂") == "é 权重 שכבה 🙂");
  CHECK(sl::printable("\x1b[2J\r\n\x7f") == R"(\x1b[2J\x0d\x0a\x7f)");
  CHECK(sl::printable("\xc2\x9b \xc0\xaf \xff") == R"(\xc2\x9b \xc0\xaf \xff)");
  CHECK(sl::printable("\xe2\x80\xa8") == R"(\xe2\x80\xa8)");
  CHECK(sl::printable(std::string{'\xe2', '\x80', '\xae'}) == R"(\xe2\x80\xae)");
  CHECK(sl::printable(std::string{'\xe2', '\x81', '\xa7'}) == R"(\xe2\x81\xa7)");
}

TEST_CASE("the limits of JSON are found from its punctuation, and not in its strings") {
  using namespace sl::detail;
  CHECK(limit_passed_by(std::string(max_json_depth, '[')) == "none");
  test::check_message(limit_passed_by(std::string(max_json_depth + 1, '[')), {"limit of 32"});
  CHECK(limit_passed_by(R"(["\\", "\")" + std::string(99, '[') + "\"]") == "none");
  CHECK(limit_passed_by(std::string(99, ']') + repeated_text("[]", 99)) == "none");

  std::string const full = '{' + repeated_text(R"("":{"":0},)", max_entries);
  CHECK(limit_passed_by(full) == "none");
  test::check_message(limit_passed_by(full + R"("":0})"), {"limit of 500000 entries"});
  test::check_message(limit_passed_by('[' + std::string(max_json_values, ',')),
                      {"limit of 8000000"});
  test::check_message(limit_passed_by('"' + std::string(max_json_stretch, 'x') + R"(","")"),
                      {"limit", "8.0 MiB"});
}

TEST_CASE("the top level of a document leaves out what nests") {
  std::string const document = R"({"a": {"b": ["}"]}, "c": "[", "d": [1, {}], "e": 12})";
  CHECK(sl::detail::top_level_of(document, 99) == R"({"a": {}, "c": "[", "d": [], "e": 12})");
  CHECK(sl::detail::top_level_of(document, 12) == R"({"a": {}, "c)");
}
