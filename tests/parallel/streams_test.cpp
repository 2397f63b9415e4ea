#include "cuda_double/control.hpp"
#include "parallel/steady_step.hpp"

// On the double only.

TEST_CASE("steady calls on activations never make the host wait") {
  test::once_on_ranks(3, [](test::Group& world) {
    test::SteadyStep step{world};
    step.run();
    world.synchronize(world.stream());
    auto const before = cuda_double::counters();
    step.run();
    auto const after = cuda_double::counters();
    CHECK(after.launches > before.launches);
    CHECK(after.host_waits == before.host_waits);
    CHECK(after.device_to_host_copies == before.device_to_host_copies);
    CHECK(after.allocations == before.allocations);

    step.loss.forward(sl::TensorView{step.memory.data(), {7, 5}}, step.ids, {}, world.stream());
    CHECK(cuda_double::counters().collectives == after.collectives + 1);

    step.route();
    CHECK(cuda_double::counters().device_to_host_copies == after.device_to_host_copies + 1);
  });
}

TEST_CASE("a cross-entropy's backward may have a stream of its own") {
  test::once_on_ranks(2, [](test::Group& world) {
    sl::SplitCrossEntropy loss{world, {4, 1}};
    auto const logits = test::upload(world, std::vector{1.0F, 1.0F});
    auto const gradient = test::upload(world, std::vector{0.0F, 0.0F});
    auto const target = test::upload(world, std::vector{0});
    world.synchronize(world.stream());
    sl::Cuda::Stream const slow;
    cuda_double::set_schedule(cuda_double::Schedule::eager);
    cuda_double::starve(slow.get());
    loss.forward(logits, target, {}, slow);
    loss.backward(logits, gradient, {}, world.stream());
    CHECK(test::download(world, gradient)[1] == 0.25F);
    world.synchronize(slow);
  });
}

TEST_CASE("a dispatch may have another stream than its routing") {
  test::once_on_ranks(1, [](test::Group& world) {
    sl::ExpertDispatcher dispatcher{world, {2, 1, 1, 2, 2}};
    sl::ExpertRouting routing = dispatcher.make_routing();
    auto const tokens = test::upload(world, std::vector{1.0F, 2.0F});
    auto const rows = test::upload(world, std::vector{0.0F, 0.0F});
    auto const crossed = test::upload(world, std::vector{1, 0});
    dispatcher.route(routing, test::upload(world, std::vector{0, 1}), world.stream());
    world.synchronize(world.stream());
    sl::Cuda::Stream const slow;
    dispatcher.route(routing, crossed, slow);  // the lazy schedule leaves its last kernels queued
    dispatcher.dispatch(routing, tokens, rows, world.stream());
    CHECK(test::download(world, rows) == std::vector{2.0F, 1.0F});
    world.synchronize(slow);
  });
}

TEST_CASE("a pipeline's runs may have streams of their own") {
  test::once_on_ranks(1, [](test::Group& world) {
    test::Relay relay = test::relay_on(world, sl::gpipe({1, 2, 2}));
    world.synchronize(world.stream());
    sl::Cuda::Stream const slow;
    cuda_double::set_schedule(cuda_double::Schedule::eager);
    cuda_double::starve(slow.get());
    relay.run(2, false, slow);
    relay.run(2, true, world.stream());
    world.synchronize(world.stream());
    world.synchronize(slow);
    relay.check(2, true);
  });
}

TEST_CASE("ranks that differ in a run of forwards are refused, although no step follows") {
  auto const body = [](test::Group& world) {
    test::Relay relay = test::relay_on(world, sl::gpipe({2, 2, 1}));
    relay.run(2 - world.rank(), false, world.stream());
    world.synchronize(world.stream());
  };
  test::check_throws<sl::MismatchError>([&] { test::once_on_ranks(2, body); },
                                        {"a run of 2 micro-batches"});
}
