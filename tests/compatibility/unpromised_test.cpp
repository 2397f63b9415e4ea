// The only checks of some behaviour that the manual does not show. They promise nothing, so change
// them with the library.

#include <array>
#include <cmath>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common.hpp"

namespace pin {
namespace {

TEST_CASE("a scope ends once") {
  int ends = 0;
  {
    sl::Scope first{[&] { ++ends; }};
    sl::Scope const second{std::move(first)};
  }
  CHECK(ends == 1);
}

struct CountingAllocator : sl::Allocator {
  void* allocate(std::size_t bytes, sl::NativeStream stream) override {
    held += bytes;
    return sl::Cpu::default_allocator()->allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, sl::NativeStream stream) noexcept override {
    held -= bytes;
    sl::Cpu::default_allocator()->deallocate(data, bytes, stream);
  }
  std::size_t held = 0;
};

TEST_CASE("a buffer's memory goes back to its allocator after its last alias") {
  auto const allocator = std::make_shared<CountingAllocator>();
  sl::Buffer<float> buffer{4, {}, allocator};
  sl::Buffer<float> alias{buffer.share(), 3};
  CHECK(alias.data() == buffer.data());
  CHECK(alias.size() == 3);
  buffer = {};
  CHECK(allocator->held >= 16);
  alias = {};
  CHECK(allocator->held == 0);
}

struct Celsius {
  float degrees;
};

}  // namespace
}  // namespace pin

template <>
struct shardlib::DTypeTraits<pin::Celsius> {
  static constexpr DType dtype = DType::float32;
};

