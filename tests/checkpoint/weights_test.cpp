#include <shardlib/checkpoint/disk/export_folder.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/tensor/create.hpp>

#include <sys/resource.h>

#include <numeric>
#include <optional>

#include "checkpoint/fixtures.hpp"
#include "support/harness.hpp"

namespace test {
namespace {

using Sharded = sl::FullySharded<sl::MixedPrecision<sl::bf16, float>, Place>;
using Name = std::optional<std::string>;
constexpr std::size_t seven_floats = 7 * sizeof(float);

std::vector<float> counting(std::size_t count, float first = 0) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

/// Uneven, scalar, empty and tied tensors, all ones.
Sharded make_model(Group const& group, sl::Strategy strategy = sl::Strategy::full_shard) {
  sl::Model model;
  model.tie("head", model.add("wte", {50, 5}, sl::init::Ones{}));
  model.add("h.bias", {1, 17}, sl::init::Ones{});
  model.add("h.empty", {0, 8}, sl::init::Ones{});
  model.add("h.scale", {}, sl::init::Ones{});
  model.mark("h", "Block");
  return {group, model, sl::wrap::ByKind{"Block"}, {.strategy = strategy}};
}

/// In the order of an export.
std::vector<Item> model_items() {
  return {{"h.bias", "F32", "[1,17]", raw(counting(17, 0.1F))},
          {"h.empty", "F32", "[0,8]", ""},
          scalar("h.scale", 3),
          {"wte", "F32", "[50,5]", raw(counting(250))}};
}

std::string model_file_and(Item const& extra) {
  auto items = model_items();
  items.push_back(extra);
  return file_with(items);
}

/// Whether the engine sees `values` as the embedding.
bool computes_with(Sharded& model, std::vector<float> const& values) {
  std::vector<sl::bf16> seen;
  model.forward(Sharded::root(), model.group().stream(), [&](Sharded::Weights parameters) {
    seen = download(model.group(), parameters[sl::TensorId{0}]);
  });
  return std::equal(seen.begin(), seen.end(), values.begin(), values.end());
}

void meet(Group const& group) {
  group.host().together("a test", [] {});
}

auto ones(Group const& group, std::string const& name = "a") {
  return sl::ones<float>(group, sl::ChunkSpec{}, {100, 3}, {.name = name});
}

/// A folder with an older export in two files, and a file of the user's.
struct OldExport : ScratchFolder {
  OldExport() {
    put(path() / "1.safetensors", file_with({scalar("x", 1)}));
    put(path() / "2.safetensors", file_with({scalar("y", 2)}));
    put(path() / index_file, index_with(R"("x":"1.safetensors","y":"2.safetensors")"));
    put(path() / "config.json", "old");
    put(path() / "mine.safetensors", "mine");
    before = snapshot(path());
  }

