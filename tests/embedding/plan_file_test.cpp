#include <shardlib/embedding/plan_file.hpp>

#include <fstream>
#include <limits>
#include <string>

#include "support/checks.hpp"

TEST_CASE("a plan's file is refused at its first fault, which is named") {
  test::ScratchFolder const folder;
  auto const refuses = [path = folder.path() / "my-plan"](std::string const& members,
                                                          std::string_view phrase) {
    std::ofstream{path} << '{' << members;
    test::check_throws<sl::FileError>([&] { sl::load_plan(path); }, {"my-plan", phrase});
  };
  std::string const table = R"("ranks": 2, "tables": [{"name": "a", "sharding": "row_wise")";
  refuses(R"("ranks": 1048577)", "limit of 1048576 at 'ranks'");
  refuses(R"("ranks": 0)", "from 1 to");
  refuses(R"("ranks": 2, "ranks": 4)", "'ranks' twice");
  refuses(table + R"(, "ranks": [0], "ranks": [1])", "'ranks' of table 1 twice");
  refuses(table + R"(, "ranks/": 1)", "'ranks/' of table 1");
  refuses(table + R"(, "ranks": [[1]])", "whole number from 0");
  refuses(table + "}, {}, {}", "\"sharding\" of table 2");
  refuses(table + "}, 3", "not a JSON object");
  refuses(R"("tables": [{"name": ")" + std::string(4097, 'n') + '"', "limit of 4096");
}

TEST_CASE("a plan is saved only if it reads back") {
  test::ScratchFolder const folder;
  auto const path = folder.path() / "plan";
  sl::EmbeddingPlan const plan{.forward = {sl::Wire::bf16, std::numeric_limits<float>::max()}};
  sl::save_plan(path, plan);
  test::check_throws<sl::FileError>([&] { sl::save_plan(path, {1, {{std::string(4097, 'n')}}}); },
                                    {"to be written", "limit of 4096"});
  CHECK(sl::load_plan(path) == plan);

  create_symlink(path, folder.path() / "link");
  sl::save_plan(folder.path() / "link", {});
  CHECK((is_symlink(folder.path() / "link") && sl::load_plan(path) != plan));
}
