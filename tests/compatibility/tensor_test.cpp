#include "common.hpp"

namespace pin {
namespace {

using Chunked = sl::ShardedTensor<float, sl::ChunkSpec>;
using Boxes = std::vector<sl::Box>;

static_assert(std::is_same_v<Chunked, sl::ShardedTensor<float, sl::ChunkSpec, sl::Cpu, sl::Cpu>>);
static_assert(std::is_same_v<Chunked::Place, sl::Cpu> && std::is_same_v<Chunked::Value, float>);
static_assert(sl::is_sharded_tensor_v<Chunked const&> && !sl::is_sharded_tensor_v<Floats>);
static_assert(sl::ShardSource<Chunked> && !sl::ParameterSource<Chunked>);

/// A spec of the user's.
struct OnLastRank {
  static Boxes boxes(sl::Shape const& shape, int rank, int ranks) {
    return rank == ranks - 1 ? Boxes{sl::Box::whole(shape)} : Boxes{};
  }
};

Floats fetched(Chunked const& tensor) {
  Floats values(tensor.shape().numel());
  sl::fetch(tensor, sl::Box::whole(tensor.shape()), values);
  return values;
}

TEST_CASE("placements and specs") {
  static_assert(are_first(sl::DeviceKind::any, sl::DeviceKind::cpu, sl::DeviceKind::cuda));
  sl::ShardPlacement const placement{"rank:1/cuda:2"};
  CHECK(placement.rank == 1);
  CHECK(placement.device == sl::DeviceKind::cuda);
  CHECK(placement.index == 2);
  CHECK(sl::ShardPlacement::parse("b/cuda:2", Names{"a", "b"}) == placement);
  CHECK(sl::ShardPlacement{sl::to_string(placement)} == placement);
  CHECK(sl::ShardPlacement{1} != sl::ShardPlacement{});

  static_assert(sl::ShardingSpec<OnLastRank> && sl::ShardingSpec<sl::MeshSpec> &&
                !sl::ShardingSpec<int>);
  sl::Box const left{{0, 0}, {4, 3}};
  sl::Box const right{{0, 3}, {4, 2}};
  CHECK(sl::ChunkSpec{.dim = -1, .placements = {1, 0}}.boxes({4, 5}, 0, 2) == Boxes{right});
  sl::EnumerableSpec const listed{sl::ShardMetadata{.box = left, .placement = 1, .primary = true},
                                  {right, 0}};
  CHECK(listed.boxes({4, 5}, 1, 2) == Boxes{left});
  CHECK(listed.placements.size() == 2);
  CHECK(sl::ReplicatedSpec{}.boxes({4, 3}, 1, 2) == Boxes{left});
  CHECK(!sl::ReplicatedSpec{}.is_primary(1));
  sl::MeshSpec const mesh{.mesh = {2, 2}, .dims = {sl::MeshSpec::replicate, 1}};
  CHECK(mesh.boxes({4, 5}, 3, 4) == Boxes{right});
  CHECK(!mesh.is_primary(3));
}

TEST_CASE("init ops") {
  static_assert(sl::InitOp<Ramp> && sl::InitOp<sl::init::Empty> && !sl::InitOp<int>);
  sl::RandomKey const key{1, "key"};
  CHECK(sl::init::Zeros{}(key, 4) == 0);
  CHECK(sl::init::Ones{}(key, 4) == 1);
  CHECK(sl::init::Full{.value = 3}(key, 4) == 3);
  CHECK(sl::init::Uniform{.low = 1, .high = 3}(key, 4) == about(1 + 2 * key.uniform(4)));
  CHECK(sl::init::Normal{.mean = 1, .stddev = 3}(key, 4) == about(1 + 3 * key.normal(4)));
}

TEST_CASE("a sharded tensor") {
  on_ranks(2, [](World& world) {
    sl::TensorOptions const options{.name = "t", .seed = 5, .requires_grad = true, .shared = true};
    Chunked const tensor{world, {.dim = 0}, {3, 2}, Ramp{}, options};
    sl::Box const box = world.rank() == 0 ? sl::Box{{0, 0}, {2, 2}} : sl::Box{{2, 0}, {1, 2}};
    CHECK(tensor.name() == tensor.options().name);
    CHECK(tensor.spec().dim == 0);
    CHECK(tensor.group() == world);
    CHECK(tensor.boxes_of(world.rank()) == Boxes{box});
    sl::LocalShard<float> const& local = tensor.local_shards()[0];
    CHECK(local.box == box);
    CHECK(local.view[1] == (world.rank() == 0 ? 1 : 5));
    CHECK(tensor.share() != nullptr);
    tensor.begin_access(world.stream());
    CHECK(tensor.shards()[0].data == local.view.data());
    tensor.end_write(world.stream());

    sl::TensorMetadata const metadata{.name = "t",
                                      .shape = {3, 2},
                                      .dtype = sl::DType::float32,
                                      .memory = sl::Memory::host,
                                      .requires_grad = true,
                                      .shards = tensor.metadata().shards};
    std::ostringstream drawing;
    drawing << tensor;
    CHECK(drawing.str() == to_string(tensor));
    CHECK(drawing.str() == sl::to_string(metadata));
    CHECK(sl::EnumerableSpec{metadata.shards}.boxes({3, 2}, world.rank(), 2) == Boxes{box});

    Floats row(2);
    CHECK(sl::can_read_remote(tensor));
    world.barrier();
    sl::read_remote(tensor, {{1, 0}, {1, 2}}, row);
    CHECK(row == Floats{2, 3});
  });
}

TEST_CASE("creating and moving tensors") {
  on_ranks(2, [](World& world) {
    sl::ChunkSpec const rows;
    sl::TensorOptions const options{.name = "t", .seed = 5};
    sl::RandomKey const key{5, "t"};
    CHECK(fetched(sl::zeros<float>(world, rows, {2}, options)) == Floats{0, 0});
    CHECK(fetched(sl::ones<float, sl::Cpu>(world, rows, {2}, options)) == Floats{1, 1});
    CHECK(fetched(sl::full<float>(world, rows, {2}, 7, options)) == Floats{7, 7});
    CHECK(fetched(sl::rand<float>(world, rows, {2}, options))[1] == about(key.uniform(1)));
    CHECK(fetched(sl::randn<float>(world, rows, {2}, options))[1] == about(key.normal(1)));
    CHECK(fetched(sl::create<float>(world, rows, {2}, Ramp{3}, options)) == Floats{3, 4});

    sl::MoveOptions const moving{.staging_bytes = 1 << 16};
    Chunked tensor = sl::empty<float>(world, rows, {2, 2}, options);
    Floats all = world.rank() == 1 ? Floats{1, 2, 3, 4} : Floats{};
    sl::scatter(tensor, all, 1, moving);
    sl::reshard_in_place(tensor, sl::ChunkSpec{.dim = 1}, moving);
    CHECK(tensor.local_shards()[0].view[1] == (world.rank() == 0 ? 3 : 4));
    auto const on_last = sl::reshard(tensor, OnLastRank{}, moving);
    CHECK(on_last.local_shards().size() == world.rank());

    auto const own = std::make_shared<Floats>(2);
    Chunked adopted = Chunked::adopt(world, rows, {2, 2}, {*own}, options);
    adopted.keep_alive(own);
    sl::reshard_into(on_last, adopted, moving);
    CHECK(*own == (world.rank() == 0 ? Floats{1, 2} : Floats{3, 4}));

    sl::LocalShard<float> const shard{.view = {own->data(), {2}},
                                      .box = {{2 - 2 * world.rank()}, {2}}};
    sl::gather(sl::from_local_shards<float>(world, {4}, {shard}, options), all, 1, moving);
    CHECK(all == (world.rank() == 1 ? Floats{3, 4, 1, 2} : Floats{}));
  });
}

TEST_CASE("a model") {
  using enum sl::TensorRole;
  static_assert(are_first(trained, frozen, buffer, averaged_buffer));
  static_assert(!sl::to_string(frozen).empty());
  Model model;
  sl::TensorId const weight = model.add("h.weight", {2, 3}, sl::init::Normal{0, 1});
  sl::TensorId const mean =
      model.add_buffer("mean", {2}, Ramp{}, sl::BufferOptions{.averaged = true});
  CHECK(model.tie("head", weight) == sl::TensorId{.index = 0});
  model.mark("h", "Block");
  model.freeze(weight);

  sl::ModelInfo const& info = model;
  CHECK(weight < mean);
  CHECK(info.role_of(weight) == frozen);
  CHECK(info.role_of(mean) == averaged_buffer);
  CHECK(info.is_buffer(mean));
  CHECK(info.tensors()[1].name == "mean");
  CHECK(info[weight].aliases == Names{"head"});
  CHECK(info.find("head") == weight);
  CHECK(info.numel() == 8);
  sl::ModelInfo::Mark const mark{.prefix = "h", .kind = "Block"};
  CHECK(info.marks()[0].kind == mark.kind);
}

/// DLPack 1's struct, which an older dlpack.h lacks.
struct Versioned {
  struct {
    std::uint32_t major;
    std::uint32_t minor;
  } version;
  void* manager_ctx;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};

TEST_CASE("DLPack") {
  on_ranks(2, [](World& world) {
    Chunked const tensor{world, {}, {4}, Ramp{}};
    sl::DLPackTensor lent = sl::to_dlpack(tensor, 0);
    lent = sl::from_versioned_dlpack(sl::to_versioned_dlpack<Versioned>(std::move(lent)));
    sl::TensorView<float> const view = sl::view_of_dlpack<float, sl::Cpu>(lent->dl_tensor);
    CHECK(view.data() == tensor.local_shards()[0].view.data());

    sl::ChunkSpec const swapped{.placements = {1, 0}};
    DLManagedTensor* const given = sl::to_dlpack<sl::Cpu>(view, tensor.share()).release();
    CHECK(fetched(sl::from_dlpack<float>(world, swapped, {4}, {given}, {.name = "t"})) ==
          Floats{2, 3, 0, 1});
  });
}

}  // namespace
}  // namespace pin