  Snapshot before;
  sl::ExportOptions options{.files = {{"config.json", "new"}, {"vocab.txt", ""}},
                            .replaces_other_model = true};
};

TEST_CASE_FIXTURE(ScratchFolder, "a load reaches the engine, and every sharding exports the same") {
  sl::TensorFiles const files{put(path() / "in.safetensors", file_with(model_items()))};
  std::string data;
  for (Item const& item : model_items()) data += item.data;
  fs::path const out = path() / "new/parents/";
  on_each_rank_count([&](Group& group) {
    for (auto const strategy : {sl::Strategy::full_shard, sl::Strategy::no_shard}) {
      Sharded model = make_model(group, strategy);
      CHECK(computes_with(model, std::vector(250, 1.0F)));
      sl::load(group, files, model, {.staging_bytes = seven_floats});
      CHECK(computes_with(model, counting(250)));
      std::string const previous = content_of(out / weights_file);
      sl::export_weights(group, out, model, {.staging_bytes = seven_floats});
      std::string const exported = content_of(out / weights_file);
      CHECK(exported.ends_with(data));
      CHECK((previous.empty() || exported == previous));
    }
  });
  CHECK(snapshot(out).size() == 1);
  CHECK(sl::TensorFiles{out}.at("h.empty").shape == sl::Shape{0, 8});
}

TEST_CASE_FIXTURE(ScratchFolder, "column shards load and export on another stream, and cast") {
  put(path() / "in" / weights_file, file_with({{"a", "F32", "[4,5]", raw(counting(20))}}));
  on_ranks(3, [&](Group& group) {
    Place::Stream const stream;
    auto tensor = sl::zeros<sl::fp16>(group, sl::ChunkSpec{.dim = 1}, {4, 5}, {.name = "a"});
    sl::load({group, stream}, path() / "in", tensor);
    sl::export_weights({group, stream}, path(), sl::cast_to(sl::DType::float32, tensor));
    CHECK(content_of(path() / weights_file).ends_with(raw(counting(20))));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a file that does not fit is refused before any write") {
  auto items = model_items();
  items[3].shape = "[5,50]";
  sl::TensorFiles const transposed{put(path() / "shape", file_with(items))};
  items[3] = {"wte", "I32", "[50,5]", items[3].data};
  sl::TensorFiles const integers{put(path() / "dtype", file_with(items))};
  items[0].name = "h.bais";
  sl::TensorFiles const misspelt{put(path() / "names", file_with(items))};
  auto head = counting(250);
  head[249] = 0;
  sl::TensorFiles const untied{
      put(path() / "tied", model_file_and({"head", "F32", "[50,5]", raw(head)}))};
  sl::TensorFiles const sound{put(path() / "sound", file_with(model_items()))};
  sl::TensorFiles const cut{put(path() / "cut", file_with(model_items()))};
  fs::resize_file(cut.path(), fs::file_size(cut.path()) - 1);
  on_ranks(3, [&](Group& group) {
    Sharded model = make_model(group);
    auto const load = [&](sl::TensorFiles const& files) {
      return [&] { sl::load(group, files, model); };
    };
    check_throws<sl::ShapeError>(load(transposed), {"'wte'", "[5, 50]", "[50, 5]"});
    check_throws<sl::FileError>(load(integers), {"'wte'", "I32"});
    check_throws<sl::FileError>(load(misspelt), {"missing 'h.bias'", "unexpected 'h.bais'"});
    check_throws<sl::FileError>(load(untied), {"'head' and 'wte'", "element 249"});
    check_throws<sl::FileError>(load(group.rank() == 1 ? cut : sound), {"rank 1", "cut short"});
    for (sl::Shard const& shard : model.shards()) {
      auto const held = download(group, static_cast<float const*>(shard.data), shard.part.size());
      CHECK(held == std::vector(held.size(), 1.0F));
    }
    load(sound)();
    CHECK(computes_with(model, counting(250)));
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "names are mapped and dropped, and any tied name will do") {
  auto items = model_items();
  items[3].name = "head";
  items.push_back({"mask", "F8_E5M2", "[1]", "m"});
  for (Item& item : items) item.name.insert(0, "net.");
  put(path() / weights_file, file_with(items));
  auto const strip = [](std::string const& name) {
    return name == "net.mask" ? Name{} : name.substr(4);
  };
  auto const prefix = [](std::string const& name) {
    return name == "h.scale" ? Name{} : '_' + name;
  };
  once_on_ranks(2, [&](Group& group) {
    Sharded model = make_model(group);
    sl::load(group, sl::TensorFiles{path()}, model, {.rename = strip});
    sl::export_weights(group, path(), sl::cast_to(sl::DType::bfloat16, model),
                       {.aliases = true, .replaces_other_model = true});
    sl::TensorFiles const both{path()};
    CHECK(both.at("head").dtype == sl::DType::bfloat16);
    Sharded fresh = make_model(group);
    sl::load(group, both, fresh);
    CHECK(computes_with(fresh, counting(250)));
    sl::export_weights(group, path(), sl::renamed(model, prefix), {.replaces_other_model = true});
  });
  sl::TensorFiles const renamed{path()};
  CHECK(renamed.tensors().size() == 3);
  CHECK(renamed.find("_wte") != nullptr);
}

TEST_CASE_FIXTURE(OldExport, "an export replaces the old one and leftovers, and nothing else") {
  put(path() / ".shardlib-export.saving-1/new" / weights_file, "half");
  fs::permissions(path() / "config.json", fs::perms::owner_read);
  ScratchFolder const elsewhere;
  fs::create_directory_symlink(path(), elsewhere.path() / "link");
  fs::create_symlink(put(elsewhere.path() / "blob", "shared"), path() / "vocab.txt");
  once_on_ranks(2, [&](Group& group) {
    auto tensor = ones(group);
    fs::path const folder = group.rank() == 0 ? elsewhere.path() / "link" : path() / ".";
    sl::export_weights(group, folder, tensor, options);
  });
  Snapshot after = snapshot(path());
  CHECK(after.erase(weights_file) == 1);
  CHECK(after == Snapshot{{"config.json", "new"}, {"mine.safetensors", "mine"}, {"vocab.txt", ""}});
  CHECK(content_of(elsewhere.path() / "blob") == "shared");
  CHECK(fs::status(path() / "config.json").permissions() == fs::perms::owner_read);
}

TEST_CASE_FIXTURE(OldExport, "a failed export leaves the folder as it was") {
  ScratchFolder const elsewhere;
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  on_ranks(3, [&](Group& group) {
    bool const is_odd = group.rank() == 2;
    auto tensor = ones(group);
    auto const to = [&](fs::path const& folder, sl::ExportOptions const& chosen) {
      return
          [&group, &tensor, folder, chosen] { sl::export_weights(group, folder, tensor, chosen); };
    };
    check_throws<sl::FileError>(to(is_odd ? elsewhere.path() : path(), options),
                                {"rank 2", "same folder"});
    check_throws<sl::FileError>(to(is_odd ? path() : path() / "a/b", options), {"same folder"});
    auto const as = [&](sl::Rename const& rename) {
      return [&, rename] { sl::export_weights(group, path(), sl::renamed(tensor, rename)); };
    };
    auto const throwing = [&](std::string const& name) -> Name {
      return is_odd ? throw std::runtime_error{"no such name"} : name;
    };
    check_throws<sl::RankError>(as(throwing), {"rank 2", "no such name"});
    check_throws<sl::MismatchError>(to(path(), is_odd ? options : sl::ExportOptions{}), {"config"});
    auto const differing = [&](std::string const& name) { return is_odd ? "b" : name; };
    check_throws<sl::MismatchError>(as(differing), {"'a'", "'b'"});
    for (char const* const name : {"../x", "", ".", weights_file, index_file}) {
      check_throws<sl::UsageError>(to(path(), {.files = {{name, "x"}}}), {"side file"});
    }
    for (char const* const name : {"__metadata__", "\xff"}) {
      check_throws<sl::UsageError>(as([&](auto&) { return name; }), {sl::printable(name)});
    }
    check_throws<sl::UsageError>([&] { sl::cast_to(sl::DType::int8, tensor); }, {"int8"});

    rlimit const low{1000, usual.rlim_max};
    if (group.rank() == 0) ::setrlimit(RLIMIT_FSIZE, &low);
    meet(group);
    check_throws<sl::FileError>(to(path(), options), {"file size limit", "1000 bytes"});
    ::setrlimit(RLIMIT_FSIZE, &usual);
    CHECK(snapshot(path()) == before);
  });
  CHECK(fs::is_empty(elsewhere.path()));
}

TEST_CASE_FIXTURE(OldExport, "a commit that fails midway is undone, and exports do not overlap") {
  using sl::detail::ExportFolder;
  {
    ExportFolder folder{path()};
    check_throws<sl::FileError>([&] { ExportFolder const second{path()}; }, {"another export"});
    for (auto const& [name, content] : options.files) folder.add_side_file(name, content);
    check_throws<sl::FileError>([&] { folder.commit(); }, {"cannot replace", weights_file});
  }
  CHECK(snapshot(path()) == before);
}

TEST_CASE_FIXTURE(ScratchFolder, "an index can have only weight files of its folder removed") {
  fs::path const folder = path() / "model";
  put(path() / "outside/a.safetensors", "kept");
  put(folder / "notes.txt", "kept");
  fs::create_directory_symlink("../outside", folder / "link");
  put(folder / index_file,
      index_with(R"("a":"link/a.safetensors","b":"notes.txt","c":"./model.safetensors")"));
  once_on_ranks(1, [&](Group& group) {
    auto tensor = ones(group);
    sl::export_weights(group, folder, tensor, {.replaces_other_model = true});
  });
  CHECK(sl::TensorFiles{folder}.tensors().size() == 1);
  CHECK(content_of(folder / "notes.txt") == "kept");
  CHECK(content_of(path() / "outside/a.safetensors") == "kept");
}

TEST_CASE_FIXTURE(ScratchFolder, "an export from a group that lacks some shards is refused") {
  once_on_ranks(2, [&](Group& group) {
    auto tensor = ones(group);
    auto const alone = group.split(group.rank());
    check_throws<sl::ShapeError>([&] { sl::export_weights(*alone, path(), tensor); },
                                 {"'a'", "150", "300"});
  });
  CHECK(fs::is_empty(path()));
}

TEST_CASE_FIXTURE(OldExport, "a folder can be checked beforehand, which leaves no trace") {
  fs::create_directories(path() / "blocked" / weights_file);
  before = snapshot(path());
  on_ranks(2, [&](Group& group) {
    auto const check = [&](fs::path const& folder) {
      return [&group, folder] { sl::check_export_folder(group, folder); };
    };
    check(path())();
    check(path() / "a/b")();
    check_throws<sl::FileError>(check(path() / "config.json"), {"config.json", "Not a directory"});
    check_throws<sl::FileError>(check(path() / "blocked"), {weights_file, "is a folder"});
    check_throws<sl::FileError>(check(path() / std::to_string(group.rank())), {"same folder"});
    check_throws<sl::UsageError>(check(""), {"empty"});
    CHECK(snapshot(path()) == before);
  });
}

}  // namespace
}  // namespace test
