#include "parallel/expert_layer.hpp"

namespace {

constexpr sl::DispatchOptions four_experts{
    .experts = 4, .top_k = 2, .width = 3, .max_tokens = 3, .capacity = 7};

}  // namespace

TEST_CASE("dispatch, combine and their backwards match plain loops, with one rank's bits") {
  test::on_each_rank_count([](test::Group& world) {
    test::check_experts(world, {});
    test::check_experts(world, {.experts = 11, .alignment = 4, .is_in_groups_memory = false});
    test::check_experts(world, {.top_k = 1, .only_expert = 4, .accumulates = true});
    test::check_experts<sl::fp16, sl::fp16, sl::fp16>(world, {.width = 72, .alignment = 3});

    test::ExpertLayer const wide{.width = 584, .base_tokens = 2};
    std::vector<float> const weight_gradient = test::check_experts(world, wide);
    test::Group const own = world.split(world.rank()).value_or(world);
    if (world.rank() == 0) CHECK(test::same_bits(weight_gradient, test::check_experts(own, wide)));
  });
}

TEST_CASE("a routing that cannot be carried out is refused on every rank, and changes nothing") {
  test::once_on_ranks(3, [](test::Group& world) {
    sl::ExpertDispatcher dispatcher{world, four_experts};
    sl::ExpertRouting routing = dispatcher.make_routing();
    auto const route = [&](std::vector<std::int64_t> const& last_ranks) {
      std::vector<std::int64_t> const usual{3, 0, 1, 2};
      dispatcher.route(routing, test::upload(world, world.rank() == 2 ? last_ranks : usual),
                       world.stream());
    };
    route({2, 3, 3, 1});
    test::check_throws<sl::ShapeError>([&] { route({0, 1, 1, 0}); },
                                       {"8 of its 12 rows", "rank 0", "is 7", "at least 8"});
    test::check_throws<sl::UsageError>([&] { route({0, 1, 4, 0}); },
                                       {"rank 2", "token 1", "expert 4", "from 0 to 3"});
    test::check_throws<sl::UsageError>([&] { route({-1, 1}); }, {"token 0", "expert -1"});
    test::check_throws<sl::UsageError>([&] { route({1, std::int64_t{1} << 32}); }, {"4294967296"});
    test::check_throws<sl::ShapeError>([&] { route({0, 1, 2}); }, {"3 ids", "Give 2"});
    test::check_throws<sl::ShapeError>([&] { route(std::vector<std::int64_t>(8, 3)); },
                                       {"4 tokens", "max_tokens is 3"});

    auto const rows = test::upload(world, std::vector<float>(21));
    auto const tokens = test::upload(world, std::vector<float>{1, 2, 3, 4, 5, 6});
    dispatcher.dispatch(routing, tokens, rows, world.stream());
    dispatcher.dispatch_backward(routing, rows, tokens, {}, world.stream());
    CHECK(test::download(world, tokens) == std::vector<float>{2, 4, 6, 8, 10, 12});
    route({0, 1, 1, 2});
    CHECK(routing.rows() == std::vector<sl::Index>{7, 3, 2}[world.rank()]);
  });
}

TEST_CASE("a dispatcher refuses wrong options, routings and arrays") {
  test::once_on_ranks(2, [](test::Group& world) {
    auto const make = [&](sl::Index top_k, sl::DType dtype = sl::DType::float32) {
      sl::DispatchOptions options = four_experts;
      options.top_k = top_k;
      options.dtype = dtype;
      return sl::ExpertDispatcher{world, options};
    };
    test::check_throws<sl::UsageError>([&] { make(5); }, {"top_k is 5", "from 1 to 4"});
    test::check_throws<sl::MismatchError>([&] { make(1 + world.rank()); }, {"top_k 1", "top_k 2"});

    sl::ExpertDispatcher dispatcher = make(2);
    sl::ExpertRouting routing = dispatcher.make_routing();
    CHECK(routing.bytes() == sl::routing_bytes(four_experts));
    CHECK(dispatcher.bytes() >= sl::dispatcher_bytes(four_experts, 2));
    if (test::Place::memory != sl::Memory::device)
      CHECK(dispatcher.bytes() == sl::dispatcher_bytes(four_experts, 2));
    auto const memory = test::upload(world, std::vector<float>(30));
    auto const dispatch = [&](std::size_t tokens, std::size_t first_row, std::size_t rows) {
      dispatcher.dispatch(routing, std::span{memory.data(), tokens},
                          std::span{memory.data() + first_row, rows}, world.stream());
    };
    test::check_throws<sl::UsageError>([&] { dispatch(0, 0, 0); }, {"Call route first"});
    auto const ids = test::upload(world, std::vector{0, 3});
    dispatcher.route(routing, ids, world.stream());
    test::check_throws<sl::ShapeError>([&] { dispatch(6, 6, 6); }, {"have 6 elements", "need 3"});
    test::check_throws<sl::ShapeError>([&] { dispatch(3, 3, 5); }, {"room for 1", "has 2"});
    test::check_throws<sl::UsageError>([&] { dispatch(3, 2, 6); }, {"overlap"});
    test::check_throws<sl::UsageError>([&] { (void)routing.rows(2); }, {"has 2 experts"});

    dispatcher = make(2, sl::DType::bfloat16);
    test::check_throws<sl::UsageError>([&] { dispatch(3, 3, 6); }, {"other options"});
    routing = dispatcher.make_routing();
    dispatcher.route(routing, ids, world.stream());
    test::check_throws<sl::UsageError>([&] { dispatch(3, 3, 6); }, {"float32", "the widest"});
  });
}
