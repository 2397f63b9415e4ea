#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/embedding/lookup.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/checks.hpp"
#include "support/file_faults.hpp"

namespace test {
namespace {

TEST_CASE_FIXTURE(ScratchFolder, "a page that one rank's table file loses is an error on all") {
  FileFaults faults{};
  inject(&faults);
  sl::Scope const injected{[] { inject(nullptr); }};
  sl::launch(3, [&](sl::Group<>& world) {
    sl::TablePlan const plan{
        .table = "t", .sharding = sl::TableSharding::row_wise, .home = sl::TableHome::file};
    for (bool const saves_first : {true, false}) {
      // The folder for temporary files may be in memory.
      sl::ShardedTables tables{world, {{"t", 9, 1}}, {3, {plan}}, {.folder = "."}};
      auto const save = [&] { sl::save(world, path() / "run", tables); };
      save();
      if (world.rank() == 0) faults.has_lost_page = true;
      world.barrier();
      if (saves_first) check_throws<sl::FileError>(save, {"a table's rows", "Check the disk"});
      check_throws<sl::FileError>([&] { sl::Lookup{tables}.send_ids({}); }, {"a table's rows"});
      check_throws<sl::FileError>(save, {"a table's rows"});
    }
  });
  sl::TensorFiles{path() / "run"}.verify();
}

}  // namespace
}  // namespace test
