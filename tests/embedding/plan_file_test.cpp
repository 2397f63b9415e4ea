#include <shardlib/embedding/plan_file.hpp>

#include <fstream>
#include <limits>
#include <string>

#include "support/checks.hpp"

TEST_CASE("the fault in a plan's file is named") {
  test::ScratchFolder const folder;
  auto const refuses = [path = folder.path() / "my-plan"](std::string const& members,
                                                          std::string_view phrase) {
    std::ofstream{path} << '{' << members << '}';
    test::check_throws<sl::FileError>([&] { sl::load_plan(path); }, {"my-plan", phrase});
  };
  std::string const table = R"("ranks": 2, "tables": [{"name": "a", "sharding": "row_wise")";
  refuses(R"("ranks": 1048577)", "limit of 1048576 at 'ranks'");
  refuses(R"("ranks": 0)", "from 1 to");
  refuses(R"("ranks": -1)", "from 1 to");
  refuses(R"("ranks": 2, "ranks": 4)", "'ranks' twice");
  refuses(R"("ranks": 2,)", "line 1, column 13");
  refuses(R"("ranks": 2, "forward": 16)", "'16' at 'forward'");
  refuses(R"("grid": [], "version": 2)", "of version 2");
  refuses(table + R"(, "ranks": [0], "ranks": [1]}])", "'ranks' twice");
  refuses(table + R"(, "ranks/": 1}])", "'ranks/' of table 1");
  refuses(table + R"(, "ranks": [[1]]}])", "whole number from 0");
  refuses(table + R"(, "home": "disk"}])", "one of memory, host, file");
  refuses(table + R"(, "cache_rows": -1}])", "from 0 to");
  refuses(table + R"(, "column_blocks": 0}])", "from 1 to");
  refuses(table + "}, {}, {}]", "\"sharding\" of table 2");
  refuses(table + "}, 3]", "not a JSON object");
  refuses(R"("tables": [{"name": ")" + std::string(4097, 'n') + "\"}]", "limit of 4096");
  refuses(R"("tables": )" + std::string(100'000, '['), "limit of 32 levels");
}

TEST_CASE("a plan is saved only if it reads back") {
  test::ScratchFolder const folder;
  auto const path = folder.path() / "plan";
  sl::EmbeddingPlan const plan{.forward = {sl::Wire::bf16, std::numeric_limits<float>::max()}};
  sl::save_plan(path, plan);
  test::check_throws<sl::FileError>([&] { sl::save_plan(path, {1, {{std::string(4097, 'n')}}}); },
                                    {"to be written", "limit of 4096"});
  test::check_throws<sl::UsageError>([&] { sl::save_plan(path, {1, {{"caf\xe9"}}}); },
                                     {"'caf\\xe9' is not UTF-8"});
  sl::RowCodec const endless{sl::Wire::fp16, std::numeric_limits<float>::infinity()};
  test::check_message(to_json(sl::EmbeddingPlan{.forward = endless}), {R"("forward_scale": null)"});
  test::check_throws<sl::FileError>([&] { sl::save_plan(path, {.forward = endless}); },
                                    {"'forward_scale'"});
  CHECK(sl::load_plan(path) == plan);

  create_symlink(path, folder.path() / "link");
  sl::save_plan(folder.path() / "link", {});
  CHECK((is_symlink(folder.path() / "link") && sl::load_plan(path) != plan));
}
