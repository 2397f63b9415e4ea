#include "parallel/steady_step.hpp"
#include "support/counted_new.hpp"

TEST_CASE("steady calls on activations allocate nothing") {
  test::on_ranks(3, [](test::Group& world) {
    long const at_start = test::allocations();
    test::SteadyStep step{world};
    step.run();
    world.synchronize(world.stream());
    long const warm = test::allocations();
    step.route();
    step.run_forwards();
    step.run();
    long const steady = test::allocations() - warm;
    CHECK(warm > at_start);
    CHECK(steady == 0);
  });
}
