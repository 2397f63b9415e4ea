#include <fstream>
#include <numeric>

#include "interop/c_support.hpp"

namespace {

using test::CNet;
using test::fails;
using test::Owned;
using test::succeeds;
using Names = std::vector<std::string>;

std::string contents_of(std::filesystem::path const& file) {
  std::ifstream in{file};
  return {std::istreambuf_iterator<char>{in}, {}};
}

Names names_in(std::string const& path) {
  Owned<shardlib_files> files;
  shardlib_stored_tensor const* tensors = nullptr;
  std::size_t count = 0;
  succeeds(shardlib_files_open(path.c_str(), &files));
  succeeds(shardlib_files_tensors(files, &tensors, &count));
  Names names;
  for (auto const& tensor : std::span{tensors, count}) names.emplace_back(tensor.name);
  return names;
}

shardlib_fsdp_options seeded(std::uint64_t seed) {
  shardlib_fsdp_options options{};
  options.seed = seed;
  return options;
}

}  // namespace

TEST_CASE("C loads with drop, rename and strict off, and saves a subset") {
  test::ScratchFolder const scratch;
  std::string const whole = scratch.path() / "whole";
  std::string const part = scratch.path() / "part";
  test::once_on_ranks(3, [&](test::Group& world) {
    CNet<> const trained{world, seeded(1)};
    Owned<shardlib_optimizer> adamw;
    Owned<shardlib_state> const all{trained.state()};
    succeeds(shardlib_optimizer_create(trained.fsdp, nullptr, &adamw));
    succeeds(shardlib_state_add_optimizer(all, adamw));
    shardlib_file const note{"note.txt", "a\0b", 3};
    shardlib_save_options const saving{&note, 1, 0, {}};
    succeeds(shardlib_save_with(all, whole.c_str(), &saving, nullptr));
    CHECK(contents_of(whole + "/note.txt") == std::string{"a\0b", 3});

    CNet<> const evaluated{world, seeded(2)};
    Owned<shardlib_state> const weights{evaluated.state()};
    shardlib_load_options loading{};
    fails(shardlib_load_with(weights, whole.c_str(), &loading, nullptr, nullptr),
          SHARDLIB_ERROR_FILE, {"unexpected"});
    loading.drop = "*.exp_avg* adamw.*";
    succeeds(shardlib_load_with(weights, whole.c_str(), &loading, nullptr, nullptr));
    CHECK(evaluated.bytes() == trained.bytes());

    Owned<shardlib_state> subset;
    Owned<shardlib_state> prefixed;
    succeeds(shardlib_state_subset(weights, "h* !*.bias !h.0.*", &subset));
    succeeds(shardlib_state_prefixed(subset, "base.", &prefixed));
    subset.reset();
    succeeds(shardlib_save(prefixed, part.c_str(), nullptr));
    CHECK(names_in(part) == Names{"base.h.1.weight", "base.head"});

    succeeds(shardlib_state_subset(weights, "*.lora_*", &subset));
    fails(shardlib_save(subset, part.c_str(), nullptr), SHARDLIB_ERROR_USAGE, {});
    subset.reset();

    CNet<> const other{world, seeded(3)};
    Owned<shardlib_state> const others{other.state()};
    std::vector<float> const untouched = other.whole(1);
    shardlib_load_report report{};
    loading = {};
    loading.strict = SHARDLIB_OFF;
    loading.rename = [](void* /*context*/, char const* name) {
      return std::string_view{name} == "base.head" ? name : name + std::strlen("base.");
    };
    succeeds(shardlib_load_with(others, part.c_str(), &loading, nullptr, &report));
    CHECK(Names(report.missing, report.missing + report.missing_count) ==
          Names{"head", "h.0.weight", "h.1.bias"});
    CHECK(Names(report.unexpected, report.unexpected + report.unexpected_count) ==
          Names{"base.head"});
    CHECK(other.whole(2) == trained.whole(2));
    CHECK(other.whole(1) == untouched);

    loading.drop = world.rank() == 2 ? "" : nullptr;
    fails(shardlib_load_with(others, part.c_str(), &loading, nullptr, nullptr),
          SHARDLIB_ERROR_USAGE, {"`options.drop` has no pattern"});
    fails(shardlib_state_viewed(others, 3, &subset), SHARDLIB_ERROR_USAGE, {"shardlib_view 3"});
    fails(shardlib_state_add_state(others, others), SHARDLIB_ERROR_USAGE, {"itself"});
  });
}

