#include "common.hpp"

namespace pin {
namespace {

static_assert(are_first(sl::ViewKind::sharded, sl::ViewKind::local, sl::ViewKind::full));

/// Six numbers that count up from `first`.
sl::ShardedTensor<float, sl::ChunkSpec> six(World const& world, float first) {
  return {world, {}, {3, 2}, Ramp{first}, {.name = "w"}};
}

std::optional<std::string> without_old(std::string const& name) {
  return name.starts_with("old.") ? name.substr(4) : name;
}

TEST_CASE("saving, loading and reading files") {
  Scratch const scratch;
  on_ranks(2, [&](World& world) {
    auto tensor = six(world, 1);
    sl::Index step = 9;
    Floats same{7, 8};
    Indices own{world.rank()};
    sl::State state{sl::prefixed("old.", sl::cast_to(sl::DType::bfloat16, tensor)),
                    sl::value("step", step)};
    state.add({sl::replicated("same", same, sl::Memory::host),
               sl::per_rank("own", own, sl::Memory::host)});
    sl::save(
        world, scratch / "saved", sl::ShardedView{state},
        sl::SaveOptions{.files = sl::SideFiles{{"config.json", "{}"}}, .staging_bytes = 1 << 16});

    step = own[0] = -1;
    same[1] = 0;
    sl::load({world, world.stream()}, scratch / "saved", state);
    CHECK(step == 9);
    CHECK(same[1] == 8);
    CHECK(own[0] == world.rank());

    auto other = six(world, 100);
    std::string absent;
    sl::LoadOptions const options{
        .strict = false,
        .rename = sl::Rename{without_old},
        .drop = [](std::string const& name) { return name == "own" || name == "step"; },
        .verify_first = true,
        .staging_bytes = 1 << 16};
    sl::LoadReport const report = sl::load(world, sl::TensorFiles{scratch / "saved"},
                                           {other, sl::value("absent", absent)}, options);
    CHECK(report.missing == Names{"absent"});
    CHECK(report.unexpected == Names{"same"});
    CHECK(whole(world, other, "w") == Floats{1, 2, 3, 4, 5, 6});

    sl::check_export_folder(world, scratch / "exported");
    sl::export_weights(
        world, scratch / "exported", sl::renamed(sl::prefixed("old.", other), without_old),
        sl::ExportOptions{
            .files = {{"config.json", "{}"}}, .aliases = true, .staging_bytes = 1 << 16});
  });

  sl::TensorFiles const files{scratch / "saved", sl::OpenOptions{.every_file = false}};
  sl::Values const& values = files.values();
  CHECK(values.at("step") == "9");
  CHECK(files.path() == scratch / "saved");
  CHECK(files.tensors().size() == 3);
  CHECK(files.saving_ranks() == 2);
  CHECK(files.file_count() == 2);
  CHECK(files.find("w") == nullptr);
  CHECK(files.at("own").per_rank);
  sl::StoredTensor const& stored = files.at("old.w");
  CHECK(stored.name == "old.w");
  CHECK(stored.shape == stored.format_shape);
  CHECK(stored.dtype == sl::DType::bfloat16);
  CHECK(stored.format_dtype == "BF16");
  bool has_ended = false;
  sl::ProgressCallback const progress = [&](std::uint64_t done, std::uint64_t total) {
    has_ended = done == total;
  };
  files.verify_headers();
  files.verify(progress);
  CHECK(has_ended);

  sl::merge(files, scratch / "merged",
            sl::MergeOptions{.rename = without_old,
                             .dtype = sl::DType::float32,
                             .progress = progress,
                             .staging_bytes = 1 << 16});
  for (char const* const folder : {"merged", "exported"}) {
    Floats part(2);
    sl::TensorFiles{scratch / folder / "model.safetensors"}.read<float>("w", {3, 5}, part);
    CHECK(part == Floats{4, 5});
    CHECK(fs::exists(scratch / folder / "config.json"));
  }
}

TEST_CASE("views and state dicts") {
  on_ranks(2, [](World& world) {
    Model model;
    model.add("w", {3, 2}, Ramp{1});
    sl::FullySharded<> fsdp{world, model, sl::wrap::None{}};
    CHECK(sl::state_dict(world, sl::State{}).tensors.empty());
    CHECK(sl::state_dict(world, sl::LocalView{fsdp}).tensors.contains("root.flat_param"));
    sl::FullOptions const on_first{.rank0_only = true, .offload_to_host = true};
    {
      sl::FullScope const scope{on_first, fsdp};
      CHECK(fsdp.view() == sl::ViewChoice{.kind = sl::ViewKind::full,
                                          .rank0_only = true,
                                          .offload_to_host = true});
    }
    double rate = 0.5;
    sl::StateDict const dict =
        sl::state_dict(world, sl::FullView(on_first, {fsdp, sl::value("rate", rate)}));
    CHECK(dict.values.at("rate") == "0.5");
    CHECK(dict.tensors.contains("w") == (world.rank() == 0));
    if (world.rank() == 0) {
      sl::StateDict::Tensor const& tensor = dict.tensors.at("w");
      CHECK(tensor.box == sl::Box::whole(tensor.shape));
      CHECK(tensor.dtype == sl::DType::float32);
      CHECK(tensor.memory == sl::Memory::host);
      CHECK(tensor.view<float>().data() == tensor.data.get());
    }
    auto other = six(world, 100);
    CHECK(sl::load_state_dict(world, dict, other, {.strict = false}).unexpected == Names{"rate"});
    CHECK(whole(world, other, "w") == Floats{1, 2, 3, 4, 5, 6});
  });
}

TEST_CASE("background saves and run folders") {
  Scratch const scratch;
  on_ranks(2, [&](World& world) {
    double score = 5;
    sl::State const state = sl::value("score", score);
    bool was_told = false;
    sl::BackgroundSaver saver{world};
    saver.save(scratch / "alone", state, {}, [&] { was_told = true; });
    saver.wait();
    CHECK(saver.is_done());
    CHECK(was_told == (world.rank() == 0));

    sl::RunFolder run{world, scratch / "run",
                      sl::KeepOptions{.last = 1, .best_by = "score", .higher_is_better = true}};
    run.save(1, state, {});
    score = 4;
    run.save(2, state);
    run.save_in_background(3, state, {});
    run.wait();
    CHECK(run.is_done());
    CHECK(run.newest() == 3);
    CHECK(run.best() == 1);
    CHECK(run.path_of(2) == scratch / "run/step-2");
    CHECK(!fs::exists(run.path_of(2)));
  });
}

}  // namespace
}  // namespace pin
