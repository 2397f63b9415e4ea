#include "common.hpp"

namespace pin {
namespace {

using Fsdp = sl::FullySharded<sl::FullPrecision, sl::Cpu, sl::Cpu>;
using Mixed = sl::MixedPrecision<sl::bf16, sl::fp16, sl::Native>;

static_assert(std::is_same_v<Fsdp, sl::FullySharded<>>);
static_assert(std::is_base_of_v<sl::ShardedModel<float, sl::Cpu>, Fsdp> &&
              sl::ParameterSource<Fsdp>);
static_assert(std::is_same_v<Fsdp::Param, float> && std::is_same_v<Fsdp::Place, sl::Cpu>);
static_assert(std::is_same_v<Fsdp::Weights, sl::UnitView<float const>>);
static_assert(std::is_same_v<Fsdp::Gradients, sl::UnitView<float>>);
static_assert(std::is_same_v<sl::FullPrecision, sl::MixedPrecision<float>>);
static_assert(std::is_same_v<Mixed::Param, sl::bf16> && std::is_same_v<Mixed::Reduce, sl::fp16> &&
              std::is_same_v<Mixed::Algorithm, sl::Native>);
static_assert(are_first(sl::Strategy::full_shard, sl::Strategy::shard_grad_op,
                        sl::Strategy::no_shard, sl::Strategy::hybrid_shard));
static_assert(are_first(sl::BackwardPrefetch::before, sl::BackwardPrefetch::after,
                        sl::BackwardPrefetch::off));
static_assert(are_first(sl::Pass::forward, sl::Pass::backward));
static_assert(sl::to_string(sl::Strategy::no_shard) == "no_shard");
static_assert(sl::to_string(sl::BackwardPrefetch::after) == "after");

struct OneBlock {
  OneBlock() {
    model.mark("h", "Block");
    model.freeze(fixed);
  }

