#include <charconv>
#include <map>
#include <sstream>

#include "common/flags.hpp"
#include "lm/app/mesh_flags.hpp"
#include "lm/app/sharding_flags.hpp"
#include "plan/request.hpp"

namespace plan {
namespace {

constexpr char const* trainer_group = "A run of train_llama, whose activations are then counted";

/// Such as "1000000x64,5000x128".
sl::Tables tables_from(std::string const& list) {
  sl::Tables tables;
  std::istringstream items{list};
  for (std::string item; std::getline(items, item, ',');) {
    sl::Table table{"table " + std::to_string(tables.all().size() + 1), 0, 0};
    char const* const end = item.data() + item.size();
    char const* const cross = std::from_chars(item.data(), end, table.rows).ptr;
    // A number that is missing or too large leaves its zero.
    if (cross == end || *cross != 'x' || std::from_chars(cross + 1, end, table.width).ptr != end ||
        table.rows == 0 || table.width == 0) {
      throw sl::UsageError("--tables has '", item,
                           "'. Give ROWSxWIDTH, such as 1000000x64, with commas between tables.");
    }
    tables.add(table);
  }
  return tables;
}

/// The sizes in "data=4" and "tensor=2", by the axis's name.
std::map<std::string, int> axes_from(std::vector<std::string> const& items) {
  std::map<std::string, int> sizes;
  for (std::string const& item : items) {
    std::string const axis = item.substr(0, item.find('='));
    char const* const end = item.data() + item.size();
    int size = 0;
    if (!sl::detail::matches_any(axis, "pipeline data expert tensor") || axis == item ||
        std::from_chars(item.data() + axis.size() + 1, end, size).ptr != end || size < 1 ||
        size > max_ranks || !sizes.emplace(axis, size).second) {
      throw sl::UsageError("--mesh has '", item, "'. Give the axes pipeline, data, expert and ",
                           "tensor at most once each, with 1 to ", max_ranks,
                           " ranks, as in data=4,tensor=2.");
    }
  }
  return sizes;
}

class CommandLine : examples::Flags {
 public:
  CommandLine()
      : Flags{"Estimates the memory, traffic and time of each way to shard a model, under AdamW."} {
    declare_model();
    declare_cluster();
    declare_mesh();
    declare_run();
    sharding_.declare(*this);
  }

  std::optional<Request> parse(int argc, char const* const* argv) {
    if (!read(argc, argv)) return std::nullopt;
    settle_choice();
    settle_axes();
    settle_ranks();
    request_.shapes = read_shapes(model_);
    request_.tables = tables_from(tables_);
    require_mesh();
    settle_batches();
    settle_memory();
    return std::move(request_);
  }

 private:
  void declare_model() {
    begin_group("Model");
    path("--model", model_, "PATH",
         "A safetensors folder or file; a GPT-2, Llama, Qwen, Mixtral or DeepSeek-V3 config.json; "
         "or deepseek-v3")
        ->required();
    path("--tables", tables_, "LIST", "fp32 embedding tables, as ROWSxWIDTH,ROWSxWIDTH");
    number<Index>("--micro-batch-tokens", request_.tokens, 1, 1 << 30,
                  "In a micro-batch, for each device that works on it");
    number("--activations", cluster().set_aside, 0.0, 1e6,
           "GiB of a device to leave free; by default 15%, or none with --seq")
        ->default_str("");
  }

  void declare_cluster() {
    begin_group("Cluster");
    number("--hosts", cluster().hosts, 1, max_ranks, "How many");
    number("--ranks-per-host", cluster().devices, 1, 1024, "One for each device");
    flag("--two-levels", "Gather and reduce in two levels, as a trainer's --ranks-per-host does");
    flag("--cpu", "The ranks are CPUs, which share memory and overlap nothing");
    number("--memory", cluster().memory, 1e-3, 1e6, "GiB on a device");
    number("--memory-bandwidth", cluster().memory_bandwidth, 1e-3, 1e9, "GB/s of that memory");
    number("--host-bandwidth", cluster().host_bandwidth, 1e-3, 1e9,
           "GB/s from a device to others of its host");
    number("--network-bandwidth", cluster().network_bandwidth, 1e-3, 1e9,
           "GB/s from a device to other hosts");
    number("--teraflops", cluster().teraflops, 1e-6, 1e9, "That a device sustains in bf16");
  }

