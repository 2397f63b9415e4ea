#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/storage/staging_folder.hpp>
#include <shardlib/tensor/create.hpp>

#include <thread>

#include "checkpoint/fixtures.hpp"
#include "support/checks.hpp"
#include "support/file_faults.hpp"
#include "support/nfs_model.hpp"

namespace test {
namespace {

/// A state whose every entry tells which save it came from.
struct Numbered {
  Numbered(sl::Group<> const& group, int first)
      : number{first},
        tensor{sl::full<int>(group, sl::ChunkSpec{1}, {3, 5}, first)},
        whole(2, first) {}

  sl::State state() {
    return {tensor, sl::value("number", number), sl::FullView{sl::replicated("whole", whole)}};
  }

  int number;
  sl::ShardedTensor<int, sl::ChunkSpec> tensor;
  std::vector<int> whole;
};

/// The number of the checkpoint, which must be whole.
int number_in(fs::path const& path) {
  sl::TensorFiles{path}.verify();
  int number = 0;
  sl::launch(1, [&](sl::Group<>& alone) {
    Numbered loaded{alone, 0};
    sl::load(alone, path, loaded.state());
    number = loaded.number;
    CHECK(std::ranges::count(loaded.tensor.local_shards()[0].view, number) == 15);
    CHECK(loaded.whole == std::vector(2, number));
  });
  return number;
}

using Saver = std::function<void(sl::Group<>&, fs::path const& folder, int number)>;

/// Saves 1, then breaks the save of 2 at each call in turn, and then saves 3.
void break_each_call(Saver const& save, std::function<fs::path(fs::path const&)> const& newest,
                     int error, bool lacks_exchange) {
  SharedArray<FileFaults> const shared{1};
  FileFaults& faults = shared[0];
  std::array<int, 3> outcomes{};
  for (int fatal = 1, calls = 1; fatal <= calls + 1; ++fatal) {
    INFO("call ", fatal, " with error ", error);
    ScratchFolder const scratch;
    fs::path const folder = scratch.path() / "run";
    auto const run = [&](int number, FileFaults* active) {
      sl::launch(2, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
        inject(active);
        save(world, folder, number);
      });
    };
    run(1, nullptr);
    faults.calls = 0;
    std::tie(faults.fatal_call, faults.error) = std::pair{fatal, error};
    std::tie(faults.persists, faults.lacks_exchange) = std::pair{error == ENOSPC, lacks_exchange};
    bool has_failed = false;
    try {
      run(2, &faults);
    } catch (sl::Error const& failure) {
      has_failed = true;
      CHECK(failure.kind() == (error == 0 ? sl::ErrorKind::rank_failed : sl::ErrorKind::file));
      if (error != 0) check_message(failure.what(), {"/run", std::strerror(error)});
    }
    calls = std::max(calls, faults.calls.load());
    int const found = number_in(newest(folder));
    CHECK((found == 2 || (found == 1 && has_failed)));
    ++outcomes.at(static_cast<std::size_t>(found));

    run(3, nullptr);
    CHECK(number_in(newest(folder)) == 3);
    for (auto const& [name, content] : snapshot(scratch.path()))
      CHECK(name.find("/.") == std::string::npos);
  }
  CHECK(outcomes[1] > 12);
  CHECK(outcomes[2] > 2);
}

TEST_CASE("a save that fails or is killed at any call leaves the old checkpoint or the new" *
          doctest::test_suite("sweeps")) {
  Saver const overwrite = [](sl::Group<>& world, fs::path const& folder, int number) {
    Numbered own{world, number};
    sl::save(world, folder / "last", own.state(), {.files = {{"config.json", "{}"}}});
  };
  for (int const error : {0, EIO, ENOSPC}) {
    for (bool const lacks_exchange : {false, true}) {
      break_each_call(
          overwrite, [](auto& folder) { return folder / "last"; }, error, lacks_exchange);
    }
  }
}

TEST_CASE("so does a background save into a run folder that keeps only the last" *
          doctest::test_suite("sweeps")) {
  Saver const next = [](sl::Group<>& world, fs::path const& folder, int number) {
    Numbered own{world, number};
    sl::RunFolder run{world, folder, {.last = 1}};
    run.save_in_background(number, own.state());
    run.wait();
  };
  auto const newest = [](fs::path const& folder) {
    fs::path path;
    sl::launch(1, [&](sl::Group<>& alone) {
      sl::RunFolder run{alone, folder};
      path = run.path_of(run.newest().value_or(0));
    });
    return path;
  };
  for (int const error : {0, ENOSPC}) break_each_call(next, newest, error, false);
}

/// Exports three tensors that are all `number`, in 1, 2 or 3 files.
void export_numbered(fs::path const& folder, int number, unsigned files,
                     FileFaults* faults = nullptr, int ranks = 1) {
  auto const ranks_as = faults == nullptr ? sl::RanksAs::threads : sl::RanksAs::processes;
  sl::launch(ranks, {.ranks_as = ranks_as}, [&](sl::Group<>& world) {
    auto const tensor = sl::full<int>(world, sl::ChunkSpec{}, {3}, number);
    inject(faults);
    sl::export_weights(
        world, folder,
        {sl::prefixed("a.", tensor), sl::prefixed("b.", tensor), sl::prefixed("c.", tensor)},
        {.files = {{"config.json", "{}"}}, .max_file_bytes = (4 - files) * 12});
  });
}

/// The number of the export, which must be whole.
int exported_number(fs::path const& path) {
  sl::TensorFiles const files{path};
  std::vector<int> values(9);
  for (std::size_t i = 0; i < 3; ++i) {
    files.read(std::array{"a.tensor", "b.tensor", "c.tensor"}[i], {0, 3},
               std::span{values}.subspan(3 * i, 3));
  }
  CHECK(values == std::vector(9, values[0]));
  return values[0];
}

/// Exports 1 in `before` files, then breaks the export of 2 in `after` at each call in turn, and
/// then exports 3 in `last`.
void break_each_export(unsigned before, unsigned after, unsigned last, int error, int ranks = 1,
                       bool lacks_links = false) {
  SharedArray<FileFaults> const shared{1};
  FileFaults& faults = shared[0];
  faults.lacks_exchange = lacks_links;
  ScratchFolder const scratch;
  fs::path const folder = scratch.path() / "model";
  for (unsigned const files : {before, last}) {
    fs::path const clean = scratch.path() / (files == before ? "before" : "last");
    put(clean / "mine.txt", "mine");
    export_numbered(clean, files == before ? 1 : 3, files);
  }
  std::array<int, 3> outcomes{};
  for (int fatal = 1, calls = 1; fatal <= calls + 1; ++fatal) {
    INFO(before, " to ", after, " files, call ", fatal, " with error ", error);
    fs::remove_all(folder);
    fs::copy(scratch.path() / "before", folder);
    faults.calls = 0;
    std::tie(faults.fatal_call, faults.error, faults.persists) =
        std::tuple{fatal, error, error == ENOSPC};
    bool has_failed = false;
    try {
      export_numbered(folder, 2, after, &faults, ranks);
    } catch (sl::Error const& failure) {
      has_failed = true;
      if (error != 0) check_message(failure.what(), {"/model", std::strerror(error)});
    }
    calls = std::max(calls, faults.calls.load());
    int const found = exported_number(folder);
    CHECK((found == 2 || (found == 1 && has_failed)));
    ++outcomes.at(static_cast<std::size_t>(found));
    // transformers takes this file before an index.
    if (fs::exists(folder / weights_file)) exported_number(folder / weights_file);
    if (has_failed && error != 0) CHECK(snapshot(folder) == snapshot(scratch.path() / "before"));

    export_numbered(folder, 3, last);
    CHECK(snapshot(folder) == snapshot(scratch.path() / "last"));
  }
  CHECK(outcomes[1] > 12);
  CHECK(outcomes[2] > 2);
}

TEST_CASE("so does an export, over one of more files, of fewer or of as many" *
          doctest::test_suite("sweeps")) {
  for (int const error : {0, ENOSPC}) {
    break_each_export(1, 3, 2, error);
    break_each_export(3, 1, 2, error);
    break_each_export(2, 2, 3, error, 1, /*lacks_links=*/true);
  }
  break_each_export(2, 2, 1, ENOSPC, 2);
  break_each_export(3, 2, 1, 0);
  break_each_export(3, 3, 2, 0);
}

TEST_CASE_FIXTURE(ScratchFolder, "a transposed matrix is exported in few writes") {
  SharedArray<FileFaults> const shared{1};
  auto const calls_for = [&](sl::Index side) {
    shared[0].calls = 0;
    sl::launch(2, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
      auto const matrix = sl::ones<float>(world, sl::ChunkSpec{}, {side, side});
      inject(shared.data());
      sl::export_weights(world, path() / std::to_string(side),
                         sl::mapped(matrix, [](sl::Listing& all) { all.transpose("*", 0, 1); }));
    });
    return shared[0].calls.load();
  };
  CHECK(calls_for(1024) == calls_for(2) + 1);  // 4 MiB are two windows
}

