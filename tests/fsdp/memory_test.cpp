#include <shardlib/fsdp/estimate.hpp>

#include <memory>
#include <vector>

#include "support/mailroom.hpp"
#include "support/toy_engine.hpp"

namespace test {
namespace {

class CountingAllocator : public sl::Allocator {
 public:
  void* allocate(std::size_t bytes, sl::NativeStream stream) override {
    live += bytes;
    return sl::Cpu::default_allocator()->allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, sl::NativeStream stream) noexcept override {
    live -= bytes;
    sl::Cpu::default_allocator()->deallocate(data, bytes, stream);
  }

  std::size_t live = 0;
};

TEST_CASE("a purge gives the gathered bytes back to the allocator, and changes no bit") {
  for (sl::ShardingOptions const& options :
       {sl::ShardingOptions{},
        {.strategy = sl::Strategy::shard_grad_op},
        {.gather_codec = sl::BlockCodec::int8, .ranks_per_host = 2, .host_copy = true}}) {
    Mailroom mailroom;
    once_on_ranks(4, [&](Group& threads) {
      auto const allocator = std::make_shared<CountingAllocator>();
      Group const world =
          mailroom.group(threads.rank(), 4, {.check_calls = true, .allocator = allocator});
      ToyEngine<Bf16> purged{world, options};
      ToyEngine<Bf16> kept{world, options};
      for (int step = 0; step < 3; ++step) {
        CHECK(purged.step(4, {}).read().grad_norm == kept.step(4, {}).read().grad_norm);
        purged.forward({});
        std::size_t const gathered = purged.fsdp.memory().gather_buffers;
        std::size_t const before = allocator->live;
        purged.fsdp.purge();
        purged.fsdp.purge();
        CHECK((gathered > 0 && gathered == kept.fsdp.memory().gather_buffers));
        CHECK(before - allocator->live == gathered);
        CHECK(purged.fsdp.memory().gather_buffers == 0);
      }
    });
  }
}

TEST_CASE("an estimate with no ranks gives what the ranks then allocate") {
  sl::Model const model = toy_model(3, 21);
  auto const units = sl::wrap::ByKind{"Block"}.units(model);
  once_on_ranks(4, [&](Group& world) {
    for (sl::ShardingOptions const& options :
         {sl::ShardingOptions{},
          {.copying_gather = true},
          {.strategy = sl::Strategy::hybrid_shard},
          {.gradient_codec = sl::BlockCodec::int4, .ranks_per_host = 2}}) {
      sl::ShardingEstimate const estimate = sl::estimate_sharding(
          model, units, {.ranks = 4, .param_dtype = sl::DType::bfloat16, .shares_memory = true},
          options);
      ToyEngine<Bf16> const toy{world, options, model};
      CHECK(estimate.memory.total() == toy.fsdp.memory().total());
      CHECK(estimate.shard_ranks == toy.fsdp.shard_ranks());
    }
  });
  sl::ShardingOptions const hybrid{.strategy = sl::Strategy::hybrid_shard};
  CHECK(sl::estimate_sharding(model, units, {512, 8}, hybrid).shard_ranks == 8);
  check_throws<sl::UsageError>([&] { sl::estimate_sharding(model, units, {0}); }, {"0 ranks"});
}

}  // namespace
}  // namespace test
