#pragma once

#include <shardlib/fsdp/buffer_averager.hpp>
#include <shardlib/fsdp/gradient_path.hpp>
#include <shardlib/fsdp/model_buffers.hpp>
#include <shardlib/fsdp/staged_gather.hpp>
#include <shardlib/fsdp/wrap.hpp>

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// What a sharded model will be. It allocates nothing.
template <class Place>
struct SetUp {
  ShardingOptions options;
  Policies<Place> policies;
  MeshShape seating;
  ShardingPlan plan;

  /// It needs no ranks. `hosts` matters only if the options seat by host.
  SHARDLIB_NOINLINE static SetUp make(int ranks, std::span<std::uint64_t const> hosts,
                                      ModelInfo const& model, UnitLister units,
                                      Policies<Place> const& policies,
                                      ShardingOptions const& options) {
    MeshShape const seating = seating_for(options, ranks, hosts);
    check_precision(policies, options, seating);
    return {options, policies, seating,
            ShardingPlan{model, units(), options, seating.axes[1].size, policies.is_offloaded}};
  }

  /// Collective only if it has to find out which ranks share a host.
  static SetUp draft(Group<Place> const& world, ModelInfo const& model, UnitLister units,
                     Policies<Place> const& policies, ShardingOptions const& options) {
    return make(world.size(), hosts_for(world, options), model, units, as_offered(policies, world),
                options);
  }

  /// Collective. Every rank has the same, and the memory for it, or else every rank throws.
  SHARDLIB_NOINLINE static SetUp agreed(Group<Place> const& world, ModelInfo const& model,
                                        UnitLister units, Policies<Place> const& policies,
                                        ShardingOptions options) {
    HostChannel const host = world.host();
    host.agree(what, concat("strategy ", options.strategy, "\nshard_ranks ", options.shard_ranks,
                            "\nsync_module_states ", options.sync_module_states, "\nparameters in ",
                            policies.param, "\nreductions in ", policies.reduce,
                            policies.is_native ? ", Native" : "", "\ncpu_offload ",
                            policies.is_offloaded));
    if (options.sync_module_states) follow_rank_0(host, options);
    std::vector<std::uint64_t> const hosts = hosts_for(world, options);
    std::optional<SetUp> made;
    host.together(what, [&] {
      made = make(world.size(), hosts, model, units, as_offered(policies, world), options);
    });
    SetUp set_up = std::move(made).value();  // NOLINT(bugprone-unchecked-optional-access)
    host.agree(what, set_up.plan.describe(options));
    MemoryUse const use = set_up.memory(set_up.gathers_in_place(world));
    world.require_memory("the model", use.total() - use.offloaded);
    return set_up;
  }

  /// Whether the slices of the ranks of `group` form one array, so that nothing needs gathering.
  [[nodiscard]] bool gathers_in_place(Group<Place> const& group) const {
    return gathers_in_place(group.shares_memory());
  }

  [[nodiscard]] bool gathers_in_place(bool is_shared) const {
    if (StagedGather<Place>::is_wanted(options)) return false;
    return !policies.is_offloaded && (plan.shards == 1 || (is_shared && !options.copying_gather));
  }

  [[nodiscard]] HandleOptions handle_options(bool is_frozen, bool primary = true) const {
    return {policies.param,        is_frozen,
            policies.is_offloaded, primary,
            options.master_dtype,  options.gradient_dtype,
            options.gather_codec};
  }

  [[nodiscard]] MemoryUse memory(bool in_place) const {
    MemoryUse use{
        .gather_buffers = (in_place ? 0 : bytes_of(plan.gathers.total_size(), policies.param)) +
                          StagedGather<Place>::bytes_needed(plan, options, policies.param),
        .gradient_buffers =
            bytes_of(plan.gradients.total_size(), policies.param) +
            GradientPath<Place>::bytes_needed(seating.size(), plan, policies, options),
        .model_buffers =
            bytes_of(plan.buffers.size() + plan.averaged_buffers.size(), options.buffer_dtype) +
            BufferAverager<Place>::bytes_needed(plan.averaged_buffers.size())};
    for (bool const is_frozen : {false, true}) {
      for (FlatLayout const& layout : is_frozen ? plan.frozen : plan.layouts) {
        MemoryUse const own =
            FlatParamHandle<Place>::memory_needed(layout, handle_options(is_frozen));
        use.masters += own.masters;
        use.compute_copies += own.compute_copies;
        use.gradients += own.gradients;
        use.offloaded += own.offloaded;
      }
    }
    return use;
  }

 private:
  static constexpr std::string_view what = "the set-up of FullySharded";

  static std::vector<std::uint64_t> hosts_for(Group<Place> const& world,
                                              ShardingOptions const& options) {
    if (!seats_by_host(options)) return {};
    return hosts_of(world.host());
  }

  static Policies<Place> as_offered(Policies<Place> policies, Group<Place> const& world) {
    policies.is_native &= world.reduces_natively();
    return policies;
  }

  static void check_precision(Policies<Place> const& policies, ShardingOptions const& options,
                              MeshShape const& seating) {
    require_sound_dtypes(policies.param, options.master_dtype, options.gradient_dtype);
    if (options.gradient_codec != BlockCodec::none && seating.axes[1].size == 1 &&
        seating.axes[0].size > 1) {
      throw UsageError(
          "gradient_codec encodes what goes to a slice's owner, and here no unit is cut. Use "
          "full_shard.");
    }
    if (LevelShape{options, seating.axes[1].size}.has_two && policies.reduce == DType::float16) {
      throw UsageError(
          "a host's sum of gradients could overflow float16. Reduce in bfloat16 or float32.");
    }
  }

  /// Other ranks keep a reader only as a sign that rank 0 has one. It is never called.
  static void follow_rank_0(HostChannel const& host, ShardingOptions& options) {
    struct Choice {
      std::uint64_t seed;
      std::uint64_t reads;
    };
    Choice const first =
        host.all_gather(what, Choice{options.seed, options.initial_values ? 1U : 0U}).front();
    options.seed = first.seed;
    if (host.rank() == 0) return;
    options.initial_values = nullptr;
    if (first.reads != 0) options.initial_values = [](auto&&... /*unused*/) {};
  }
};

}  // namespace shardlib::detail
