#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/train/trainer.hpp>

#include <numeric>

#include "checkpoint/fixtures.hpp"
#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test {
namespace {

/// A user's view. It shows the tensor `fused` as "q", "k" and "v", with 11, 1 and all other rows.
struct Unfused {
  sl::State state;
  std::string fused;

  [[nodiscard]] sl::Listing list(sl::ViewRequest const& request) const {
    sl::Listing listing = state.list(request);
    auto const found = std::ranges::find(listing.tensors, fused, &sl::ListedTensor::name);
    sl::ListedTensor const whole = std::move(*found);
    *found = whole.slice(0, {0, 11}, "q");
    listing.tensors.push_back(whole.slice(0, {11, 12}, "k"));
    listing.tensors.push_back(whole.slice(0, {12, whole.shape[0]}, "v"));
    return listing;
  }
};

/// A user's view that does anything to the first tensor.
struct Tampering {
  sl::State state;
  std::function<void(sl::ListedTensor&)> edit;

  [[nodiscard]] sl::Listing list(sl::ViewRequest const& request) const {
    sl::Listing listing = state.list(request);
    edit(listing.tensors.front());
    return listing;
  }
};

static_assert(sl::CheckpointView<Unfused> && sl::CheckpointView<sl::FullView> &&
              sl::CheckpointView<sl::ShardedView> && sl::CheckpointView<sl::LocalView>);
static_assert(!sl::CheckpointView<sl::Listing>);

template <class T>
std::vector<T> counting(Index first, Index count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  std::iota(values.begin(), values.end(), static_cast<T>(first));
  return values;
}

template <class T>
std::vector<T> stored_in(fs::path const& path, std::string const& name) {
  sl::TensorFiles const files{path};
  std::vector<T> values(static_cast<std::size_t>(files.at(name).shape.numel()));
  files.read<T>(name, {0, std::ssize(values)}, values);
  return values;
}

std::vector<std::string> names_in(fs::path const& path) {
  sl::TensorFiles const files{path};
  std::vector<std::string> names;
  for (sl::StoredTensor const& tensor : files.tensors()) names.push_back(tensor.name);
  return names;
}

sl::Selector only_named(std::string const& name) {
  return [name](sl::TensorInfo const& tensor) { return tensor.name == name; };
}

TEST_CASE_FIXTURE(ScratchFolder, "a user's view cuts a tensor of any layout, in both directions") {
  sl::Shape const shape{23, 5, 3};
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      RandomShapes random{static_cast<unsigned>(ranks)};
      for (int round = 0; round < 4; ++round) {
        auto const tensor =
            sl::create<Index>(world, random_spec(random, shape, ranks), shape, Position{});
        Unfused const view{tensor, "tensor"};
        sl::save(world, path() / "saved", round == 0 ? sl::FullView{view} : sl::State{view});
        sl::export_weights(world, path() / "exported", view);
        sl::StateDict const dict = sl::state_dict(world, sl::FullView{view});
        CHECK(download(world, dict.tensors.at("k").view<Index>()) == counting<Index>(165, 15));

        auto const blank = [&] {
          return sl::zeros<Index>(world, random_spec(random, shape, ranks), shape);
        };
        for (char const* const folder : {"saved", "exported"}) {
          CHECK(stored_in<Index>(path() / folder, "q") == counting<Index>(0, 165));
          CHECK(stored_in<Index>(path() / folder, "v") == counting<Index>(180, 165));
          auto const loaded = blank();
          sl::load(world, path() / folder, Unfused{loaded, "tensor"});
          check_holds_positions(loaded);
        }
        auto const copied = blank();
        sl::load_state_dict(world, dict, Unfused{copied, "tensor"});
        check_holds_positions(copied);
      }
    });
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "a user's view composes with the library's, over flat slices") {
  // The numbers up to 256 are exact in bf16, so the compute copy shows them too.
  fs::path const file = put(path() / "parts.safetensors",
                            file_with({{"q", "F32", "[11,9]", raw(counting<float>(-100, 99))},
                                       {"k", "F32", "[1,9]", raw(counting<float>(-1, 9))},
                                       {"v", "F32", "[19,9]", raw(counting<float>(8, 171))}}));
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      ToyEngine<ExactBf16> engine{world, {}, toy_model(1)};
      engine.fsdp.view() = {sl::ViewKind::local};
      Unfused const view{sl::selected(engine.fsdp, only_named("h.0.weight")), "h.0.weight"};
      sl::load(world, file, view);
      engine.forward(world.stream());
      CHECK(download(world, engine.saved.data() + engine.starts.back() - 279, 279) ==
            counting<float>(-100, 279));

      fs::path const folder = path() / "saved";
      sl::save(world, folder,
               sl::LocalView{sl::prefixed("a.", sl::cast_to(sl::DType::bfloat16, view))});
      CHECK(names_in(folder) == std::vector<std::string>{"a.k", "a.q", "a.v"});
      CHECK(sl::TensorFiles{folder}.at("a.v").dtype == sl::DType::bfloat16);
      CHECK(stored_in<float>(folder, "a.v") == counting<float>(8, 171));

      auto const names = [&](sl::State const& state) {
        std::string text;
        for (auto const& tensor : state.list({world}).tensors) text += tensor.name() + ' ';
        return text;
      };
      CHECK(names(sl::prefixed("a.", engine.fsdp)) == "a.root.flat_param a.h.0.flat_param ");
      CHECK(names(Unfused{sl::LocalView{engine.fsdp}, "h.0.flat_param"}) ==
            "root.flat_param q k v ");
      // A moment that a view has named by hand no longer follows its weight's name.
      Unfused const moments{sl::selected(engine.adamw, only_named("h.0.weight.exp_avg")),
                            "h.0.weight.exp_avg"};
      CHECK(names(sl::renamed(moments, [](auto& name) { return name; })) == "q k v ");
    });
  }
}