TEST_CASE("C exports the bytes that C++ does, in a dtype and with side files") {
  test::ScratchFolder const scratch;
  auto const at = [&](char const* name) { return (scratch.path() / name).string(); };
  std::filesystem::create_directory(at("published"));
  std::ofstream{at("published/config.json")} << R"({"torch_dtype": "float32"})";
  std::ofstream{at("published/vocab.json")} << "old";
  test::once_on_ranks(2, [&](test::Group& world) {
    CNet<> const net{world};
    Owned<shardlib_state> const state{net.state()};
    Owned<shardlib_state> renamed;
    Owned<shardlib_state> cast;
    auto const without_head = [](void* /*context*/, char const* name) {
      return std::string_view{name} == "head" ? nullptr : name;
    };
    succeeds(shardlib_state_renamed(state, without_head, nullptr, &renamed));
    succeeds(shardlib_state_cast_to(renamed, SHARDLIB_BFLOAT16, &cast));
    std::string const published = at("published");
    shardlib_file const vocabulary{"vocab.json", "new", 3};
    shardlib_export_options const options{published.c_str(), &vocabulary, 1, 0, 0, 0, 0, {}};
    succeeds(shardlib_export_weights_with(cast, at("c").c_str(), &options, nullptr));

    sl::FullySharded<sl::FullPrecision, test::Place> model{world, test::net_model(),
                                                           test::net_wrap()};
    sl::export_weights(
        world, at("cpp"),
        sl::cast_to(sl::DType::bfloat16, sl::selected(model, sl::name_contains("h."))));
    CHECK(contents_of(at("c/model.safetensors")) == contents_of(at("cpp/model.safetensors")));
    CHECK(contents_of(at("c/config.json")).find("bfloat16") != std::string::npos);
    CHECK(contents_of(at("c/vocab.json")) == "new");

    Owned<shardlib_state> full;
    Owned<shardlib_files> files;
    std::vector<float> stored(67);
    succeeds(shardlib_state_viewed(state, SHARDLIB_FULL_VIEW, &full));
    succeeds(shardlib_save(full, at("full").c_str(), nullptr));
    succeeds(shardlib_files_open(at("full/model.safetensors").c_str(), &files));
    succeeds(shardlib_files_read(files, "h.1.bias", 0, 67, stored.data()));
    CHECK(stored == net.whole(3));
    fails(shardlib_files_read(files, "h.1.bias", 0, -1, stored.data()), SHARDLIB_ERROR_SHAPE,
          {"-1 elements"});
  });
}

TEST_CASE(
    "a C run folder keeps the last and the best, with integer buffers, a scaler and an average") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "run";
  test::once_on_ranks(2, [&](test::Group& world) {
    CNet<> const net{world};
    Owned<shardlib_ema> ema;
    Owned<shardlib_scaler> scaler;
    succeeds(shardlib_ema_create(net.fsdp, nullptr, &ema));
    succeeds(shardlib_scaler_create(net.group, nullptr, &scaler));

    std::int64_t const large = (std::int64_t{1} << 60) + 1;  // no float holds it
    auto const counts = test::upload(world, std::vector<std::int64_t>(3));
    std::array<std::uint8_t, 3> own{};
    std::int64_t length = 3;
    DLTensor const on_device{counts.data(),
                             sl::detail::dlpack_device<test::Place>(),
                             1,
                             {kDLInt, 64, 1},
                             &length,
                             nullptr,
                             0};
    DLTensor const on_host{own.data(), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &length, nullptr, 0};
    double loss = 0;
    Owned<shardlib_state> const state{net.state()};
    Owned<shardlib_state> rest;
    succeeds(shardlib_state_create(net.group, &rest));
    succeeds(shardlib_state_add_replicated(rest, "counts", &on_device));
    succeeds(shardlib_state_add_per_rank(rest, "own", &on_host));
    succeeds(shardlib_state_add_double(rest, "loss", &loss));
    succeeds(shardlib_state_add_ema(rest, ema));
    succeeds(shardlib_state_add_scaler(rest, scaler));
    succeeds(shardlib_state_add_state(state, rest));
    succeeds(shardlib_ema_update(ema, nullptr));
    succeeds(shardlib_ema_reset(ema, nullptr));
    rest.reset();
    ema.reset();
    scaler.reset();

    Owned<shardlib_run> run;
    shardlib_run_options const keeping{1, 0, "loss", {}};
    std::int64_t found = 0;
    fails(shardlib_run_create(net.group, folder.c_str(), &keeping,
                              world.rank() == 0 ? nullptr : &run),
          SHARDLIB_ERROR_USAGE, {"`run` is null"});
    succeeds(shardlib_run_create(net.group, folder.c_str(), &keeping, &run));
    succeeds(shardlib_run_newest(run, &found));
    CHECK(found == -1);
    for (std::int64_t step = 1; step <= 4; ++step) {
      loss = step == 2 ? 0.5 : 3;
      own.fill(static_cast<std::uint8_t>(10 * step + world.rank()));
      test::upload(world, counts.data(), std::vector<std::int64_t>(3, large + step));
      auto const save = step % 2 == 0 ? shardlib_run_save_in_background : shardlib_run_save;
      succeeds(save(run, step, state, nullptr, nullptr));
    }
    succeeds(shardlib_run_wait(run));
    succeeds(shardlib_run_newest(run, &found));
    CHECK((found == 4 && !std::filesystem::exists(folder + "/step-3")));
    char const* path = nullptr;
    succeeds(shardlib_run_best(run, &found));
    succeeds(shardlib_run_path_of(run, found, &path));
    succeeds(shardlib_load(state, path, nullptr));
    CHECK((found == 2 && loss == 0.5 && own[2] == 20 + world.rank()));
    CHECK(test::download(world, counts) == std::vector<std::int64_t>(3, large + 2));
    Names const names = names_in(path);
    for (char const* const name : {"head.ema", "loss_scaler.scale"})
      CHECK(std::ranges::count(names, name) == 1);
    fails(shardlib_run_save(run, 5, {}, nullptr, nullptr), SHARDLIB_ERROR_USAGE,
          {"shardlib_state is null"});
  });
}

