#include <shardlib/storage/file.hpp>
// Nothing is deleted or replaced unless this run made it or the user asked.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/tensor/create.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/harness.hpp"

namespace test {
namespace {

void alone(std::function<void(Group&)> const& body) { once_on_ranks(1, body); }

TEST_CASE_FIXTURE(ScratchFolder,
                  "a job holds its run folder against other writers, and not against readers") {
  int number = 1;
  sl::State const state = sl::value("number", number);
  alone([&](Group& late) {
    sl::RunFolder late_run{late, path()};
    alone([&](Group& first) {
      sl::RunFolder run{first, path()};
      run.save(1, state);
      sl::RunFolder{first, path()}.save(2, state);
      check_throws<sl::FileError>([&] { late_run.save(3, state); }, {"another job is saving"});
      alone([&](Group& reader) { CHECK(sl::RunFolder{reader, path()}.newest() == 2); });
    });
    check_throws<sl::FileError>([&] { late_run.save(2, state); }, {"step-2", "by another job"});
    late_run.save(3, state);
  });
  CHECK(sl::detail::list_folder(path()) == std::vector<std::string>{"step-1", "step-2", "step-3"});
}

TEST_CASE_FIXTURE(ScratchFolder, "two parts of a job cannot save to one folder") {
  once_on_ranks(2, [&](Group& world) {
    Group const stage = world.split(world.rank()).value_or(world);
    int number = world.rank();
    auto const save = [&] { sl::save(stage, path() / "stage", sl::value("number", number)); };
    for (int turn = 0; turn < 2; ++turn) {
      world.host().together("a test", [&] {
        if (world.rank() == 0) save();
      });
    }
    if (world.rank() == 1)
      check_throws<sl::FileError>(save, {"rank 0 of 2", "a folder of its own"});
  });
}

/// A sentence-transformers folder, with things that are no part of the model.
struct PublishedModel : ScratchFolder {
  PublishedModel() {
    put(in / weights_file, file_with({scalar("net.w", 1)}));
    for (auto const& [name, content] : needed) put(in / name, content);
    put(in / "my_notes.txt", "private");
    fs::resize_file(put(in / "corpus.txt", ""), 300 << 20);
  }

