#include <shardlib/tensor/transfer.hpp>

#include "support/counted_new.hpp"
#include "support/mesh_engine.hpp"

TEST_CASE("a steady step allocates nothing") {
  test::on_ranks(3, [](test::Group& world) {
    for (auto const strategy :
         {sl::Strategy::full_shard, sl::Strategy::shard_grad_op, sl::Strategy::no_shard}) {
      long const at_start = test::allocations();
      test::ToyEngine<test::Bf16> engine{world, {.strategy = strategy}};
      engine.step(4, world.stream());
      long const warm = test::allocations();
      for (int step = 0; step < 3; ++step) static_cast<void>(engine.step(4, world.stream()).read());
      long const steady = test::allocations() - warm;
      CHECK(warm > at_start);
      CHECK(steady == 0);
    }
  });
}

TEST_CASE("a steady step on a mesh allocates nothing") {
  test::on_ranks(4, [](test::Group& world) {
    test::MeshEngine<test::Bf16> engine{test::mesh_of(world, 2), {}, test::mesh_model(1)};
    sl::AdamW adamw{engine.fsdp, {}};
    auto const allocations_after_a_step = [&] {
      engine.passes();
      static_cast<void>(sl::step(adamw, sl::Clip<sl::L2>{1}, world.stream()).read());
      return test::allocations();
    };
    long const warm = allocations_after_a_step();
    long const later = allocations_after_a_step();
    CHECK(later == warm);
  });
}

TEST_CASE("a transfer allocates nothing when it runs") {
  test::on_ranks(3, [](test::Group& world) {
    test::ToyEngine<test::Bf16> from{world, {}};
    test::ToyEngine<test::Bf16> to{world, {.strategy = sl::Strategy::no_shard}};
    sl::Transfer transfer{world, from.fsdp, to.fsdp};
    from.step(3, world.stream());
    transfer.run(
        world.stream());  // a rank's first call of some kinds makes room for all later ones
    long const warm = test::allocations();
    from.step(3, world.stream());
    transfer.run(world.stream());
    CHECK(test::allocations() == warm);
    world.synchronize(world.stream());
  });
}