TEST_CASE("C maps a model by every rule, in both directions") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "mapped";
  auto const add_rules = [](shardlib_state state) {
    std::array const thirds{"head.0", "head.1", "head.2"};
    std::array const both{"h.0.weight", "h.1.weight"};
    std::array const uneven{"{layer}.first", "{layer}.rest"};
    std::array<std::int64_t, 2> const sizes{7, SHARDLIB_EQUAL_SHARE};
    succeeds(shardlib_state_split(state, "head", 0, thirds.data(), nullptr, thirds.size()));
    succeeds(shardlib_state_stack(state, "head.{i}", 1, "heads"));
    succeeds(shardlib_state_unstack(state, "heads", 0, "head{i}"));
    succeeds(shardlib_state_transpose(state, "head0", 0, 1));
    succeeds(shardlib_state_pad(state, "h.0.weight", 1, 20));
    succeeds(shardlib_state_trim(state, "h.1.weight", 1, 20));
    succeeds(shardlib_state_join(state, both.data(), both.size(), 0, "weights"));
    succeeds(shardlib_state_rename(state, "h.{i}.bias", "b{i}.all"));
    succeeds(shardlib_state_split(state, "{layer}.all", 0, uneven.data(), sizes.data(), 2));
  };
  test::once_on_ranks(3, [&](test::Group& world) {
    CNet<> const first{world, seeded(1)};
    Owned<shardlib_state> const state{first.state()};
    add_rules(state);
    succeeds(shardlib_export_weights(state, folder.c_str(), nullptr));
    CHECK(names_in(folder) == Names{"b1.first", "b1.rest", "head0", "weights"});
    Owned<shardlib_files> files;
    succeeds(shardlib_files_open(folder.c_str(), &files));
    auto const stored = [&](char const* name, std::int64_t position) {
      float value = -1;
      succeeds(shardlib_files_read(files, name, position, 1, &value));
      return value;
    };
    CHECK(stored("head0", 4 * 3 + 2) == first.whole(0)[2 * 11 + 4]);
    CHECK(stored("weights", 19) == 0);
    CHECK(stored("weights", (7 + 2) * 20 + 3) == first.whole(2)[2 * 29 + 3]);
    CHECK(stored("b1.rest", 59) == first.whole(3)[66]);

    CNet<> const second{world, seeded(2)};
    Owned<shardlib_state> const other{second.state()};
    add_rules(other);
    succeeds(shardlib_load(other, folder.c_str(), nullptr));
    for (std::size_t id = 0; id < test::net_tensors.size(); ++id) {
      std::vector<float> expected = first.whole(id);
      for (std::size_t i = 0; id == 2 && i < expected.size(); ++i) {
        if (i % 29 >= 20) expected[i] = 0;
      }
      CHECK(second.whole(id) == expected);
    }

    fails(shardlib_state_join(other, nullptr, 2, 0, "x"), SHARDLIB_ERROR_USAGE, {"`parts`"});
    fails(shardlib_state_trim(other, nullptr, 0, 1), SHARDLIB_ERROR_USAGE, {"`name`"});
    succeeds(shardlib_state_trim(other, "weights", 0, 13));
    fails(shardlib_load(other, folder.c_str(), nullptr), SHARDLIB_ERROR_SHAPE, {"[12, 20]"});
  });
}

