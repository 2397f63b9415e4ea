#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/muon.hpp>

#include <limits>
#include <tuple>
#include <vector>

#include "cuda_double/control.hpp"
#include "support/plain_product.hpp"
#include "support/toy_engine.hpp"

// On the double only, which counts copies and gives them a duration.

namespace {

using test::Group;
using test::Index;
using AnyOffload = sl::ShardedModel<sl::bf16, sl::Cuda>;
using Offloaded = sl::FullySharded<test::ExactBf16, sl::Cuda, sl::Pinned>;
using NotOffloaded = sl::FullySharded<test::ExactBf16, sl::Cuda>;

struct MadeUpGradient {
  sl::bf16* data;
  Index seed;
  float scale;
  void operator()(Index i) const { data[i] = sl::bf16{scale * test::toy_data(seed, i)}; }
};

void give_made_up_gradients(AnyOffload& fsdp, Index seed, float scale = 1) {
  test::Stream const stream = fsdp.group().stream();
  fsdp.begin_backward_pass({}, stream);
  for (std::size_t unit = 0; unit < fsdp.unit_count(); ++unit) {
    auto const gradients = fsdp.acquire_gradients({unit}, stream);
    for (auto const& entry : gradients.layout().entries()) {
      sl::for_each(stream, entry.range.size(),
                   MadeUpGradient{gradients[entry.id].data(), seed + fsdp.group().rank(), scale});
    }
    fsdp.finish_backward({unit}, stream);
  }
}

/// Trains with all that streams, and returns every byte that it leaves and that the engine sees.
std::vector<std::byte> bytes_after_training(AnyOffload& fsdp, sl::DType state_dtype) {
  Group const& world = fsdp.group();
  test::Stream const stream = world.stream();
  auto const is_matrix = [](sl::TensorInfo const& tensor) { return tensor.name.ends_with("ht"); };
  sl::AdamW<sl::Cuda> adamw{fsdp, {.only = std::not_fn(is_matrix), .state_dtype = state_dtype}};
  sl::Muon<sl::Cuda> muon{
      fsdp, test::multiply_plainly, {.only = is_matrix, .state_dtype = state_dtype}};
  sl::Ema<sl::Cuda> ema{fsdp, {.decay = 0.5}};
  std::vector<std::byte> all;
  auto const add = [&](void const* data, std::size_t bytes) {
    for (std::byte each : test::download(world, static_cast<std::byte const*>(data), Index(bytes)))
      all.push_back(each);
  };
  auto const add_gathered = [&] {
    for (std::size_t unit = 0; unit < fsdp.unit_count(); ++unit) {
      fsdp.forward({unit}, stream,
                   [&](auto weights) { add(weights.flat().data(), weights.flat().size_bytes()); });
    }
  };
  for (int step = 0; step < 3; ++step) {
    give_made_up_gradients(fsdp, step);
    give_made_up_gradients(fsdp, 7, step == 1 ? std::numeric_limits<float>::infinity() : 1);
    auto const report = sl::step(std::tie(adamw, muon), sl::Clip<sl::L2>{0.5}, stream);
    ema.update(report);
    CHECK(report.read().skipped == (step == 1));
    add_gathered();
  }
  ema.swapped_in(stream, add_gathered);
  add_gathered();

  sl::Clipper clipper{fsdp, sl::Clip<sl::L2>{0.5}};
  give_made_up_gradients(fsdp, 9);
  CHECK(clipper(stream).read().clip_factor < 1);
  for (sl::Parameter const& each : fsdp.parameters())
    add(each.gradient, sl::detail::bytes_of(each.master.part.size(), each.gradient_dtype));
  for (auto const shards : {fsdp.shards(), adamw.shards(), muon.shards(), ema.shards()}) {
    for (sl::Shard const& shard : shards)
      add(shard.data, sl::detail::bytes_of(shard.part.size(), shard.dtype));
  }
  return all;
}

/// One unit of about 65,000 elements, in so many tensors of an odd size.
sl::Model<> model_in_tensors(int count) {
  sl::Model model;
  for (int i = 0; i < count; ++i)
    model.add(std::to_string(i), {65536 / count - 3}, sl::init::Ones{});
  return model;
}

}  // namespace

TEST_CASE("streaming changes no bit of an update, a skip, an average, a swap or a clip") {
  auto constexpr narrow = sl::DType::bfloat16;
  auto const compare = [&](Group& world) {
    for (sl::ShardingOptions const& options :
         {sl::ShardingOptions{},
          {.gather_codec = sl::BlockCodec::int4},
          {.master_dtype = narrow, .gradient_dtype = narrow}}) {
      NotOffloaded plain{world, test::toy_model(), sl::wrap::ByKind{"Block"}, options};
      Offloaded offloaded{world, test::toy_model(), sl::wrap::ByKind{"Block"}, options};
      CHECK(bytes_after_training(offloaded, options.master_dtype) ==
            bytes_after_training(plain, options.master_dtype));
    }
  };
  for (int const ranks : {1, 3}) test::once_on_ranks(ranks, compare);
}

TEST_CASE("an offloaded step copies no more than it must, both ways at once, and never waits") {
  test::once_on_ranks(1, [](Group& world) {
    test::Stream const stream = world.stream();
    auto const copies = [&](int tensors) {
      sl::wrap::None const wrap;
      std::int64_t const before = cuda_double::counters().live_bytes;
      Offloaded fsdp{world, model_in_tensors(tensors), wrap};
      sl::AdamW<sl::Cuda> adamw{fsdp, {}};
      sl::MemoryUse const use = Offloaded::memory_needed(world, model_in_tensors(tensors), wrap);
      auto const uncounted = cuda_double::counters().live_bytes - before -
                             static_cast<std::int64_t>(use.total() - use.offloaded);
      CHECK(uncounted > 0);
      CHECK(uncounted < (tensors == 1 ? 16 << 10 : 64 << 10));  // the tables of tasks

      give_made_up_gradients(fsdp, 0);
      double const start = cuda_double::finish_time(stream.get());
      cuda_double::set_durations({.copied_byte = 1.0 / 65536});
      auto const cost = cuda_double::cost_of([&] { sl::step(adamw, sl::Clip<sl::L2>{1}, stream); });
      cuda_double::set_durations({});
      // In come the gradient twice, the master, the moments and the compute copy. Out go those.
      constexpr double in = 4 + 4 + 4 + 8 + 2;
      constexpr double out = 4 + 8 + 2;
      CHECK(static_cast<double>(cost.pinned_bytes) / 65536 ==
            doctest::Approx(in + out).epsilon(0.005));
      double const seconds = cuda_double::finish_time(stream.get()) - start;
      if (tensors == 1) MESSAGE("step / inward copies: " << seconds / in);
      CHECK(seconds < 1.05 * in);
      CHECK(cost.host_waits + cost.allocations + cost.pageable_bytes == 0);
      return cost.copies;
    };
    CHECK(copies(128) <= copies(1) * 11 / 10);
  });
}
