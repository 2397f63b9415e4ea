// The options that the manual shows: their names, their order, their choices and their defaults.

#include <chrono>
#include <vector>

#include "common.hpp"

namespace pin {
namespace {

using Numbers = std::vector<double>;
using sl::DType;

/// Naming them is the test.
template <auto... Choices>
constexpr bool exist = sizeof...(Choices) > 0;

static_assert(exist<DType::float32, DType::bfloat16, DType::float16, DType::float64, DType::int8,
                    DType::uint8, DType::int16, DType::uint16, DType::int32, DType::uint32,
                    DType::int64, DType::uint64, DType::boolean>);
static_assert(exist<sl::Memory::host, sl::Memory::pinned, sl::Memory::device>);
static_assert(exist<sl::RanksAs::threads, sl::RanksAs::processes>);
static_assert(exist<sl::ReduceOp::sum, sl::ReduceOp::max, sl::ReduceOp::min>);
static_assert(exist<sl::Strategy::full_shard, sl::Strategy::shard_grad_op, sl::Strategy::no_shard,
                    sl::Strategy::hybrid_shard>);
static_assert(
    exist<sl::BackwardPrefetch::before, sl::BackwardPrefetch::after, sl::BackwardPrefetch::off>);
static_assert(
    exist<sl::BlockCodec::none, sl::BlockCodec::int8, sl::BlockCodec::fp8, sl::BlockCodec::int4>);
static_assert(exist<sl::WrapKind::none, sl::WrapKind::by_size, sl::WrapKind::by_kind>);
static_assert(exist<sl::Norm::l1, sl::Norm::l2, sl::Norm::max>);
static_assert(exist<sl::ViewKind::sharded, sl::ViewKind::local, sl::ViewKind::full>);
static_assert(exist<sl::Pooling::sum, sl::Pooling::mean, sl::Pooling::none>);
static_assert(exist<sl::rows::Decay::none, sl::rows::Decay::l2, sl::rows::Decay::decoupled>);
static_assert(exist<sl::Remainder::keep, sl::Remainder::drop, sl::Remainder::run_on>);
static_assert(exist<sl::StopSignals::When::always, sl::StopSignals::When::while_training>);

// A designated initialiser depends on the order of the fields as well as on their names.
// clang-format off
static_assert(requires {
  sl::LaunchOptions{.ranks_as = {}, .timeout = {}, .zero_copy = {}, .chunk_bytes = {},
      .allocator = {}};
  sl::ConnectOptions{.timeout = {}, .force_mpi = {}, .check_calls = {}, .allocator = {}};
  sl::CustomOptions{.timeout = {}, .check_calls = {}, .allocator = {}};
  sl::Message{.peer = {}, .data = {}, .bytes = {}};
  sl::ReduceOptions{.op = {}, .accumulate = {}, .weights = {}, .label = {}};
  sl::MeshAxis{.name = {}, .size = {}};
  sl::TraceSummary{.seconds = {}, .exposed_seconds = {}, .slowest_rank = {}, .dropped_spans = {}};
  sl::TensorOptions{.name = {}, .seed = {}, .requires_grad = {}, .shared = {}};
  sl::MoveOptions{.staging_bytes = {}};
  sl::Box{.offsets = {}, .sizes = {}};
  sl::Range{.begin = {}, .end = {}};
  sl::ChunkSpec{.dim = {}, .placements = {}};
  sl::MeshSpec{.mesh = {}, .dims = {}};
  sl::LocalShard<float>{.view = {}, .box = {}};
  sl::TensorInfo{.name = {}, .shape = {}, .aliases = {}};
  sl::BufferOptions{.averaged = {}};
  sl::MicroBatch{.weight = {}, .loss = {}};
  sl::wrap::BySize{.min_elements = {}, .containers = {}, .leaves = {}, .only = {}};
  sl::wrap::ByName{.prefixes = {}};
  sl::wrap::Explicit{.list = {}};
  sl::UnitSpec{.name = {}, .tensors = {}, .depth = {}};
  sl::ShardingOptions{.strategy = {}, .shard_ranks = {}, .seed = {}, .initial_values = {},
      .sync_module_states = {}, .buffer_dtype = {}, .forward_prefetch = {}, .backward_prefetch = {},
      .limit_all_gathers = {}, .copying_gather = {}, .overwrites_gradients = {}, .gives_sums = {},
      .master_dtype = {}, .gradient_dtype = {}, .gather_codec = {}, .gradient_codec = {},
      .ranks_per_host = {}, .host_copy = {}};
  sl::ShardingConfig{.use = {}, .param_dtype = {}, .reduce_dtype = {}, .cpu_offload = {},
      .wrap = {}, .block_classes = {}, .min_num_params = {}, .options = {}};
  sl::ParameterList<>::Holding{.box = {}, .part = {}, .primary = {}};
  sl::AdamWOptions{.lr = {}, .beta1 = {}, .beta2 = {}, .eps = {}, .weight_decay = {}, .groups = {},
      .only = {}, .state_dtype = {}};
  sl::SgdOptions{.lr = {}, .momentum = {}, .weight_decay = {}, .nesterov = {}, .groups = {},
      .only = {}, .state_dtype = {}};
  sl::MuonOptions{.lr = {}, .momentum = {}, .weight_decay = {}, .nesterov = {}, .iterations = {},
      .matches_adamw = {}, .groups = {}, .only = {}, .state_dtype = {}};
  sl::ParameterGroup{.select = {}, .lr = {}, .weight_decay = {}};
  sl::WarmupCosine{.warmup_steps = {}, .total_steps = {}, .min_lr = {}};
  sl::ClipOptions{.max_norm = {}, .kind = {}, .error_if_nonfinite = {}};
  sl::Clip<sl::L1>{.max_norm = {}, .error_if_nonfinite = {}};
  sl::LogNorm<sl::Max>{.error_if_nonfinite = {}};
  sl::LossScalerOptions{.initial_scale = {}, .growth_factor = {}, .backoff_factor = {},
      .growth_interval = {}};
  sl::EmaOptions{.decay = {}, .unbiased = {}, .every = {}, .offload_to_host = {}};
  sl::BestStateOptions{.dtype = {}, .higher_is_better = {}};
  sl::SaveOptions{.files = {}, .staging_bytes = {}};
  sl::LoadOptions{.strict = {}, .rename = {}, .drop = {}, .verify_first = {}, .staging_bytes = {}};
  sl::LoadReport{.missing = {}, .unexpected = {}};
  sl::KeepOptions{.last = {}, .best_by = {}, .higher_is_better = {}};
  sl::FullOptions{.rank0_only = {}, .offload_to_host = {}};
  sl::ExportOptions{.files = {}, .aliases = {}, .staging_bytes = {}};
  sl::OpenOptions{.every_file = {}};
  sl::MergeOptions{.rename = {}, .dtype = {}, .progress = {}, .staging_bytes = {}};
  sl::Table{.name = {}, .rows = {}, .width = {}, .dtype = {}, .pooling = {}, .features = {},
      .init = {}, .constraints = {}};
  sl::TableConstraints{.shardings = {}, .ids_per_bag = {}, .min_partition = {}, .is_weighted = {},
      .optimizer = {}, .batch_sizes = {}, .homes = {}, .cache_rows = {}};
  sl::StateSize{.per_element = {}, .per_row = {}};
  sl::TableOptions{.capacity = {}, .seed = {}};
  sl::MaybeShardOptions{.plan = {}, .planner = {}, .tables = {}};
  sl::PlannerOptions{.ranks = {}, .ranks_per_host = {}, .micro_batch = {}, .accumulation = {},
      .on_gpu = {}, .memory_bytes = {}, .reservation = {}, .dense_bytes = {}, .forward = {},
      .backward = {}, .bandwidths = {}, .host_memory_bytes = {}, .offloaded_bytes = {},
      .disk_bytes = {}};
  sl::Bandwidths{.device_memory = {}, .host_memory = {}, .within_host = {}, .between_hosts = {}};
  sl::TablePlan{.table = {}, .sharding = {}, .ranks = {}, .column_blocks = {}, .home = {},
      .cache_rows = {}};
  sl::RankLoad{.table_bytes = {}, .lookup_bytes = {}, .cost_ms = {}, .home_bytes = {}};
  sl::RowCodec{.wire = {}, .scale = {}};
  sl::KeyedJagged{.keys = {}, .lengths = {}, .ids = {}, .weights = {}, .offsets = {}};
  sl::SparseOptions{.lr = {}, .weight_decay = {}, .only = {}, .in_backward = {}, .groups = {}};
  sl::DenseOptions{.lr = {}, .weight_decay = {}, .groups = {}, .only = {}, .state_dtype = {}};
  sl::UpdateRates{.lr = {}, .weight_decay = {}, .update = {}};
  sl::rules::AdamW{.beta1 = {}, .beta2 = {}, .eps = {}};
  sl::rules::Sgd{.momentum = {}, .nesterov = {}};
  sl::rules::Muon{.momentum = {}, .nesterov = {}, .iterations = {}, .matches_adamw = {}};
  sl::rows::RowwiseAdagrad{.eps = {}, .decay = {}};
  sl::rows::Adam{.beta1 = {}, .beta2 = {}, .eps = {}};
  sl::RowRates{.lr = {}, .weight_decay = {}, .update = {}};
  sl::TrainerOptions{.accumulation = {}, .global_batch = {}, .no_sync = {}, .use_amp = {},
      .loss_scaler = {}, .clip = {}, .lr = {}, .weight_decay = {}, .state_dtype = {},
      .use_warmup_cosine = {}, .warmup_steps = {}, .total_steps = {}, .min_lr = {}, .schedule = {},
      .ema = {}, .stop_signals = {}};
  sl::Batch{.samples = {}, .step = {}, .number = {}, .loss_scale = {}};
  sl::SamplerOptions{.micro_batch = {}, .shuffle = {}, .seed = {}, .remainder = {}};
  sl::CheckpointOptions{.every = {}, .at_end = {}, .keep_last = {}, .keep_best = {}, .view = {},
      .in_background = {}, .saving = {}};
  sl::EarlyStoppingOptions{.patience = {}, .min_delta = {}};
});
// clang-format on

TEST_CASE("the defaults of groups and models") {
  sl::LaunchOptions const launch;
  CHECK((launch.ranks_as == sl::RanksAs::threads && launch.zero_copy));
  CHECK(launch.timeout == std::chrono::minutes{10});
  CHECK(sl::ConnectOptions{}.timeout == launch.timeout);
  CHECK(sl::CustomOptions{}.timeout == launch.timeout);
  CHECK(sl::TensorOptions{}.name == "tensor");
  CHECK(sl::MoveOptions{}.staging_bytes == 64 << 20);
  sl::ShardingOptions const model;
  CHECK((model.strategy == sl::Strategy::full_shard && model.limit_all_gathers == 2));
  CHECK((model.forward_prefetch && !model.overwrites_gradients && !model.gives_sums));
  CHECK(sl::wrap::BySize{}.containers == Names{"ModuleList", "ModuleDict"});
  CHECK(sl::wrap::BySize{}.leaves == Names{"MultiheadAttention"});
}

TEST_CASE("the defaults of optimizers") {
  sl::AdamWOptions const adamw;
  sl::SgdOptions const sgd;
  sl::MuonOptions const muon;
  sl::LossScalerOptions const scaler;
  sl::EmaOptions const ema;
  sl::rows::Adam const adam;
  CHECK(Numbers{adamw.lr, adamw.beta1, adamw.beta2, adamw.eps, adamw.weight_decay} ==
        Numbers{1e-3, 0.9, 0.999, 1e-8, 1e-2});
  CHECK(Numbers{sgd.lr, sgd.momentum, sgd.weight_decay} == Numbers{1e-3, 0, 0});
  CHECK(Numbers{muon.lr, muon.momentum, muon.weight_decay} == Numbers{1e-3, 0.95, 0.1});
  CHECK((muon.nesterov && muon.iterations == 5 && !muon.matches_adamw && !sgd.nesterov));
  CHECK(Floats{scaler.initial_scale, scaler.growth_factor, scaler.backoff_factor} ==
        Floats{65536, 2, 0.5});
  CHECK((ema.decay == 0.999 && ema.unbiased && ema.every == 1));
  CHECK(Numbers{sl::SparseOptions{}.lr, sl::SparseOptions{}.weight_decay} == Numbers{0.01, 0});
  CHECK(Numbers{adam.beta1, adam.beta2, adam.eps} == Numbers{0.9, 0.999, 1e-8});
  CHECK(Numbers{sl::rows::RowwiseAdagrad{}.eps, sl::rows::Adagrad{}.eps} == Numbers{1e-8, 1e-10});
}

TEST_CASE("the defaults of checkpoints, tables and the trainer") {
  CHECK((sl::LoadOptions{}.strict && !sl::ExportOptions{}.aliases && sl::KeepOptions{}.last == 0));
  CHECK(sl::SaveOptions{}.staging_bytes == 4 << 20);
  CHECK(sl::TableOptions{}.capacity == 1 << 24);
  CHECK(sl::TableConstraints{}.min_partition == 128);
  sl::TrainerOptions const trainer;
  CHECK(Numbers{trainer.lr, trainer.weight_decay, trainer.clip.max_norm} == Numbers{3e-4, 0, 0});
  sl::CheckpointOptions const saves;
  CHECK((saves.every == 1000 && saves.at_end && saves.keep_last == 5 && saves.keep_best));
  sl::SamplerOptions const sampler;
  CHECK((sampler.micro_batch == 1 && sampler.shuffle && sampler.remainder == sl::Remainder::keep));
}

}  // namespace
}  // namespace pin