TEST_CASE_FIXTURE(ScratchFolder, "what a killed first export leaves does not block the next") {
  SharedArray<FileFaults> const shared{1};
  export_numbered(path() / "clean", 1, 2);
  export_numbered(path() / "counted", 1, 3, shared.data());
  for (int fatal = 1, calls = shared[0].calls; fatal <= calls; ++fatal) {
    fs::path const folder = path() / std::to_string(fatal);
    shared[0].calls = 0;
    shared[0].fatal_call = fatal;
    sl::detail::ignoring_errors([&] { export_numbered(folder, 2, 3, shared.data()); });
    export_numbered(folder, 1, 2);
    CHECK(snapshot(folder) == snapshot(path() / "clean"));
  }
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "so does the publishing of one file, which keeps links and modes") {
  fs::path const file = path() / "file";
  fs::create_symlink("file", path() / "link");
  // The calls create, write and flush the new file, rename it, and flush the folder.
  for (int fatal = 1; fatal <= 6; ++fatal) {
    fs::permissions(put(file, "old"), fs::perms::owner_all);
    FileFaults faults{.calls = 0,
                      .fatal_call = fatal,
                      .error = EIO,
                      .persists = false,
                      .lacks_exchange = false,
                      .stalls = false};
    auto const publish = [&] { sl::detail::publish_file(path() / "link", "new"); };
    inject(&faults);
    if (fatal <= 5) check_throws<sl::FileError>(publish, {path().native(), std::strerror(EIO)});
    if (fatal > 5) publish();
    inject(nullptr);
    std::string const expected = fatal < 5 ? "old" : "new";
    CHECK(snapshot(path()) == Snapshot{{"file", expected}, {"link", expected}});
    CHECK(fs::status(file).permissions() == fs::perms::owner_all);
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "a slow rank delays the commit") {
  SharedArray<FileFaults> const shared{1};
  FileFaults& slow = shared[0];
  for (bool const in_background : {false, true}) {
    fs::path const folder = path() / (in_background ? "background" : "plain");
    slow.stalls = true;
    sl::launch(2, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
      bool was_early = false;
      std::jthread watcher{[&] {
        if (world.rank() != 0) return;
        std::this_thread::sleep_for(std::chrono::milliseconds{300});
        was_early = fs::exists(folder);
        slow.stalls = false;
      }};
      if (world.rank() == 1) inject(&slow);
      Numbered own{world, 4};
      sl::BackgroundSaver saver{world};
      in_background ? saver.save(folder, own.state()) : sl::save(world, folder, own.state());
      saver.wait();
      watcher.join();
      reporting_failed_checks([&] { CHECK(!was_early); });
    });
    CHECK(number_in(folder) == 4);
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "a save on one rank alone names the others, and writes nothing") {
  auto const body = [&](sl::Group<>& world) {
    Numbered own{world, 1};
    if (world.rank() == 0) sl::save(world, path() / "step", own.state());
  };
  check_throws<sl::RankError>([&] { sl::launch(2, body); }, {"rank 1", "save"});
  CHECK(fs::is_empty(path()));
}

/// Each rank is a host.
void on_nfs(fs::path const& root, int ranks, std::function<void(sl::Group<>&)> const& body) {
  sl::launch(ranks, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
    nfs::mount(root.c_str());
    reporting_failed_checks([&] { body(world); });
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "the model of NFS keeps names and absences until their folder is opened") {
  put(path() / "old/file", "");
  on_nfs(path(), 2, [&](sl::Group<>& world) {
    CHECK((fs::exists(path() / "old/file") && !fs::exists(path() / "new")));
    world.barrier();
    if (world.rank() == 0) fs::rename(path() / "old", path() / "new");
    world.barrier();
    CHECK(fs::exists(path() / "old/file") == (world.rank() == 1));
    CHECK(fs::exists(path() / "new") == (world.rank() == 0));
    sl::detail::list_folder(path());
    CHECK((!fs::exists(path() / "old") && fs::exists(path() / "new/file")));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "on NFS, saves of every kind are whole, and load at once") {
  SharedArray<FileFaults> const slow{1};
  on_nfs(path(), 3, [&](sl::Group<>& world) {
    CHECK(!fs::exists(path() / "run"));
    world.barrier();
    sl::BackgroundSaver saver{world};
    if (world.rank() == 2) inject(slow.data());
    for (int number = 1; number <= 4; ++number) {
      Numbered own{world, number};
      if (number % 2 == 1) {
        sl::save(world, path() / "run/last", own.state());
      } else {
        slow[0].stalls = true;  // so that rank 0 looks for a receipt too soon
        saver.save(path() / "run/last", own.state());
        std::this_thread::sleep_for(std::chrono::milliseconds{50});
        world.barrier();
        slow[0].stalls = false;
        saver.wait();
      }
      Numbered loaded{world, 0};
      sl::load(world, path() / "run/last", loaded.state());
      CHECK(loaded.number == number);
      sl::export_weights(world, path() / "run/export", own.state(),
                         {.max_file_bytes = number == 1 ? 100U : 1U});
      sl::load(world, path() / "run/export", loaded.state());
      CHECK(loaded.tensor.local_shards()[0].view.data()[0] == number);
    }
  });
  CHECK(number_in(path() / "run/last") == 4);
}

TEST_CASE_FIXTURE(
    ScratchFolder,
    "where locks hold on one host, another host's reader and writer leave a live save alone") {
  SharedArray<FileFaults> const slow{1};
  on_nfs(path(), 3, [&](sl::Group<>& world) {
    sl::Group<> const job = world.split(world.rank() / 2).value_or(world);
    Numbered own{job, 1 + world.rank() / 2};
    sl::RunFolder run{job, path()};
    if (world.rank() == 1) inject(slow.data());
    slow[0].stalls = true;
    if (world.rank() < 2) run.save_in_background(1, own.state());
    world.barrier();
    if (world.rank() == 2) {
      CHECK(!sl::RunFolder{job, path()}.newest());
      check_throws<sl::FileError>([&] { run.save(1, own.state()); }, {"another job"});
      check_throws<sl::FileError>([&] { sl::save(job, run.path_of(1), own.state()); },
                                  {"another save"});
    }
    world.barrier();
    slow[0].stalls = false;
    run.wait();
  });
  CHECK(number_in(path() / "step-1") == 1);
}

TEST_CASE_FIXTURE(ScratchFolder, "the hold of a job that died on another host lapses") {
  put(path() / ".shardlib.lock", "1234 1 5678 9\n");
  on_nfs(path(), 1, [&](sl::Group<>& world) {
    sl::RunFolder{world, path()}.save(1, Numbered{world, 1}.state());
  });
  CHECK(sl::detail::list_folder(path()) == std::vector<std::string>{"step-1"});
}

}  // namespace
}  // namespace test