  void declare_mesh() {
    mesh_.declare(*this, trainer_.learner);
    list("--mesh", "The sizes of the axes, as pipeline=2,data=4,expert=8,tensor=2",
         [this](auto const& items) { axes_ = axes_from(items); })
        ->excludes("--pipeline", "--expert", "--tensor");
    number<Index>("--micro-batches", request_.micro_batches, 1, 1 << 24,
                  "In a step, for each data rank; by default 1, or 4 for each rank of a pipeline")
        ->default_str("");
  }

  void declare_run() {
    begin_group(trainer_group);
    number("--ranks", ranks_, 1, max_ranks, "In all")->default_str("");
    number<Index>("--seq", batches_.positions, 1, lm::Sizes::max_positions, "Tokens in a sample")
        ->excludes("--micro-batch-tokens");
    number<Index>("--micro-batch", batches_.micro_batch, 1, 1 << 24,
                  "Samples in one pass of one data rank")
        ->excludes("--micro-batch-tokens");
    number<Index>("--global-batch", global_batch_, 1, 1'000'000'000,
                  "Samples in a step; by default those of --micro-batches")
        ->default_str("")
        ->excludes("--micro-batch-tokens", "--micro-batches");
    number("--ema", ema_decay_, 0.0, 0.999999, "Keep an average with this decay")->default_str("");
  }

  /// The trainer's own code reads its flags, so that they have its defaults.
  void settle_axes() {
    lm::LearnerOptions& learner = trainer_.learner;
    for (auto const& [axis, size] : {std::pair{lm::pipeline_axis, &learner.pipeline_ranks},
                                     {lm::expert_axis, &learner.expert_ranks},
                                     {lm::tensor_axis, &learner.tensor_ranks}}) {
      if (axes_.contains(axis)) *size = axes_[axis];
    }
    Choice& choice = request_.flagged;
    learner.sharding = choice.sharding;
    mesh_.settle(*this, trainer_);
    choice.sharding = learner.sharding;
    choice.strategy = to_string(choice.sharding.options.strategy);
    request_.mesh = {
        .cluster = cluster(),
        .pipeline = learner.pipeline_ranks,
        .expert = learner.expert_ranks,
        .tensor = learner.tensor_ranks,
        .sequence_parallel = learner.sequence_parallel,
        .schedule = learner.schedule,
        .chunks = learner.schedule == lm::Schedule::interleaved ? learner.pipeline_chunks : 1,
        .grains = learner.grains,
        .expert_capacity = learner.expert_capacity};
    request_.names_mesh =
        given("--pipeline") || given("--expert") || given("--tensor") || given("--mesh");
    if (learner.pipeline_ranks > 1 && !given("--micro-batches"))
      request_.micro_batches = Index{4} * learner.pipeline_ranks;
  }

  /// --ranks and --mesh give a total. Unless the flags say how, it lies on as few hosts as it can.
  void settle_ranks() {
    cluster().is_cpu = given("--cpu");
    Index const copy = std::min(request_.mesh.copy_ranks(), Index{max_ranks} + 1);
    Index const total = axes_.contains("data") ? axes_["data"] * copy : ranks_;
    if (given("--ranks") && total != ranks_)
      throw sl::UsageError("--mesh has ", total, " ranks, but --ranks is ", ranks_, ". Drop one.");
    if (total > max_ranks)
      throw sl::UsageError("that is past the limit of 2^20 ranks. Lower --mesh.");
    if (total > 0) spread(static_cast<int>(total));
    if (cluster().hosts > max_ranks / cluster().devices)
      throw sl::UsageError("that is past the limit of 2^20 ranks. Lower --hosts.");
  }