namespace pin {
namespace {

TEST_CASE("a type of the user's travels as the dtype that it names") {
  on_ranks(2, [](World& world) {
    std::vector<Celsius> values{{static_cast<float>(world.rank())}};
    world.broadcast(values, 1, world.stream());
    CHECK(values[0].degrees == 1);
  });
}

TEST_CASE("a model knows the role of each tensor") {
  using enum sl::TensorRole;
  Model model;
  sl::TensorId const weight = model.add("h.weight", {2, 3}, sl::init::Normal{0, 1});
  sl::TensorId const mean =
      model.add_buffer("mean", {2}, Ramp{}, sl::BufferOptions{.averaged = true});
  CHECK(model.tie("head", weight) == sl::TensorId{.index = 0});
  model.mark("h", "Block");
  model.freeze(weight);

  sl::ModelInfo const& info = model;
  CHECK(info.role_of(weight) == frozen);
  CHECK(info.role_of(mean) == averaged_buffer);
  CHECK(info.is_buffer(mean));
  CHECK(info.tensors()[1].name == "mean");
  CHECK(info[weight].aliases == Names{"head"});
  CHECK(info.find("head") == weight);
  CHECK(info.numel() == 8);
  CHECK(info.marks()[0].kind == "Block");
}

TEST_CASE("a sampler is asked for a place, and leaves an epoch early") {
  sl::Sampler sampler{7, {.micro_batch = 2, .shuffle = false}};
  CHECK(sampler.steps_until(2, 4) == 4);
  CHECK(sampler.begin_step(4, 2) == 1);
  CHECK(sampler.batch(0, 1)[1] == 3);
  CHECK(sampler.position() == 4);
  CHECK(sampler.sample_at(0, 5) == 5);
  sampler.next_epoch();
  CHECK(sampler.epoch() == 1);
  CHECK(!sl::Sampler{std::nullopt}.samples());
}

TEST_CASE("an outside optimizer reads a model's sums, and writes its masters") {
  on_ranks(2, [](World& world) {
    Model model;
    model.add("w", {2}, Ramp{});
    sl::FullySharded<> fsdp{world, model, sl::wrap::None{}};
    auto const stream = world.stream();
    sl::Index const version = fsdp.gradient_version();
    // Two micro-batches on each rank, of weights 3 and 1, with gradients and losses of 2 and 6.
    std::array const losses{2.0F, 6.0F};
    for (float const& loss : losses) {
      fsdp.begin_backward_pass({.weight = 6 / loss, .loss = &loss}, stream);
      give_gradient(fsdp, loss);
    }
    CHECK(fsdp.has_pending_gradients());

    fsdp.begin_access(stream);
    CHECK(fsdp.gradient_version() != version);
    CHECK(fsdp.totals()->weight == 8);
    CHECK(fsdp.totals()->loss == 24);
    if (world.rank() == 0) {
      sl::Parameter const& parameter = fsdp.parameters()[0];
      CHECK(*static_cast<float*>(parameter.gradient) == 24);
      CHECK(parameter.gradient == fsdp.handle(fsdp.root()).gradient_slice());
      *static_cast<float*>(parameter.master.data) = -1;
    }
    fsdp.end_write(stream);
    fsdp.clear_gradients(stream);
    fsdp.begin_access(stream);
    fsdp.end_update(stream);
    CHECK(!fsdp.has_pending_gradients());
    CHECK(whole(world, fsdp, "w")[0] == -1);
  });
}

TEST_CASE("an outside optimizer reads the sums of tables") {
  on_ranks(2, [](World& world) {
    sl::ShardedTables<> tables = ones_and_twos(world);
    sl::DenseTables dense{tables};
    sl::Lookup lookup{tables};
    auto const stream = world.stream();
    sl::Index const version = dense.gradient_version();
    static_cast<void>(lookup.forward({Names{"users", "items"}, Indices{1, 1}, Indices{0, 2}}));
    tables.begin_backward_pass({.weight = 2}, 1, stream);
    lookup.gradients()["items"][0][1] = 1;
    lookup.backward();
    CHECK(dense.has_pending_gradients());
    CHECK(dense.gradient_version() != version);

    tables.begin_access(stream);
    dense.begin_access(stream);
    CHECK(tables.totals()->weight == 4);
    CHECK(dense.totals()->weight == 4);
    if (world.rank() == 1) CHECK(static_cast<float*>(dense.parameters().back().gradient)[5] == 4);
    dense.end_update(stream);
    dense.clear_gradients(stream);
    tables.end_update(stream);
    tables.clear_gradients(stream);
    CHECK(!tables.has_pending_gradients());
  });
}

/// A parameter source of the user's: one element on each rank.
struct OwnSource {
  using Place = sl::Cpu;

  explicit OwnSource(World const& on) : world{on} {
    sl::Shard const shard{.tensor = &info,
                          .box = sl::Box::whole({2}),
                          .part = {on.rank(), on.rank() + 1},
                          .data = &value};
    parameter = {.master = shard, .gradient = &gradient};
  }

  [[nodiscard]] std::span<sl::Shard const> shards() const { return {&parameter.master, 1}; }
  [[nodiscard]] std::span<sl::Parameter const> parameters() const { return {&parameter, 1}; }
  [[nodiscard]] sl::Totals const* totals() const { return &sums; }
  [[nodiscard]] World const& group() const { return world; }
  void begin_access(Place::StreamRef /*stream*/) {}
  void end_write(Place::StreamRef /*stream*/) {}
  void end_update(Place::StreamRef /*stream*/) {}
  void clear_gradients(Place::StreamRef /*stream*/) { gradient = 0; }

  World world;
  sl::TensorInfo info{"own", {2}};
  sl::Totals sums{.weight = 1, .loss = 0};
  sl::Parameter parameter;
  float value = 1;
  float gradient = 4;
};

TEST_CASE("a parameter source of the user's is measured and updated") {
  on_ranks(2, [](World& world) {
    OwnSource own{world};
    sl::Sgd sgd{own, {.lr = 1}};
    CHECK(sl::step(sgd, sl::NoClip{}).read().grad_norm == about(std::sqrt(32)));
    CHECK(own.value == -3);
    CHECK(own.gradient == 0);
  });
}

}  // namespace
}  // namespace pin
