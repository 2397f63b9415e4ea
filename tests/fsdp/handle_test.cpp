#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/optim/sgd.hpp>

#include <tuple>
#include <utility>
#include <vector>

#include "support/ones.hpp"

namespace test {
namespace {

using ExactBf16 = sl::MixedPrecision<sl::bf16, float, sl::Ordered>;
using Handle = sl::FlatParamHandle<ExactBf16, Place>;

sl::Model<> odd_tensors() {
  sl::Model model;
  model.add("matrix", {7, 41}, sl::init::Normal{0, 1});
  model.add("empty", {0}, sl::init::Zeros{});
  model.add("bias", {3}, sl::init::Uniform{1, 2});
  return model;
}

/// The gradient that a micro-batch gives to a weight.
sl::bf16 slope(float weight, int batch) { return sl::bf16{weight * 0.5F + float(batch)}; }

template <class Weights, class Gradients>
void write_slopes(Group const& world, Weights weights, Gradients gradients, int batch) {
  for (auto const& entry : gradients.layout().entries()) {
    std::vector<sl::bf16> values = download(world, weights[entry.id]);
    for (sl::bf16& value : values) value = slope(value, batch);
    upload(world, gradients[entry.id].data(), values);
  }
}

void give_slopes(Handle& handle, int batch, float weight) {
  Stream const stream = handle.group().stream();
  Handle::Weights const weights = handle.gather(stream);
  write_slopes(handle.group(), weights, handle.gradients(stream), batch);
  handle.free(stream);
  handle.reduce({.weight = weight}, stream);
}

std::vector<float> matrix_of(Handle& handle) {
  auto const seen = download(handle.group(), handle.gather(handle.group().stream())[{0}]);
  handle.free(handle.group().stream());
  return {seen.begin(), seen.end()};
}

TEST_CASE("a handle alone gathers, reduces and updates as a plain loop does") {
  on_each_rank_count([](Group& world) {
    Stream const stream = world.stream();
    Handle handle{world, odd_tensors(), {.seed = 5}};
    sl::Range const part = handle.layout().part(handle.layout()[{0}], world.rank());
    std::vector<float> plain;
    for (Index i = 0; i < 7 * 41; ++i) plain.push_back(sl::RandomKey{5, "matrix"}.normal(i));
    auto const own = [&](std::vector<float> const& whole) {
      return std::vector(whole.begin() + part.begin, whole.begin() + part.end);
    };

    for (int step = 0; step < 2; ++step) {
      int const batches = 2 * world.size();
      for (int batch = world.rank(); batch < batches; batch += world.size())
        give_slopes(handle, batch, float(batch % 3));  // weights that are exact factors, or 0
      std::vector<float> sums(plain.size());
      for (std::size_t i = 0; i < plain.size(); ++i) {
        for (int batch = 0; batch < batches; ++batch)
          sums[i] += float(batch % 3) * slope(sl::bf16{plain[i]}, batch);
        plain[i] -= sums[i] / 16;
      }

      handle.begin_access(stream);
      CHECK(download(world, handle.gradient({0})) == own(sums));
      upload(world, handle.master({0}).data(), own(plain));
      if (step == 0) handle.end_write(stream);  // otherwise the gather makes up for it
      handle.clear_gradients(stream);
      std::vector<float> rounded = plain;
      for (float& value : rounded) value = sl::bf16{value};
      CHECK(matrix_of(handle) == rounded);
    }
  });
}

TEST_CASE("a handle trains and saves with the bits of FullySharded") {
  ScratchFolder const folder;
  once_on_ranks(3, [&](Group& world) {
    Stream const stream = world.stream();
    Handle handle{world, odd_tensors()};
    sl::FullySharded<ExactBf16, Place> fsdp{world, odd_tensors(), sl::wrap::None{}};
    sl::AdamW alone{handle, {.lr = 0.1}};
    sl::AdamW wrapped{fsdp, {.lr = 0.1}};
    for (int step = 0; step < 3; ++step) {
      auto const weight = float(world.rank() + step);
      give_slopes(handle, world.rank(), weight);
      sl::StepReport const report = sl::step(alone, sl::Clip<sl::L2>{1.0}, stream).read();
      fsdp.begin_backward_pass({.weight = weight}, stream);
      fsdp.backward({}, stream, [&](auto weights, auto gradients) {
        write_slopes(world, weights, gradients, world.rank());
      });
      CHECK(sl::step(wrapped, sl::Clip<sl::L2>{1.0}, stream).read().grad_norm == report.grad_norm);
      CHECK(report.total_weight == 3 + 3 * step);
    }
    CHECK(sl::step(alone, sl::NoClip{}, stream).read().skipped);

    sl::save(world, folder.path() / "wrapped", fsdp);
    Handle loaded{world, odd_tensors(), {.seed = 1}};
    CHECK(matrix_of(loaded) != matrix_of(handle));
    sl::load(world, folder.path() / "wrapped", loaded);
    CHECK(matrix_of(loaded) == matrix_of(handle));
  });
}

TEST_CASE("a handle knows its memory beforehand, and holds one unit with its frozen tensors") {
  once_on_ranks(2, [](Group& world) {
    sl::Model model = odd_tensors();
    auto const codes = model.add_frozen<std::int16_t>("codes", {70}, sl::init::Full{-9});
    sl::FlatParamOptions const options{.unit = sl::UnitSpec{"layer", {{0}, codes}}};
    sl::MemoryUse const needed = Handle::memory_needed(world, model, options);
    std::size_t const slices = 192 * (4 + 2 + 4) + 128;
    CHECK(needed.total() == slices + (384 * 2 + 256) + 384 * 2);

    Handle handle{world, model, options};
    CHECK(handle.memory().total() == slices);
    Handle::Weights const weights = handle.gather(world.stream());
    Handle::Gradients const gradients = handle.gradients(world.stream());
    CHECK(handle.memory().total() == needed.total());
    CHECK(download(world, weights[codes]) == std::vector<std::int16_t>(70, -9));
    check_throws<sl::UsageError>([&] { weights[{2}]; }, {"'bias' is not in unit 'layer'"});
    check_throws<sl::UsageError>([&] { gradients[codes]; }, {"'codes' is frozen"});
    handle.reduce({}, world.stream());
    handle.free(world.stream());
    CHECK(handle.memory().total() == slices);
  });
}

TEST_CASE("handles that step together must have had the same micro-batches") {
  once_on_ranks(2, [](Group& world) {
    Handle first{world, odd_tensors(), {.unit = sl::UnitSpec{"first", {{0}}}}};
    Handle second{world, odd_tensors(), {.unit = sl::UnitSpec{"second", {{2}}}}};
    sl::Sgd of_first{first, {.lr = 1}};
    sl::Sgd of_second{second, {.lr = 1}};
    auto const run = [&](int first_batches, int second_batches) {
      for (int batch = 0; batch < first_batches; ++batch) give_slopes(first, batch, 1);
      for (int batch = 0; batch < second_batches; ++batch) give_slopes(second, batch, 1);
      return sl::step(std::tie(of_first, of_second), sl::NoClip{}, world.stream()).read();
    };
    std::vector<float> const before = matrix_of(first);
    for (auto const& uneven : {std::pair{1, 0}, {0, 1}, {2, 1}}) {
      check_throws<sl::UsageError>([&] { run(uneven.first, uneven.second); }, {"`reduce`"});
      sl::discard(std::tie(of_first, of_second), world.stream());
      CHECK(matrix_of(first) == before);
    }
    CHECK(!run(2, 2).skipped);
    CHECK(matrix_of(first) != before);
  });
}

TEST_CASE("a handle refuses calls out of order, and goes on afterwards") {
  once_on_ranks(2, [](Group& world) {
    Stream const stream = world.stream();
    auto const refuses = [](auto call, std::string_view words) {
      check_throws<sl::UsageError>(call, {words});
    };
    Handle handle{world, odd_tensors()};
    refuses([&] { return handle.weights(); }, "not gathered");
    refuses([&] { return handle.gradients(stream); }, "not gathered");
    refuses([&] { handle.reduce({}, stream); }, "no gradients");
    refuses([&] { return handle.master({0}); }, "`begin_access` first");

    Handle::Weights const weights = handle.gather(stream);
    Handle::Gradients const gradients = handle.gradients(stream);
    upload(world, gradients[{2}].data(), std::vector(3, sl::bf16{2.0F}));
    refuses([&] { handle.begin_access(stream); }, "`free` first");
    handle.free(stream);
    refuses([&] { weights[{0}]; }, "`free`");
    refuses([&] { handle.begin_access(stream); }, "have not been reduced");
    refuses([&] { handle.reduce({.weight = -1}, stream); }, "weight -1");
    handle.reduce({}, stream);
    refuses([&] { return gradients.flat(); }, "`reduce`");

    handle.begin_access(stream);
    CHECK(download(world, handle.gradient({2})) == std::vector(world.rank() == 1 ? 3 : 0, 4.0F));
    refuses([&] { give_slopes(handle, 0, 1); }, "`clear_gradients` first");
    refuses([&] { weights[{0}]; }, "`free`");

    sl::Model with_buffer = odd_tensors();
    with_buffer.add_buffer("mask", {1}, sl::init::Ones{});
    refuses([&] { Handle{world, with_buffer}; }, "'mask' is a buffer");
    check_throws<sl::MismatchError>(
        [&] { Handle{world, odd_tensors(), {.seed = 1U + world.rank()}}; }, {"seed 1", "seed 2"});
  });
}

}  // namespace
}  // namespace test