TEST_CASE("C exports block-scaled weights, in several files") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "scaled";
  test::once_on_ranks(2, [&](test::Group& world) {
    CNet<> const first{world, seeded(1)};
    Owned<shardlib_state> const state{first.state()};
    Owned<shardlib_state> scaled;
    fails(shardlib_state_block_scaled(state, "h.*", 0, 8, &scaled), SHARDLIB_ERROR_SHAPE,
          {"tiles"});
    succeeds(shardlib_state_block_scaled(state, "h.1.*", 4, 8, &scaled));
    shardlib_file const config{"config.json", "{}", 2};
    shardlib_export_options options{};
    options.files = &config;
    options.file_count = 1;
    options.max_file_bytes = 600;
    succeeds(shardlib_export_weights_with(scaled, folder.c_str(), &options, nullptr));
    CHECK(std::filesystem::exists(folder + "/model.safetensors.index.json"));
    CHECK(std::ranges::count(names_in(folder), "h.1.weight_scale_inv") == 1);

    CNet<> const second{world, seeded(2)};
    succeeds(shardlib_load(Owned<shardlib_state>{second.state()}, folder.c_str(), nullptr));
    CHECK(second.whole(1) == first.whole(1));
    std::vector<float> const exact = first.whole(2);
    std::vector<float> const rounded = second.whole(2);
    CHECK(rounded != exact);
    // E4M3 has three bits after the point.
    CHECK(std::ranges::equal(exact, rounded, [](float a, float b) {
      return std::abs(a - b) <= std::abs(a) / 16 + 1e-4F;
    }));
  });
}

TEST_CASE("C saves runs that it has cut itself, and loads them as boxes on other ranks") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "runs";
  std::array<std::int64_t, 2> const shape{5, 7};
  auto const shard_of = [&](char const* name, std::vector<float>& values) {
    shardlib_shard shard{};
    shard.name = name;
    shard.shape = shape.data();
    shard.ndim = 2;
    shard.count = std::ssize(values);
    shard.data = values.data();
    shard.primary = 1;
    return shard;
  };
  test::once_on_ranks(3, [&](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_state> state;
    succeeds(shardlib_state_create(group, &state));
    std::array<std::size_t, 4> const ends{0, 11, 11, 35};  // in mid-row, and rank 1 has nothing
    auto const rank = static_cast<std::size_t>(world.rank());
    std::vector<float> run(ends.at(rank + 1) - ends.at(rank));
    std::iota(run.begin(), run.end(), static_cast<float>(ends.at(rank)));
    shardlib_shard shard = shard_of("embed", run);
    shard.first = 36 - shard.count;
    fails(shardlib_state_add_shard(state, &shard, nullptr, 0), SHARDLIB_ERROR_SHAPE, {"'embed'"});
    shard.first = static_cast<std::int64_t>(ends.at(rank));
    fails(shardlib_state_add_shard(state, &shard, nullptr, 1), SHARDLIB_ERROR_USAGE, {"aliases"});
    char const* const alias = "head";
    std::int64_t step = 41;
    succeeds(shardlib_state_add_shard(state, &shard, &alias, 1));
    succeeds(shardlib_state_add_integer(state, "step", &step));
    succeeds(shardlib_save(state, folder.c_str(), nullptr));

    shard.name = "gap";
    shard.primary = rank == 0 ? 0 : 1;
    succeeds(shardlib_state_add_shard(state, &shard, nullptr, 0));
    fails(shardlib_save(state, folder.c_str(), nullptr), SHARDLIB_ERROR_SHAPE, {"'gap'", "24"});
  });

  CHECK(names_in(folder) == Names{"embed", "head"});
  Owned<shardlib_files> files;
  char const* const* names = nullptr;
  char const* const* texts = nullptr;
  std::size_t count = 0;
  succeeds(shardlib_files_open(folder.c_str(), &files));
  succeeds(shardlib_files_values(files, &names, &texts, &count));
  CHECK(Names(names, names + count) == Names{"step"});
  CHECK(Names(texts, texts + count) == Names{"41"});

  test::once_on_ranks(2, [&](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_state> state;
    succeeds(shardlib_state_create(group, &state));
    std::array<std::int64_t, 2> const offsets{0, world.rank() == 0 ? 0 : 3};
    std::array<std::int64_t, 2> const sizes{5, world.rank() == 0 ? 3 : 4};
    std::vector<float> expected;
    for (std::int64_t i = 0; i < sizes[0] * sizes[1]; ++i) {
      std::int64_t const row = i / sizes[1];
      expected.push_back(static_cast<float>(row * 7 + offsets[1] + i % sizes[1]));
    }
    std::vector<float> columns(expected.size());
    shardlib_shard shard = shard_of("head", columns);
    shard.offsets = offsets.data();
    shard.sizes = sizes.data();
    shardlib_load_options options{};
    options.drop = "embed step";
    succeeds(shardlib_state_add_shard(state, &shard, nullptr, 0));
    succeeds(shardlib_load_with(state, folder.c_str(), &options, nullptr, nullptr));
    CHECK(columns == expected);
  });
}
