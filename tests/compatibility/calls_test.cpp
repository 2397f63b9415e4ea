// The calls that the manual shows, and that the suite of their own folder runs. Here they are only
// spelt, which instantiates no body.

#include <cstdint>
#include <memory>
#include <ostream>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "common.hpp"

namespace pin {
namespace {

using Chunked = sl::ShardedTensor<float, sl::ChunkSpec>;
using Stream = sl::Cpu::StreamRef;

static_assert(SHARDLIB_VERSION >= 1000);
static_assert(SHARDLIB_VERSION / 1000000 == SHARDLIB_VERSION_MAJOR);
static_assert(SHARDLIB_VERSION / 1000 % 1000 == SHARDLIB_VERSION_MINOR);
static_assert(SHARDLIB_VERSION % 1000 == SHARDLIB_VERSION_PATCH);
static_assert(std::is_same_v<shardlib::Index, std::int64_t>);

// concepts.md and errors.md
static_assert(sl::Placement<sl::Cpu> && sl::ShardingSpec<sl::MeshSpec> &&
              sl::InitOp<sl::init::Empty> && sl::WrapPolicy<sl::wrap::None> &&
              sl::ReductionAlgorithm<sl::Native, World> && sl::ClipPolicy<sl::ClipOptions> &&
              sl::RateSchedule<sl::ConstantRate> && sl::RowRule<sl::rows::Sgd>);
static_assert(!sl::Placement<int> && !sl::ShardingSpec<int> && !sl::InitOp<int> &&
              !sl::WrapPolicy<int> && !sl::ClipPolicy<int> && !sl::RateSchedule<int> &&
              !sl::RowRule<int>);

// extending.md
static_assert(sl::OptimizerRule<sl::rules::Muon> && sl::ElementRule<sl::rules::AdamW> &&
              sl::MatrixRule<sl::rules::Muon> && sl::GradientClipper<sl::NoClip>);
static_assert(!sl::OptimizerRule<int> && !sl::ElementRule<sl::rows::RowwiseAdagrad> &&
              !sl::MatrixRule<sl::rules::Sgd> && !sl::GradientClipper<int>);

template <class... Thrown>
constexpr bool are_errors = (std::is_base_of_v<sl::Error, Thrown> && ...);

static_assert(are_errors<sl::UsageError, sl::ShapeError, sl::FileError, sl::OutOfMemoryError,
                         sl::NumericError, sl::MismatchError, sl::TimeoutError, sl::RankError,
                         sl::TransportError, sl::DeviceError, sl::SystemError>);
static_assert(std::is_base_of_v<std::runtime_error, sl::Error>);
static_assert(requires(sl::Shape shape, sl::TensorView<float> view) {
  sl::printable("text");
  shape.ndim() + shape.numel() + shape[0];
  view.data() + view.size();
  view.shape();
  view.span();
});

// launching.md, collectives.md and tracing.md
static_assert(requires(World world, Floats data, Indices counts, Stream stream, sl::Mesh<> mesh,
                       sl::Trace trace, sl::Exchange exchange, void (*body)(World&)) {
  sl::launch(2, sl::LaunchOptions{}, body);
  sl::custom_group(0, 2, exchange, sl::CustomOptions{});
  sl::with_threads(world, 2);
  world.allocate<float>(4).data();
  world.all_gather(data, data, stream);
  world.reduce_scatter(data, data, {}, stream);
  world.all_reduce<sl::Ordered>(data, data, {}, stream);
  world.all_to_all(data, data, stream);
  world.all_to_all(data, counts, data, counts, stream);
  world.broadcast(data, 0, stream);
  world.send(data, 0, stream);
  world.receive(data, 0, stream);
  world.barrier();
  world.synchronize(stream);
  world.split(0, 0).has_value();
  world.host().all_gather("what", 1);
  world.host().all_gather_lists("what", counts);
  world.host().broadcast("what", "text", 0);
  world.host().agree("what", "text");
  world.host().together("what", std::declval<void (&)()>());
  mesh.along("a").rank() + mesh.slice("a").size() + mesh.coordinate("a");
  sl::Trace{world, "path", 1000};
  trace.span("name", stream);
  to_string(trace.finish());
});

// sharded_tensor.md, and DLPack in frameworks.md
static_assert(requires(World world, Chunked tensor, sl::ChunkSpec spec, sl::Box box, Floats data,
                       sl::TensorOptions options, sl::MoveOptions moving, std::ostream& out,
                       DLManagedTensor* given) {
  sl::EnumerableSpec{{box, "rank:0/cpu"}, {box, 1}};
  sl::MeshSpec{{2, 2}, {sl::MeshSpec::replicate, 1}};
  sl::ReplicatedSpec{}.is_primary(0);
  sl::ShardPlacement::parse("b/cpu", Names{"a", "b"});
  sl::empty<float>(world, spec, {2}, options);
  sl::zeros<float, sl::Cpu>(world, spec, {2}, options);
  sl::ones<float>(world, spec, {2}, options);
  sl::full<float>(world, spec, {2}, 7, options);
  sl::rand<float>(world, spec, {2}, options);
  sl::randn<float>(world, spec, {2}, options);
  sl::create<float>(world, spec, {2}, Ramp{}, options);
  sl::from_local_shards<float>(world, {2}, {tensor.local_shards()[0]}, options);
  Chunked::adopt(world, spec, {2}, {data}, options);
  out << tensor;
  tensor.metadata().shards[0].box;
  sl::gather(tensor, data, 0, moving);
  sl::scatter(tensor, data, 0, moving);
  sl::reshard(tensor, spec, moving);
  sl::reshard_in_place(tensor, spec, moving);
  sl::reshard_into(tensor, tensor, moving);
  sl::fetch(tensor, sl::Box::whole({2}), data);
  sl::read_remote(tensor, box, data);
  sl::can_read_remote(tensor);
  sl::to_dlpack(tensor, 0).release();
  sl::to_dlpack<sl::Cpu>(tensor.local_shards()[0].view, std::shared_ptr<void>{});
  sl::from_dlpack<float>(world, spec, {2}, {given});
  sl::view_of_dlpack<float>(given->dl_tensor);
});

// engine.md, savings.md and pytorch_fsdp.md
static_assert(
    std::is_same_v<sl::FullySharded<>, sl::FullySharded<sl::FullPrecision, sl::Cpu, sl::Cpu>>);
static_assert(std::is_base_of_v<sl::ShardedModel<float, sl::Cpu>, sl::FullySharded<>>);
static_assert(requires(World world, Model model, sl::FullySharded<> fsdp, sl::TensorId id,
                       sl::Unit unit, Stream stream, Floats data, std::span<std::uint8_t> codes,
                       sl::ShardingConfig config) {
  sl::MixedPrecision<sl::bf16, sl::fp16, sl::Native>{};
  sl::wrap::ByKind{"Block", "Other"};
  sl::FullySharded<>::memory_needed(world, model, sl::wrap::None{}, {}).total();
  sl::make_sharded<float>(world, model, config);
  config.is_sharding();
  fsdp.memory().total();
  fsdp.unit_of(id) == fsdp.unit("h");
  fsdp.prefetch(unit);
  fsdp.acquire(unit, sl::Pass::forward, stream)[id].data();
  fsdp.release(unit, stream);
  fsdp.acquire_gradients(unit, stream)[id].data();
  fsdp.finish_backward(unit, stream);
  fsdp.recompute(unit, stream, std::declval<void (&)(sl::FullySharded<>::Weights)>());
  fsdp.mark_unused(id, stream);
  fsdp.idle(sl::Pass::backward, stream);
  fsdp.set_frozen(sl::Selector{});
  fsdp.buffer<float>(id);
  fsdp.no_sync();
  fsdp.keep_gathered();
  fsdp.purge();
  fsdp.gather_codes_into(unit, codes, data, stream);
  fsdp.gathered_size(unit);
  fsdp.handle(unit).layout()[id].range;
  fsdp.shards()[0].part;
});

// optimizers.md, checkpoints.md and embeddings.md
static_assert(requires(World world, sl::FullySharded<> fsdp, sl::AdamW<> adamw,
                       sl::ParameterList<> list, float* data, sl::State state, sl::StateDict dict,
                       sl::RunFolder run, fs::path path, Floats array, sl::Tables tables,
                       sl::EmbeddingPlan plan) {
  sl::AdamW{fsdp, sl::AdamWOptions{}, sl::WarmupCosine{}};
  adamw.limit_overflows(3);
  adamw.state_bytes();
  list.add("name", {1}, data, data, {});
  sl::Clipper{std::tie(list, fsdp), sl::Clip<sl::L2>{1}}(world.stream()).read();
  sl::dense_optimizer(fsdp);
  state.add(sl::renamed(sl::replicated("name", array, sl::Memory::host), {}));
  sl::save({world, world.stream()}, path, sl::ShardedView{state}, {});
  sl::state_dict(world, sl::FullView({.rank0_only = true}, state)).tensors.at("w").box;
  sl::load_state_dict(world, dict, state, {.strict = false}).missing;
  sl::FullScope{sl::FullOptions{}, fsdp, adamw};
  sl::check_export_folder(world, path);
  sl::export_weights(world, path, state, {});
  sl::RunFolder{world, path, {.last = 2}};
  run.save(1, state);
  run.save_in_background(1, state);
  run.is_done();
  run.wait();
  run.path_of(*run.newest());
  sl::StateSize::of<sl::rows::Adam>();
  sl::to_string(sl::plan_tables(tables, {}));
  sl::plan_tables(world, tables, {}).loads;
  sl::estimate_loads(tables, plan, {});
});

}  // namespace
}  // namespace pin