  void spread(int ranks) {
    int& hosts = cluster().hosts;
    int& devices = cluster().devices;
    if (!given("--ranks-per-host")) {
      int const most = cluster().is_cpu ? 1024 : devices;
      devices = given("--hosts") ? std::max(ranks / hosts, 1) : std::min(ranks, most);
    }
    if (!given("--hosts")) hosts = std::max(ranks / devices, 1);
    if (Index{hosts} * devices == ranks) return;
    throw sl::UsageError("cannot lay ", ranks, " ranks out as ", hosts, " hosts of ", devices,
                         ". Give --hosts and --ranks-per-host whose product is that.");
  }

  void settle_choice() {
    Choice& choice = request_.flagged;
    choice.sharding = sharding_.config(*this);
    choice.state_dtype = sharding_.state_dtype();
    choice.precision = "as given";
    choice.has_two_levels = given("--two-levels");
    require_beside("--host-copy", "--two-levels");
    choice.flags =
        given_in(lm::ShardingFlags::sharding_group) + given_in(lm::ShardingFlags::savings_group);
    request_.tries_other_choices = choice.flags.empty() && !choice.has_two_levels;
    if (given("--ema")) request_.average_decay = ema_decay_;
  }

  void require_mesh() const {
    Mesh const& mesh = request_.mesh;
    if (!mesh.divides_ranks()) {
      throw sl::UsageError("a mesh whose pipeline, expert and tensor axes multiply to ",
                           mesh.copy_ranks(), " does not divide the ", mesh.cluster.ranks(),
                           " ranks. Use a divisor, or change the cluster.");
    }
    bool const is_whole = mesh.copy_ranks() == 1 && !mesh.sequence_parallel && mesh.grains == 0;
    if (request_.shapes.decoder || is_whole) return;
    throw sl::UsageError("cannot split this model, since ", request_.shapes.why_no_decoder,
                         ". Leave out the tensor axis and the other flags of a mesh.");
  }

  void settle_batches() {
    bool const has_batches = given("--seq") || given("--micro-batch") || given("--global-batch");
    std::optional<Decoder> const& decoder = request_.shapes.decoder;
    if (!has_batches && (!decoder || decoder->refusal)) return;
    if (!decoder || (decoder->refusal && !decoder->deepseek)) {
      throw sl::UsageError(
          "--seq and the batches are for a model that train_llama runs, so give "
          "--micro-batch-tokens and --activations instead. Here, ",
          decoder ? decoder->refusal.value_or("") : request_.shapes.why_no_decoder + '.');
    }
    if (given("--micro-batch-tokens") ||
        (given_in(trainer_group).empty() && request_.tries_other_choices))
      return;
    Index const positions = decoder->config.positions;
    if (given("--seq") && batches_.positions > positions) {
      throw sl::UsageError("--seq ", batches_.positions, " is more than the model's ", positions,
                           " positions. Use that many or fewer.");
    }
    batches_.positions = std::min(batches_.positions, positions);
    if (given("--global-batch")) {
      batches_.global_batch = global_batch_;
      batches_.micro_batch = std::min(batches_.micro_batch, global_batch_);
    }
    if (batches_.micro_batch * batches_.positions > lm::max_micro_batch_tokens) {
      throw sl::UsageError("a micro-batch is past the limit of ", lm::max_micro_batch_tokens,
                           " tokens. Lower --micro-batch or --seq.");
    }
    request_.batches = batches_;
  }

  void settle_memory() {
    // The trainer's default samples are too short to show what a real run needs.
    if (!given("--activations") && !given("--seq")) cluster().set_aside = 0.15 * cluster().memory;
    if (cluster().set_aside >= cluster().memory)
      throw sl::UsageError("--activations leaves none of --memory. Lower it.");
  }

  Cluster& cluster() { return request_.mesh.cluster; }

  Request request_;
  lm::Options trainer_;
  lm::MeshFlags mesh_;
  lm::ShardingFlags sharding_;
  std::filesystem::path model_;
  std::filesystem::path tables_;
  std::map<std::string, int> axes_;
  Batches batches_;
  Index global_batch_ = 0;
  double ema_decay_ = 0;
  int ranks_ = 0;
};

}  // namespace

std::optional<Request> read_request(int argc, char const* const* argv) {
  return CommandLine{}.parse(argc, argv);
}

}  // namespace plan
