#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/option_table.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/options.hpp>

#include <set>

#include "support/checks.hpp"

TEST_CASE("a configuration is read as people write it") {
  auto const config =
      sl::ShardingConfig::parse({{"Sharding_Strategy", "ShardingStrategy.HYBRID_SHARD"},
                                 {"mixed_precision_policy", " 'BF16'\r"},
                                 {"reduce_dtype", "torch.float32"},
                                 {"block_classes", "\"block\", my.Mlp"},
                                 {"cpu_offload", "True"},
                                 {"backward_prefetch", "BackwardPrefetch.BACKWARD_POST"},
                                 {"limit_all_gathers", "3"}});
  CHECK(config.is_sharding());
  CHECK(config.options.strategy == sl::Strategy::hybrid_shard);
  CHECK(config.param_dtype == sl::DType::bfloat16);
  CHECK(config.reduce_dtype == sl::DType::float32);
  CHECK(config.options.buffer_dtype == sl::DType::bfloat16);
  CHECK((config.cpu_offload && config.options.limit_all_gathers == 3));
  CHECK(config.options.backward_prefetch == sl::BackwardPrefetch::after);

  sl::Model model;
  model.add("h.0.w", {2000}, sl::init::Zeros{});
  model.mark("h.0", "Block");
  test::check_throws<sl::UsageError>([&] { return config.units(model); },
                                     {"'my.Mlp'", "some of Block"});
  model.add("mlp.w", {1}, sl::init::Zeros{});
  model.mark("mlp", "MLP");
  CHECK(config.units(model).size() == 2);
  auto const units = [&](std::map<std::string, std::string> const& entries) {
    return sl::ShardingConfig::parse(entries).units(model).size();
  };
  CHECK(units({}) == 0);
  CHECK(units({{"min_num_params", "1000"}, {"per_block", "false"}}) == 1);
  CHECK(units({{"auto_wrap_policy", "size"}, {"min_num_params", "2001"}}) == 0);
  CHECK(units({{"per_block", "false"}, {"block_classes", "Block"}}) == 0);

  CHECK(!sl::ShardingConfig::parse({{"use", "false"}}).is_sharding());
  CHECK(!sl::ShardingConfig::parse({{"sharding_strategy", "no_shard"}}).is_sharding());
  CHECK(sl::ShardingConfig::parse({{"backward_prefetch", "off"}}).options.backward_prefetch ==
        sl::BackwardPrefetch::off);
  CHECK(sl::ShardingConfig::parse({{"param_dtype", "fp16"}, {"use_amp", "false"}}).param_dtype ==
        sl::DType::float32);
}

TEST_CASE("what a configuration leaves out has its documented default") {
  auto const plain = sl::ShardingConfig::parse({});
  CHECK((plain.is_sharding() && plain.options.strategy == sl::Strategy::full_shard));
  CHECK((plain.wrap == sl::WrapKind::by_size && plain.min_num_params == 100'000'000));
  CHECK(plain.options.backward_prefetch == sl::BackwardPrefetch::before);
  CHECK((plain.options.limit_all_gathers == 2 && !plain.cpu_offload &&
         !plain.options.sync_module_states));
  auto const dtypes = [](sl::ShardingConfig const& config) {
    return std::vector{config.param_dtype, config.reduce_dtype, config.options.buffer_dtype};
  };
  CHECK(dtypes(plain) == std::vector(3, sl::DType::float32));
  CHECK(dtypes(sl::ShardingConfig::parse({{"mixed_precision_policy", "fp16"}})) ==
        std::vector(3, sl::DType::float16));
}

TEST_CASE("use_amp alone gives bf16 parameters, and a dtype that is named counts over it") {
  using enum sl::DType;
  auto const dtypes = [](std::map<std::string, std::string> entries) {
    entries["use_amp"] = "true";
    auto const config = sl::ShardingConfig::parse(entries);
    return std::vector{config.param_dtype, config.reduce_dtype, config.options.buffer_dtype};
  };
  CHECK(dtypes({}) == std::vector{bfloat16, float32, float32});
  CHECK(dtypes({{"param_dtype", "fp16"}}) == std::vector{float16, float32, float32});
  CHECK(dtypes({{"mixed_precision_policy", "fp16"}, {"buffer_dtype", "fp32"}}) ==
        std::vector{float16, float16, float32});
}

TEST_CASE("state_dict_type decides what a model's state holds") {
  sl::Model model;
  model.add("w", {3, 100}, sl::init::Zeros{});
  sl::launch(3, [&](sl::Group<>& world) {
    // The elements of "w" that this rank's state dict holds.
    auto const held = [&](char const* type) {
      auto const fsdp = sl::make_sharded<float>(
          world, model, sl::ShardingConfig::parse({{"state_dict_type", type}}));
      sl::StateDict const dict = sl::state_dict(world, *fsdp);
      return dict.tensors.contains("w") ? dict.tensors.at("w").view<float>().size() : 0;
    };
    CHECK(held("StateDictType.FULL_STATE_DICT") == 300);
    CHECK(held("sharded") == 100);
    CHECK(held("LOCAL_STATE_DICT") == 0);
  });
}

namespace {

/// Converts to any field, so that the fields of an aggregate can be counted.
struct AnyField {
  template <class T>
  operator T() const;
};

template <class T, class... Fields>
constexpr std::size_t count_fields() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return count_fields<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

}  // namespace

TEST_CASE("the table of options has a row for every field but initial_values and data_axes") {
  sl::ShardingOptions const options;
  std::set<void const*> fields{&options.initial_values, &options.data_axes};
  sl::detail::for_each_option(
      options, [&](auto const& /*option*/, auto const& field) { fields.insert(&field); });
  CHECK(fields.size() == count_fields<sl::ShardingOptions>());
}

TEST_CASE("the warm-up is by default a tenth of the run, from 1 to 5000 steps") {
  for (auto const& [total, warmup] : {std::pair{1, 1}, {9, 1}, {49, 4}, {1'000'000, 5000}}) {
    auto const rate = sl::detail::schedule_for({}, false, total);
    CHECK(rate(1, 0) == 1.0 / warmup);
    CHECK(rate(1, total) == 0);
  }
  CHECK(sl::detail::schedule_for({.min_lr = 1}, false, 20)(3, 11) == doctest::Approx(2));
}

TEST_CASE("an unknown option or value lists the valid ones") {
  auto const refused = [](std::map<std::string, std::string> const& entries,
                          std::string_view phrase) {
    test::check_throws<sl::UsageError>([&] { sl::ShardingConfig::parse(entries); }, {phrase});
  };
  refused({{"strategy", "full_shard"}}, "'strategy'. Use one of use, ");
  refused({{"gives_sums", "true"}}, "sharding_strategy, shard_ranks");
  refused({{"state_dict_type", "whole"}}, "sharded, local, full");
  refused({{"use", "yes"}}, "true, false");
  refused({{"sharding_strategy", "zero3"}}, "full_shard, shard_grad_op, no_shard, hybrid_shard");
  refused({{"param_dtype", "bfloat16 bf16"}}, "float32, bfloat16, float16");
  refused({{"use", "1"}, {"USE", "0"}}, "twice");
  for (char const* const count : {"1.5", "-3", "nan", "1e3", "10x", "99999999999999999999"})
    refused({{"min_num_params", count}}, "whole number");
  refused({{"auto_wrap_policy", "transformer"}}, "needs block_classes");
  refused({{"auto_wrap_policy", "size"}, {"per_block", "true"}}, "contradicts");
}