  fs::path in = path() / "in";
  fs::path out = path() / "out";
  Snapshot needed{
      {"config.json", R"({"model_type": "bert", "n_head": 2, "torch_dtype" : "float32"})"},
      {"chat_template.jinja", "{{ x }}"},
      {"tokenizer.json", "{}"},
      {"modules.json", R"([{"path": ""}, {"path": "1_Pooling"}])"},
      {"1_Pooling/config.json", "{}"}};
};

TEST_CASE_FIXTURE(PublishedModel,
                  "a merge takes what the model needs, names the rest, and keeps the config true") {
  CHECK(sl::merge(sl::TensorFiles{in}, out, {.dtype = sl::DType::bfloat16}) ==
        std::vector<std::string>{"corpus.txt", "my_notes.txt"});
  Snapshot written = snapshot(out);
  CHECK(written.erase(weights_file) + written.erase("1_Pooling") == 2);
  needed["config.json"] = R"({"model_type": "bert", "n_head": 2, "torch_dtype" : "bfloat16"})";
  CHECK(written == needed);

  put(in / "modules.json", R"([{"path": "../out"}])");
  check_throws<sl::FileError>([&] { sl::read_model_files(in); }, {"'../out'", "inside the folder"});
}

TEST_CASE_FIXTURE(PublishedModel, "an export replaces only its own model, unless it is asked") {
  alone([&](Group& world) {
    auto const put_over = [&](char const* name, sl::Shape const& shape,
                              sl::ExportOptions const& options) {
      auto tensor = sl::ones<float>(world, sl::ReplicatedSpec{}, shape, {.name = name});
      sl::export_weights(world, out, tensor, options);
    };
    put(out / "config.json", R"({"theme": "dark"})");
    check_throws<sl::FileError>([&] { sl::merge(sl::TensorFiles{in}, out); },
                                {"config.json", "--overwrite"});
    sl::merge(sl::TensorFiles{in}, out, {.replaces_other_model = true});

    Snapshot const before = snapshot(out);
    check_throws<sl::FileError>([&] { put_over("v", {}, {}); },
                                {"'net.w', which this model lacks"});
    check_throws<sl::FileError>([&] { put_over("w", {2}, {}); }, {"'net.w' of shape"});
    check_throws<sl::FileError>(
        [&] { put_over("w", {}, {{{"config.json", R"({"model_type": "bert", "n_head": 4})"}}}); },
        {"n_head"});
    check_throws<sl::FileError>([&] { put_over("w", {}, {{{"tokenizer.json", "[]"}}}); },
                                {"another 'tokenizer.json'"});
    CHECK(snapshot(out) == before);

    put_over("w", {}, {});
    CHECK(fs::exists(out / "tokenizer.json"));
    put(out / "notes.txt", "mine");
    put_over("v", {}, {.replaces_other_model = true});
    Snapshot left = snapshot(out);
    left.erase(weights_file);
    CHECK(left == Snapshot{{"1_Pooling", "/"}, {"notes.txt", "mine"}});
  });
}

TEST_CASE_FIXTURE(PublishedModel, "weights never stay beside the files of other weights") {
  fs::path const bare = path() / "bare";
  put(bare / weights_file, file_with({scalar("net.w", 2)}));
  auto const merge_bare = [&] { sl::merge(sl::TensorFiles{bare}, out); };
  for (char const* const name : {"config.json", "adapter_model.safetensors", "tf_model.h5"}) {
    put(out / name, "{}");
    check_throws<sl::FileError>(merge_bare, {name});
    fs::remove(out / name);
  }
  sl::merge(sl::TensorFiles{in}, out);
  put(bare / "config.json", needed["config.json"]);
  check_throws<sl::FileError>(merge_bare, {"which this one lacks"});

  for (char const* const name : {"pytorch_model.bin", "wandb_config.json", "word2vec.model"})
    put(out / name, "x");
  sl::merge(sl::TensorFiles{bare}, out, {.replaces_other_model = true});
  CHECK((fs::exists(out / "wandb_config.json") && fs::exists(out / "word2vec.model")));
  CHECK_FALSE((fs::exists(out / "tokenizer.json") || fs::exists(out / "pytorch_model.bin")));

  put(out / "tokenizer.json", "the user's");
  for (int again = 0; again < 2; ++again) merge_bare();
  CHECK(snapshot(out)["tokenizer.json"] == "the user's");
  put(out / "config.json", R"({"model_type": "bert", "transformers_version": "5"})");
  check_throws<sl::FileError>(merge_bare, {"'tokenizer.json', which this one lacks"});

  put(out / "config.json", R"({"model_type": "bert", "hidden_act": "relu"})");
  put(bare / "config.json", R"({"model_type": "bert", "hidden_act": "gelu"})");
  check_throws<sl::FileError>(merge_bare, {"hidden_act"});
}

TEST_CASE_FIXTURE(PublishedModel, "an export of weights alone keeps the folder's config true") {
  alone([&](Group& world) {
    auto tensor = sl::ones<sl::bf16>(world, sl::ReplicatedSpec{}, {}, {.name = "w"});
    sl::export_weights(world, in, tensor);
  });
  CHECK(sl::read_model_files(in).files["config.json"].find(R"("bfloat16")") != std::string::npos);
}

TEST_CASE_FIXTURE(PublishedModel,
                  "a merge spares what its input links to, and renames counts with their tensors") {
  fs::create_directories(out);
  fs::create_symlink(in / weights_file, out / weights_file);
  check_throws<sl::UsageError>([&] { sl::merge(sl::TensorFiles{out}, in); },
                               {"overwrite what is merged"});

  put(in / weights_file, file_with({scalar("net.w", 1), scalar("adamw.updates.net.w", 3)}));
  auto const strip = [](std::string const& name) {
    return name.substr(name.starts_with("net.") ? 4 : 0);
  };
  sl::merge(sl::TensorFiles{in}, path() / "new", {.rename = strip});
  CHECK(sl::TensorFiles{path() / "new"}.find("adamw.updates.w") != nullptr);
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "ranks that are given other weights under one header are refused") {
  for (int const rank : {0, 1})
    put(path() / std::to_string(rank), file_with({scalar("tensor", static_cast<float>(rank))}));
  once_on_ranks(2, [&](Group& world) {
    auto tensor = sl::ones<float>(world, sl::ReplicatedSpec{}, {});
    check_throws<sl::MismatchError>(
        [&] { sl::load(world, path() / std::to_string(world.rank()), tensor); }, {"checksum"});
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a tensor of nine dimensions spoils only itself, and a header may have 100 MB") {
  sl::TensorFiles const files{
      put(path() / "deep",
          file_with({{"deep", "F32", "[1,1,1,1,1,1,1,1,1]", raw<float>({1})}, scalar("w", 2)}))};
  std::vector<float> one(1);
  files.read<float>("w", {0, 1}, one);
  CHECK(one[0] == 2);
  check_throws<sl::FileError>([&] { files.read<float>("deep", {0, 1}, one); },
                              {"'deep'", "limit of 8"});
  check_throws<sl::FileError>([&] { files.verify(); }, {"'deep'", "limit of 8"});

  std::string header = '{' + entry("w", "F32", "[]", 0, 4) + '}';
  header.resize(100'000'000, ' ');
  CHECK(sl::TensorFiles{put(path() / "padded", safetensors(header, raw<float>({1})))}
            .tensors()
            .size() == 1);
}

}  // namespace
}  // namespace test
