#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/save.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test {
namespace {

/// Five tensors of positions in random shapes, which depend on `seed`, and in random layouts.
struct RandomTensors {
  RandomTensors(Group const& group, unsigned seed, bool filled) {
    RandomShapes shapes{seed};
    RandomShapes layouts{seed * 100 + static_cast<unsigned>(group.size()) * 2 + filled};
    for (int i = 0; i < 5; ++i) {
      sl::Shape const shape = shapes.shape();
      AnySpec const spec = random_spec(layouts, shape, group.size());
      sl::TensorOptions const options{.name = "t" + std::to_string(i)};
      tensors.push_back(filled ? sl::create<std::int16_t>(group, spec, shape, Position{}, options)
                               : sl::full<std::int16_t>(group, spec, shape, -1, options));
      state.add(tensors.back());
    }
  }

  std::deque<sl::ShardedTensor<std::int16_t, AnySpec, Place>> tensors;
  sl::State state;
};

TEST_CASE_FIXTURE(ScratchFolder, "any layout on any ranks loads into any other") {
  constexpr unsigned seeds = 4;
  auto const folder = [&](int ranks, unsigned seed) {
    return path() / std::to_string(ranks * seeds + seed);
  };
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      for (unsigned seed = 0; seed < seeds; ++seed) {
        RandomTensors const own{world, ranks * seeds + seed, true};
        sl::save(world, folder(ranks, seed), seed == 0 ? sl::FullView{own.state} : own.state);
      }
    });
  }
  on_each_rank_count([&](Group& world) {
    for (int const ranks : rank_counts()) {
      unsigned const seed = (ranks + world.size()) % seeds;
      RandomTensors const own{world, ranks * seeds + seed, false};
      sl::load(world, folder(ranks, seed), own.state, {.staging_bytes = 28});
      for (auto const& tensor : own.tensors) check_holds_positions(tensor);
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "tensors of many chunks are cast, resharded and merged") {
  sl::Shape const shape{701, 523};
  once_on_ranks(3, [&](Group& world) {
    auto rows = sl::create<float>(world, sl::ChunkSpec{0}, shape, Position{});
    sl::save(world, path() / "rows", rows, {.files = {{"config.json", "{}"}}, .staging_bytes = 1});
    sl::save(world, path() / "whole", sl::FullView{sl::cast_to(sl::DType::float64, rows)},
             {.staging_bytes = 1 << 20});
  });
  sl::merge(sl::TensorFiles{path() / "rows"}, path() / "merged", {.staging_bytes = 100'000});
  CHECK(content_of(path() / "merged/config.json") == "{}");
  CHECK(sl::TensorFiles{path() / "whole"}.at("tensor").dtype == sl::DType::float64);
  once_on_ranks(2, [&](Group& world) {
    for (char const* const name : {"rows", "whole", "merged"}) {
      auto columns = sl::zeros<float>(world, sl::ChunkSpec{1}, shape);
      sl::load(world, path() / name, columns, {.staging_bytes = 300'000});
      check_holds_positions(columns);
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a run goes on with the same bits under other ranks and strategies") {
  using Engine = ToyEngine<ExactBf16>;
  SharedArray<float> const unbroken{static_cast<std::size_t>(starts_of(toy_model()).back())};
  once_on_ranks(2, [&](Group& world) {
    Engine engine{world, {}};
    for (int step = 0; step < 4; ++step) engine.step(5, world.stream());
    engine.for_each_weight([&](Index i, float weight) { unbroken[i] = weight; });
  });
  on_ranks(4, [&](Group& world) {
    Engine engine{world, {}};
    for (int step = 0; step < 2; ++step) engine.step(5, world.stream());
    sl::save(world, path() / "sharded", sl::ShardedView{engine.fsdp, engine.adamw});
    sl::save(world, path() / "local", sl::LocalView{engine.fsdp, engine.adamw});
    sl::save(world, path() / "full", sl::FullView{engine.fsdp, engine.adamw});
  });
  on_ranks(3, [&](Group& world) {
    auto const resume = [&](sl::Strategy strategy, char const* name) {
      Engine engine{world, {.strategy = strategy, .seed = 9}};
      engine.forward(world.stream());  // what it gathered must not outlive the load
      sl::State const state{engine.fsdp, engine.adamw};
      sl::load(world, path() / name, name[0] == 'l' ? sl::LocalView{state} : state);
      engine.step(5, world.stream());
      CHECK(engine.step(5, world.stream()).read().updates == 4);
      engine.for_each_weight([&](Index i, float weight) { CHECK(weight == unbroken[i]); });
    };
    resume(sl::Strategy::shard_grad_op, "sharded");
    resume(sl::Strategy::no_shard, "local");
    resume(sl::Strategy::full_shard, "full");
  });
  once_on_ranks(2, [&](Group& world) {
    sl::Model<> const model = toy_model();
    Engine::Sharded unwrapped{world, model, sl::wrap::None{}};
    auto const report = sl::load(world, path() / "sharded", unwrapped, {.strict = false});
    CHECK(report.missing.empty());
    CHECK(report.unexpected.size() == 3 * model.tensors().size() + 1);
    check_throws<sl::FileError>(
        [&] { sl::load(world, path() / "local", sl::LocalView{unwrapped}, {.strict = false}); },
        {"wrapping"});

    Engine engine{world, {}};
    engine.forward(world.stream());
    engine.backward(0, world.stream());
    check_throws<sl::UsageError>([&] { sl::save(world, path() / "x", engine.fsdp); }, {"`step`"});
    check_throws<sl::UsageError>([&] { sl::load(world, path() / "full", engine.adamw); },
                                 {"`step`"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "weights and moments keep their bits on 1, 8 and 2 x 2 ranks") {
  auto const exported = [&](int ranks, sl::ShardingOptions const& options, bool trains) {
    once_on_ranks(ranks, [&](Group& world) {
      ToyEngine<ExactBf16> engine{world, options};
      sl::State const state{engine.fsdp, engine.adamw};
      if (trains) engine.step(5, world.stream());
      trains ? sl::save(world, path() / "saved", state)
             : void(sl::load(world, path() / "saved", state));
      sl::export_weights(world, path(), state);
    });
    return content_of(path() / weights_file);
  };
  std::string const expected = exported(4, {}, true);
  CHECK((exported(1, {}, false) == expected));
  CHECK((exported(rank_counts().back(), {}, false) == expected));
  CHECK(
      (exported(4, {.strategy = sl::Strategy::hybrid_shard, .shard_ranks = 2}, false) == expected));
  // transformers refuses a file without this.
  check_message(expected, {R"("format":"pt")"});
  check_message(content_of(path() / "saved/shard-00004-model-00001-of-00002.safetensors"),
                {R"("format":"pt")"});
}

TEST_CASE_FIXTURE(ScratchFolder, "a stack of many sharded experts takes one file a rank") {
  auto const rules = [](sl::Listing& tensors) {
    tensors.join({"{e}.gate", "{e}.up"}, 1, "{e}.both");
    tensors.transpose("*.both", 0, 1);
    tensors.stack("{e}.both", 0, "experts");
    tensors.pad("experts", 0, 21);
  };
  // The stack is 21 x 4 x 7, and each of the 40 matrices is 7 x 2.
  std::vector<float> expected(21 * 4 * 7);
  for (std::size_t i = 0; i < 20 * 4 * 7; ++i)
    expected[i] = static_cast<float>(i % 7 * 2 + i / 7 % 2);
  once_on_ranks(3, [&](Group& world) {
    std::deque<sl::ShardedTensor<float, sl::ChunkSpec, Place>> matrices;
    sl::State held;
    for (int i = 0; i < 40; ++i) {
      std::string const name = std::to_string(i / 2) + (i % 2 == 0 ? ".gate" : ".up");
      matrices.push_back(
          sl::create<float>(world, sl::ChunkSpec{}, {7, 2}, Position{}, {.name = name}));
      held.add(matrices.back());
    }
    sl::State const state = sl::cast_to(sl::DType::bfloat16, sl::mapped(held, rules));
    sl::BackgroundSaver saver{world};
    for (std::string const name : {"sharded", "whole"}) {
      sl::State const viewed = name == "whole" ? sl::FullView{state} : state;
      sl::save(world, path() / name, viewed);
      saver.save(path() / "background", viewed);
      saver.wait();
      CHECK(snapshot(path() / "background") == snapshot(path() / name));
    }
  });
  // The padding is a box of its own, on rank 0.
  CHECK(sl::TensorFiles{path() / "sharded"}.file_count() == 4);
  for (char const* const name : {"sharded", "whole"}) {
    sl::TensorFiles const files{path() / name};
    files.verify();
    // Each element is read alone, from just the ranks that the layout rule names.
    std::vector<float> found(expected.size());
    for (Index i = 0; i < std::ssize(found); ++i)
      files.read("experts", {i, i + 1}, std::span{found.data() + i, 1});
    CHECK(found == expected);
  }
}

/// A checkpoint from two ranks, and a way to load it after harming it.
struct Saved : ScratchFolder {
  Saved() {
    once_on_ranks(2, [&](Group& world) {
      auto tensor = sl::create<float>(world, sl::ChunkSpec{}, {7, 3}, Position{}, {.name = "w"});
      sl::save(world, folder, tensor, {.files = {{"config.json", "{}"}}});
    });
    before = snapshot(path());
  }

  void refuses(std::initializer_list<std::string_view> parts) const {
    check_throws<sl::FileError>([&] { sl::TensorFiles{folder}.verify(); }, parts);
    check_throws<sl::FileError>([&] { sl::merge(sl::TensorFiles{folder}, path() / "out"); }, parts);
    once_on_ranks(3, [&](Group& world) {
      auto tensor = sl::ones<float>(world, sl::ChunkSpec{}, {7, 3}, {.name = "w"});
      check_throws<sl::FileError>([&] { sl::load(world, folder, tensor, {.verify_first = true}); },
                                  parts);
      for_each_value(tensor, [](Index, float value) { CHECK(value == 1); });
      check_throws<sl::FileError>([&] { sl::load(world, folder, tensor); }, parts);
    });
    for (auto const& [name, content] : before) {
      if (content != "/") put(path() / name, content);
    }
    CHECK(snapshot(path()) == before);
  }

  fs::path folder = path() / "step";
  fs::path second = folder / "shard-00002-model-00001-of-00001.safetensors";
  Snapshot before;
};

TEST_CASE_FIXTURE(Saved, "damage names the file, and the tensor where there is one") {
  std::string const sound = content_of(second);
  auto const flip = [&](std::size_t at) {
    put(second, std::string{sound}.replace(at, 1, 1, static_cast<char>(sound[at] ^ 1)));
  };
  flip(sound.size() - 1);
  refuses({"shard-00002", "'w'", "checksum"});
  flip(sound.find("[4,0]") + 1);
  refuses({"shard-00002", "checksum"});
  fs::resize_file(second, sound.size() - 1);
  refuses({"shard-00002", "'w'", "cut short"});
  put(second, sound + 'x');
  refuses({"shard-00002", "manifest says"});
  fs::remove(second);
  refuses({"shard-00002", "missing"});
  put(folder / "config.json", "[]");
  refuses({"config.json", "checksum"});
  fs::remove(folder / "manifest.json");
  refuses({"manifest.json"});
  std::string const manifest = before.at("step/manifest.json");
  put(folder / "manifest.json", manifest.substr(0, 20));
  refuses({"manifest.json", "not valid JSON"});
  put(folder / "manifest.json",
      std::string{manifest}.replace(manifest.find("\"version\": 1"), 12, "\"version\": 2"));
  refuses({"manifest.json", "version 2"});
  for (std::size_t at = 0; at < sound.size(); ++at) {
    flip(at);
    check_throws<sl::FileError>([&] { sl::TensorFiles{folder}.verify(); }, {"shard-00002"});
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "many small boxes read a chunk once") {
  auto const bytes_read = [] {
    return sl::detail::read_number("/proc/thread-self/io", "rchar:").value_or(0);
  };
  once_on_ranks(1, [&](Group& world) {
    auto rows = sl::create<float>(world, sl::ChunkSpec{}, {512, 512}, Position{});
    sl::save(world, path(), rows);
    auto dealt = sl::zeros<float>(world, BlockCyclic{1}, {512, 512});
    auto const before = bytes_read();
    sl::load(world, path(), dealt);
    CHECK(bytes_read() - before < 2 << 20);
    check_holds_positions(dealt);
  });
}

TEST_CASE_FIXTURE(Saved,
                  "a part of a checkpoint is not taken for the whole, nor a stray for a part") {
  check_throws<sl::FileError>([&] { sl::TensorFiles{second}; }, {"only one shard"});
  put(folder / "stray.safetensors", "");
  check_throws<sl::FileError>([&] { sl::TensorFiles{folder}.verify(); }, {"stray"});
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a merge takes the config along, and never writes among its inputs") {
  fs::path const in = path() / "in";
  put(in / "1.safetensors",
      safetensors(R"({"__metadata__":{"by":"me"},)" + entry("a", "U8", "[]", 0, 1) + '}', "a"));
  put(in / "1.fp16.safetensors", "a variant");
  put(in / "config.json", "{}");
  CHECK(sl::TensorFiles{in}.tensors().size() == 1);
  put(in / "other.safetensors.index.json", index_with(R"("a":"1.safetensors")"));
  put(in / "2.safetensors", "not in the index");
  for (char const* const name : {".", "1.safetensors", "other.safetensors.index.json"}) {
    check_throws<sl::UsageError>([&] { sl::merge(sl::TensorFiles{in / name}, in); }, {"overwrite"});
    sl::merge(sl::TensorFiles{in / name}, path() / "out");
    CHECK(sl::TensorFiles{path() / "out"}.values() == sl::Values{{"by", "me"}});
    CHECK(fs::remove(path() / "out/config.json"));
  }
  put(in / "vocab.txt", "");
  fs::resize_file(in / "vocab.txt", (256 << 20) - 1);  // too much beside config.json
  check_throws<sl::FileError>([&] { sl::merge(sl::TensorFiles{in}, path() / "out"); },
                              {"vocab.txt", "256.0 MiB"});
}

TEST_CASE_FIXTURE(Saved, "a rank opens only the files that it needs") {
  fs::remove(second);
  std::vector<float> rows(12);
  sl::TensorFiles{folder}.read("w", {0, 12}, std::span{rows});
  CHECK(rows[11] == 11);
}

TEST_CASE_FIXTURE(Saved,
                  "a save that is refused changes nothing, and only checkpoints are replaced") {
  ScratchFolder const elsewhere;
  put(path() / "mine/notes.txt", "kept");
  put(path() / "mine/manifest.json", R"({"name": "a web app"})");
  fs::copy(folder, path() / "annotated");
  put(path() / "annotated/notes.txt", "kept");
  before = snapshot(path());
  on_ranks(2, [&](Group& world) {
    auto tensor = sl::ones<float>(world, sl::ChunkSpec{}, {9});
    auto const to = [&](fs::path const& target) {
      return [&, target] { sl::save(world, target, tensor); };
    };
    check_throws<sl::FileError>(to(path() / "mine"), {"mine", "not a checkpoint"});
    check_throws<sl::FileError>(to(path() / "mine/notes.txt"), {"not a checkpoint"});
    check_throws<sl::FileError>(to(path() / "mine/notes.txt/x"), {"notes.txt"});
    check_throws<sl::FileError>(to(path() / "annotated"), {"notes.txt", "would delete"});
    check_throws<sl::FileError>(to(world.rank() == 0 ? folder : elsewhere.path() / "step"),
                                {"rank 1", "same folder"});
    check_throws<sl::FileError>(to(world.rank() == 0 ? folder : path() / "other"), {"same folder"});
    check_throws<sl::UsageError>(to(""), {"empty"});
    check_throws<sl::UsageError>([&] { sl::save(world, folder, {tensor, tensor}); },
                                 {"`prefixed`"});
    check_throws<sl::MismatchError>(
        [&] { sl::save(world, folder, world.rank() == 0 ? sl::State{tensor} : sl::State{}); },
        {"'tensor'"});
    check_throws<sl::FileError>([&] { sl::export_weights(world, folder, tensor); },
                                {"is a checkpoint"});
    CHECK(snapshot(path()) == before);
  });

  fs::create_directory_symlink(folder, elsewhere.path() / "link");
  fs::create_directory(elsewhere.path() / "empty");
  once_on_ranks(2, [&](Group& world) {
    auto const alone = world.split(world.rank() == 1 ? 0 : -1);
    if (!alone) return;
    auto tensor = sl::ones<bool>(*alone, sl::ChunkSpec{}, {9});
    sl::save(*alone, elsewhere.path() / "link/", tensor);
    sl::save(*alone, elsewhere.path() / "empty", tensor);
  });
  CHECK(snapshot(folder) == snapshot(elsewhere.path() / "empty"));
  CHECK(snapshot(folder).size() == 2);
}

}  // namespace
}  // namespace test