TEST_CASE_FIXTURE(ScratchFolder, "a user's view keeps the guards of its sources") {
  once_on_ranks(2, [&](Group& world) {
    auto const saving = [&](sl::State const& state) {
      return [&, state] { sl::save(world, path() / "refused", state); };
    };
    ToyEngine<ExactBf16> engine{world, {}, toy_model(1)};
    engine.forward(world.stream());
    engine.backward(0, world.stream());
    check_throws<sl::UsageError>(saving(Unfused{engine.fsdp, "embedding"}),
                                 {"`step` or `discard`"});
    sl::discard(engine.adamw, world.stream());

    std::vector<int> unequal(13, 0);
    unequal[11] = world.rank();
    sl::State const own = sl::replicated("own", unequal);
    check_throws<sl::MismatchError>(saving(Unfused{own, "own"}), {"different values of 'k'"});

    check_throws<sl::UsageError>(saving(sl::selected(engine.fsdp, only_named("misspelt"))),
                                 {"picks none", "'embedding'"});

    auto const tampered = [&](auto edit) { return saving(Tampering{engine.fsdp, edit}); };
    check_throws<sl::UsageError>(tampered([](auto& t) { t.origin = {}; }), {"'embedding'", "Copy"});
    check_throws<sl::UsageError>(tampered([](auto& t) { t.names.clear(); }), {"no name"});
    check_throws<sl::UsageError>(tampered([](auto& t) { t.stored_dtype = sl::DType::int8; }),
                                 {"'embedding'", "int8"});
    check_throws<sl::ShapeError>(tampered([](auto& t) { t.shape = {5, 67}; }), {"`slice`"});
    check_throws<sl::ShapeError>(tampered([](auto& t) { t = t.slice(0, {60, 68}, "x"); }),
                                 {"[67, 5]"});
    check_throws<sl::MismatchError>(
        tampered([&](auto& t) { t = t.slice(0, {world.rank(), world.rank() + 9}, "x"); }), {"'x'"});
    CHECK(fs::is_empty(path()));
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "a tensor that a load spoiled is sound only when all its rows are") {
  once_on_ranks(1, [&](Group& world) {
    auto const tensor = sl::create<Index>(world, sl::ChunkSpec{}, {40, 1000}, Position{});
    Unfused const view{tensor, "tensor"};
    for (char const* const name : {"sound", "damaged"}) sl::save(world, path() / name, view);
    fs::path const file = path() / "damaged/shard-00001-model-00001-of-00001.safetensors";
    std::string bytes = content_of(file);
    bytes.back() ^= 1;
    put(file, bytes);
    check_throws<sl::FileError>([&] { sl::load(world, path() / "damaged", view); },
                                {"partly loaded"});

    auto const use = [&] { sl::export_weights(world, path() / "export", view); };
    check_throws<sl::UsageError>(use, {"failed midway"});
    sl::load(world, path() / "sound",
             {sl::selected(view, only_named("q")), sl::selected(view, only_named("v"))},
             {.strict = false});
    check_throws<sl::UsageError>(use, {"failed midway"});
    sl::load(world, path() / "sound", view);
    use();
    check_holds_positions(tensor);
  });
}

TEST_CASE_FIXTURE(ScratchFolder, "a trainer keeps a user's view, under any view of its own") {
  once_on_ranks(3, [&](Group& world) {
    ToyEngine<ExactBf16> engine{world, {}, toy_model(1)};
    sl::Sampler sampler{8};
    sl::Trainer trainer{
        engine.fsdp,
        engine.adamw,
        sampler,
        {[](sl::Batch const&) { return sl::MicroBatch{}; }, [](sl::Batch const&) {}}};
    auto const table = sl::create<Index>(world, sl::ChunkSpec{}, {17, 2}, Position{});
    trainer.keep(Unfused{table, "tensor"});
    for (auto const kind : {sl::ViewKind::sharded, sl::ViewKind::local, sl::ViewKind::full}) {
      sl::save(world, path() / "run", trainer.state(kind));
      CHECK(stored_in<Index>(path() / "run", "k") == counting<Index>(22, 2));
      for (auto const& shard : table.local_shards())
        Place::zero(shard.view.data(), shard.view.span().size_bytes(), world.stream());
      trainer.load(path() / "run", kind);
      check_holds_positions(table);
    }
  });
}

TEST_CASE_FIXTURE(ScratchFolder,
                  "frozen tensors of their own dtype keep every bit through a cast") {
  // Any conversion would change these floats: they are signalling NaNs with payloads.
  auto const scales = raw(counting<std::uint32_t>(0x7f800001, 131));
  auto const codes = raw(counting<std::uint8_t>(0, 399));
  fs::path const base =
      put(path() / "base.safetensors",
          file_with({{"scales", "F32", "[131]", scales}, {"codes", "U8", "[21,19]", codes}}));
  sl::Model model;
  model.add_frozen<float>("scales", {131});
  model.add_frozen<std::byte>("codes", {21, 19});
  model.add("adapter", {5}, sl::init::Ones{});
  for (int const ranks : rank_counts()) {
    once_on_ranks(ranks, [&](Group& world) {
      sl::FullySharded<ExactBf16, Place> first{world, model, sl::wrap::None{}};
      sl::load(world, base, first, {.strict = false});
      for (auto const kind : {sl::ViewKind::sharded, sl::ViewKind::local, sl::ViewKind::full}) {
        sl::FullySharded<ExactBf16, Place> second{world, model, sl::wrap::None{}};
        sl::save(world, path() / "saved",
                 sl::in_view({kind}, sl::cast_to(sl::DType::float16, first)));
        sl::load(world, path() / "saved", sl::in_view({kind}, second));
        sl::export_weights(world, path() / "export", sl::cast_to(sl::DType::bfloat16, second));
        std::string const bytes = content_of(path() / "export" / weights_file);
        CHECK(bytes.ends_with(
            std::string{scales}.append(raw(std::vector(5, sl::bf16{1.0F}))).append(codes)));
      }
    });
  }
}

}  // namespace
}  // namespace test
