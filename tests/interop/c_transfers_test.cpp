#include "interop/c_support.hpp"

TEST_CASE("C hands a model from two ranks to a third, which holds it in bf16") {
  using test::succeeds;
  test::once_on_ranks(3, [](test::Group& world) {
    bool const trains = world.rank() < 2;
    test::Group const own = world.split(trains ? 0 : 1).value_or(world);
    shardlib_fsdp_options options{};
    options.seed = trains ? 1 : 2;
    test::CNet<sl::bf16> const net{own, options};
    options.seed = 1;
    test::CNet<sl::bf16> const expected{own, options};
    test::Owned<shardlib_group> const all{sl::to_c(world)};
    test::Owned<shardlib_state> state{net.state()};
    test::Owned<shardlib_transfer> transfer;
    auto const make = [&] {
      return shardlib_transfer_create(all, trains ? &state : nullptr, trains ? nullptr : &state, 0,
                                      &transfer);
    };
    succeeds(make());
    CHECK((net.whole(1) == expected.whole(1)) == trains);
    succeeds(shardlib_transfer_run(transfer, nullptr));
    for (std::size_t id = 0; id < test::net_tensors.size(); ++id)
      CHECK(net.whole(id) == expected.whole(id));

    transfer.reset();
    if (!trains) succeeds(shardlib_state_transpose(state, "absent", 0, 1));
    test::fails(make(), SHARDLIB_ERROR_USAGE, {"absent"});
  });
}
