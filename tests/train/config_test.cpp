#include <shardlib/train/config.hpp>
#include <shardlib/train/options.hpp>

#include "support/checks.hpp"

TEST_CASE("a configuration is read as people write it") {
  auto const config =
      sl::ShardingConfig::parse({{"Sharding_Strategy", "ShardingStrategy.HYBRID_SHARD"},
                                 {"mixed_precision_policy", " 'BF16'\r"},
                                 {"reduce_dtype", "torch.float32"},
                                 {"block-classes", "[\"block\", my.Mlp]"},
                                 {"cpu_offload", "True"},
                                 {"backward_prefetch", "BACKWARD_POST"},
                                 {"limit_all_gathers", "3"},
                                 {"min_num_params", "null"}});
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
  CHECK(units({{"min_num_params", "1e3"}, {"per_block", "false"}}) == 1);
  CHECK(units({{"auto_wrap_policy", "size"}, {"min_num_params", "2_001"}}) == 0);
  CHECK(units({{"per_block", "no"}, {"block_classes", "Block"}}) == 0);

  CHECK(!sl::ShardingConfig::parse({{"use", "false"}}).is_sharding());
  CHECK(!sl::ShardingConfig::parse({{"sharding_strategy", "no_shard"}}).is_sharding());
  CHECK(sl::ShardingConfig::parse({{"backward_prefetch", "None"}}).options.backward_prefetch ==
        sl::BackwardPrefetch::off);
  CHECK(sl::ShardingConfig::parse({{"param_dtype", "fp16"}, {"use_amp", "0"}}).param_dtype ==
        sl::DType::float32);
  CHECK(sl::parse_norm("P1_NORM") == sl::Norm::l1);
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
  refused({{"strategy", "full_shard"}}, "'strategy'. Use one of use, sharding_strategy");
  refused({{"sharding_strategy", "zero3"}}, "full_shard, shard_grad_op, no_shard, hybrid_shard");
  refused({{"param_dtype", "bfloat16 bf16"}}, "float32, bfloat16, float16");
  refused({{"use", "maybe"}}, "true, false");
  refused({{"use", "1"}, {"USE", "0"}}, "twice");
  for (char const* const count : {"1.5", "-3", "nan", "1e30", "10x"})
    refused({{"min_num_params", count}}, "whole number");
  refused({{"auto_wrap_policy", "transformer"}}, "needs block_classes");
  refused({{"auto_wrap_policy", "size"}, {"per_block", "true"}}, "contradicts");
}
