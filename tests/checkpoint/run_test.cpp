#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/storage/file.hpp>

#include <sys/resource.h>

#include <cmath>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"

namespace test {
namespace {

using Names = std::vector<std::string>;

TEST_CASE_FIXTURE(ScratchFolder,
                  "a background save holds the state as it was, and needs no later call") {
  on_ranks(3, [&](Group& world) {
    auto rows = sl::create<float>(world, sl::ChunkSpec{}, {300, 700}, Position{});
    auto columns = sl::create<float>(world, sl::ChunkSpec{1}, {7, 3}, Position{}, {.name = "c"});
    int step = 1;
    sl::State const state{rows, sl::FullView{columns}, sl::value("step", step)};
    sl::BackgroundSaver saver{world};
    sl::RunFolder const run{world, path()};
    saver.save(run.path_of(1), state);
    step = 2;
    for (auto const* tensor : {&rows, &columns}) {
      auto const values = tensor->local_shards()[0].view.span();
      Place::zero(values.data(), values.size_bytes(), world.stream());
    }
    for (int tries = 0; tries < 6000 && !fs::exists(run.path_of(1)); ++tries) ::usleep(10'000);
    CHECK(fs::exists(run.path_of(1)));
    while (!saver.is_done()) ::usleep(1000);
    sl::load(world, run.path_of(1), state);
    CHECK(step == 1);
    check_holds_positions(rows);
    check_holds_positions(columns);
    world.host().together("a test", [&] {
      if (world.rank() == 0) fs::remove_all(run.path_of(1));
    });
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a background failure reaches every rank, and the next save works") {
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  on_ranks(2, [&](Group& world) {
    auto tensor = sl::ones<float>(world, sl::ChunkSpec{0, {1}}, {1 << 22});
    sl::BackgroundSaver saver{world};
    rlimit const low{1 << 23, usual.rlim_max};
    if (world.rank() == 1) ::setrlimit(RLIMIT_FSIZE, &low);
    saver.save(path() / "failed", tensor);
    check_throws<sl::FileError>(
        [&] {
          while (!saver.is_done()) ::usleep(1000);
        },
        {"rank 1", "shard-00002", "file size limit"});
    ::setrlimit(RLIMIT_FSIZE, &usual);
    saver.save(path() / "saved", tensor);
    saver.wait();
    CHECK(sl::detail::list_folder(path()) == Names{"saved"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a saver that is destroyed finishes its checkpoint") {
  once_on_ranks(2, [&](Group& world) {
    auto tensor = sl::ones<float>(world, sl::ChunkSpec{}, {1000});
    sl::BackgroundSaver{world}.save(path() / "saved", tensor);
  });
  CHECK_NOTHROW(sl::TensorFiles{path() / "saved"}.verify());
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a run folder keeps the last and the best, and nothing of the user's is lost") {
  put(path() / ".step-7.saving-1/half", "");
  put(path() / ".other.saving-1/half", "");
  put(path() / "step-1/notes.txt", "");
  put(path() / "step-007/notes.txt", "");
  once_on_ranks(2, [&](Group& world) {
    double loss = 0;
    sl::State const state = sl::value("loss", loss);
    sl::RunFolder empty{world, path() / "new/run"};
    CHECK(!empty.newest());
    sl::RunFolder run{world, path(), {.last = 2, .best_by = "loss"}};
    CHECK(!run.best());
    Index step = 0;
    for (double const figure : {3.0, 1.0, 1.0, 2.0, std::nan(""), 4.0}) {
      loss = figure;
      step += 20;
      step % 40 == 0 ? run.save(step, state) : run.save_in_background(step, state);
    }
    CHECK(run.newest() == 120);
    CHECK(run.best() == 60);
    CHECK(sl::RunFolder{world, path(), {.best_by = "loss", .higher_is_better = true}}.best() ==
          120);
    run.save(5, state);  // a rollback
    CHECK(sl::detail::list_folder(path()) == Names{".other.saving-1", ".shardlib.lock", "new",
                                                   "step-007", "step-1", "step-100", "step-120",
                                                   "step-5", "step-60"});

    world.host().together("a test", [] {});
    if (world.rank() == 0) fs::remove(run.path_of(120) / "manifest.json");
    check_throws<sl::FileError>([&] { static_cast<void>(run.newest()); },
                                {"newest", "step-120/manifest.json"});
    check_throws<sl::FileError>([&] { sl::RunFolder{world, run.path_of(60)}; },
                                {"not a run folder"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a run folder refuses a save with no score before it writes") {
  once_on_ranks(2, [&](Group& world) {
    double loss = 1;
    std::string word = "low";
    sl::RunFolder{world, path()}.save(1, sl::value("loss", word));
    sl::RunFolder run{world, path(), {.last = 1, .best_by = "loss"}};
    for (auto const save : {&sl::RunFolder::save, &sl::RunFolder::save_in_background}) {
      check_throws<sl::UsageError>([&] { (run.*save)(2, sl::value("typo", loss), {}); },
                                   {"no value 'loss'", "best_by"});
      check_throws<sl::UsageError>([&] { (run.*save)(2, sl::value("loss", word), {}); },
                                   {"'loss' is 'low'", "not a number"});
    }
    CHECK(sl::detail::list_folder(path()) == Names{"step-1"});

    // What an earlier checkpoint holds is no fault of this save.
    CHECK(!run.best());
    run.save(2, sl::value("loss", loss));
    CHECK(run.best() == 2);
    CHECK(sl::detail::list_folder(path()) == Names{".shardlib.lock", "step-2"});
    world.barrier(world.stream());  // the lock goes when rank 0 leaves
  });
}

}  // namespace
}  // namespace test