  Model model;
  sl::TensorId top = model.add("top", {2}, Ramp{});
  sl::TensorId weight = model.add("h.weight", {7, 10}, Ramp{});
  sl::TensorId bias = model.add("h.bias", {3}, Ramp{});
  sl::TensorId fixed = model.add("h.fixed", {2}, Ramp{});
  sl::TensorId count = model.add_buffer("count", {2}, Ramp{});
};

TEST_CASE("wrap policies and flat layouts") {
  OneBlock const net;
  sl::UnitSpec const block{.name = "h", .tensors = {net.weight, net.bias}, .depth = 0};
  static_assert(sl::WrapPolicy<sl::wrap::None> && !sl::WrapPolicy<int>);
  CHECK(sl::wrap::None{}.units(net.model).empty());
  CHECK(sl::wrap::ByKind{"Block", "Other"}.units(net.model).at(0).name == "h");
  CHECK(sl::wrap::ByKind{Names{"Block"}}.units(net.model).size() == 1);
  CHECK(sl::wrap::ByName{.prefixes = {"h"}}.units(net.model).at(0).tensors.size() == 3);
  CHECK(sl::wrap::Explicit{.list = {block}}.units(net.model).at(0).tensors == block.tensors);
  sl::wrap::BySize const by_size{
      .min_elements = 70, .containers = {}, .leaves = {}, .only = {"Block"}};
  CHECK(by_size.units(net.model).at(0).name == "h");

  // 70 elements take 128, and with 3 more that is two slices of 128.
  sl::FlatLayout const layout{net.model, block, 2};
  sl::FlatLayout::Entry const& bias = layout[net.bias];
  CHECK(layout.name() == "h");
  CHECK(layout.entries().size() == 2);
  CHECK(layout.slices() == 2);
  CHECK(layout.slice_size() == 128);
  CHECK(layout.size() == 256);
  CHECK(layout.slice(1) == sl::Range{128, 256});
  CHECK(layout.part(bias, 1) == sl::Range{0, 3});
  CHECK(layout.find(net.top) == nullptr);
  CHECK(bias.id == net.bias);
  CHECK(bias.info.name == "h.bias");
  CHECK(bias.range == sl::Range{128, 131});
}

TEST_CASE("a fully sharded model's options and storage") {
  on_ranks(2, [](World& world) {
    OneBlock const net;
    sl::RangeReader const tenfold = [](sl::TensorInfo const&, sl::Range range,
                                       std::span<float> values) {
      for (sl::Index i = range.begin; i < range.end; ++i)
        values[i - range.begin] = static_cast<float>(10 * i);
    };
    sl::ShardingOptions const options{.strategy = sl::Strategy::hybrid_shard,
                                      .shard_ranks = 2,
                                      .seed = 1,
                                      .initial_values = tenfold,
                                      .sync_module_states = true,
                                      .buffer_dtype = sl::DType::float32,
                                      .forward_prefetch = false,
                                      .backward_prefetch = sl::BackwardPrefetch::off,
                                      .limit_all_gathers = 1,
                                      .copying_gather = true,
                                      .overwrites_gradients = true,
                                      .gives_sums = true,
                                      .master_dtype = sl::DType::float32,
                                      .gradient_dtype = sl::DType::float32,
                                      .gather_codec = sl::BlockCodec::int8,
                                      .gradient_codec = sl::BlockCodec::none,
                                      .ranks_per_host = 0,
                                      .host_copy = false};
    sl::wrap::ByKind const wrap{"Block"};
    Fsdp fsdp{world, net.model, wrap, options};
    sl::Unit const block = fsdp.unit("h");
    CHECK(block == sl::Unit{.index = 1});
    CHECK(fsdp.unit_of(net.top) == fsdp.root());
    CHECK(fsdp.unit_count() == 2);
    CHECK(fsdp.shard_ranks() == 2);
    CHECK(fsdp.param_dtype() == sl::DType::float32);
    CHECK(fsdp.gives_sums());
    CHECK(fsdp.group() == world);
    CHECK(fsdp.buffer<float>(net.count)[1] == 10);
    CHECK(lists(fsdp.shards(), "h.fixed"));
    CHECK(lists(fsdp.flat_shards(), "h.flat_param"));
    CHECK(!fsdp.flat_layout().empty());
    CHECK(fsdp.view() == sl::ViewChoice{});

    sl::MemoryUse const use = fsdp.memory();
    CHECK(use.masters == (64 + 128) * sizeof(float));
    CHECK(use.offloaded == 0);
    CHECK(use.total() >= use.masters + use.compute_copies + use.gradients + use.gather_buffers +
                             use.gradient_buffers + use.model_buffers);
    CHECK(Fsdp::memory_needed(world, net.model, wrap, options).masters == use.masters);

    sl::FlatParamHandle<sl::Cpu> const& handle = fsdp.handle(block);
    CHECK(handle.layout().slice_size() == 128);
    CHECK(handle.shards()[world.rank()].data == handle.master_slice());
    CHECK(handle.parameters()[world.rank()].gradient == handle.gradient_slice());

    std::vector<std::uint8_t> codes(handle.layout().size());
    Floats scales(codes.size() / 64);
    fsdp.gather_codes_into(block, codes, scales, world.stream());
    CHECK(codes[63] == 127);
    CHECK(127 * scales[0] == about(630));
  });
}

TEST_CASE("the passes of a fully sharded model") {
  on_ranks(2, [](World& world) {
    OneBlock const net;
    sl::FullySharded fsdp{world, net.model, sl::wrap::ByKind{"Block"}};
    sl::Unit const block = fsdp.unit("h");
    auto const stream = world.stream();
    auto const check = [&](Fsdp::Weights weights) {
      CHECK(weights[net.weight][69] == 69);
      CHECK(weights.has(net.fixed));
      CHECK(weights.flat()[weights.layout()[net.bias].range.begin + 2] == 2);
    };
    fsdp.prefetch(block);
    fsdp.forward(block, stream, check);
    fsdp.purge();
    check(fsdp.acquire(block, sl::Pass::forward, stream));
    fsdp.release(block, stream);
    Floats flat(fsdp.gathered_size(block));
    check(fsdp.gather_into(block, flat, stream));
    {
      sl::Scope const gathered = fsdp.keep_gathered();
      if (world.rank() == 0) fsdp.forward(block, stream, check);
    }

    // Two micro-batches on each rank, of weights 3 and 1, with gradients and losses of 2 and 6.
    sl::Index const version = fsdp.gradient_version();
    float const first_loss = 2;
    float const second_loss = 6;
    {
      sl::Scope const local = fsdp.no_sync();
      fsdp.begin_backward_pass(sl::MicroBatch{.weight = 3, .loss = &first_loss}, stream);
      fsdp.recompute(block, stream, check);
      fsdp.backward(block, stream, [&](Fsdp::Weights /*weights*/, Fsdp::Gradients gradients) {
        gradients[net.weight][0] = 2;
        fsdp.mark_unused(net.bias, stream);
      });
    }
    fsdp.begin_backward_pass({1, &second_loss}, stream);
    fsdp.acquire_gradients(block, stream)[net.weight][0] = 6;
    fsdp.finish_backward(block, stream);
    CHECK(fsdp.has_pending_gradients());

    fsdp.begin_access(stream);
    CHECK(fsdp.gradient_version() != version);
    CHECK(fsdp.totals()->weight == 8);
    CHECK(fsdp.totals()->loss == 24);
    for (sl::Parameter const& each : fsdp.parameters()) {
      if (each.master.tensor->name != "h.weight" || world.rank() != 0) continue;
      CHECK(*static_cast<float*>(each.gradient) == 24);
      *static_cast<float*>(each.master.data) = -1;
    }
    fsdp.end_write(stream);
    fsdp.clear_gradients(stream);
    fsdp.begin_access(stream);
    fsdp.end_update(stream);
    CHECK(whole(world, fsdp, "h.weight")[0] == -1);
  });
}

TEST_CASE("idle ranks and frozen tensors") {
  on_ranks(2, [](World& world) {
    OneBlock const net;
    Fsdp fsdp{world, net.model, sl::wrap::None{}};
    sl::Sgd sgd{fsdp, {.lr = 1}};
    fsdp.set_frozen(sl::name_contains("bias"));
    world.rank() == 0 ? give_gradient(fsdp, 3) : fsdp.idle(sl::Pass::backward, world.stream());
    CHECK(sl::step(sgd, sl::NoClip{}).read().total_weight == 1);
    CHECK(whole(world, fsdp, "top") == Floats{-3, -2});
    CHECK(whole(world, fsdp, "h.bias") == Floats{0, 1, 2});
  });
}

}  // namespace
}  // namespace pin
