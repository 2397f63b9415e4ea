#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <deque>
#include <optional>

#include "support/layouts.hpp"
#include "support/toy_engine.hpp"

namespace test {
namespace {

/// The toy model in bf16, with each tensor cut along its last dimension.
struct Server {
  explicit Server(Group const& servers) {
    sl::Model<> const model = toy_model();
    for (sl::TensorInfo const& tensor : model.tensors()) {
      // It knows the tied embedding by its other name.
      std::string const name = tensor.aliases.empty() ? tensor.name : tensor.aliases[0];
      sl::ChunkSpec const spec{std::max(tensor.shape.ndim() - 1, 0)};
      holdings.add(
          tensors.emplace_back(sl::zeros<sl::bf16>(servers, spec, tensor.shape, {.name = name})));
    }
  }

  std::deque<sl::ShardedTensor<sl::bf16, sl::ChunkSpec, Place>> tensors;
  sl::Holdings holdings;
};

/// The weights that a model computes with, end to end.
std::vector<float> computed_with(ToyEngine<ExactBf16>& engine) {
  engine.forward(engine.world.stream());
  return download(engine.world, engine.saved);
}

void check_hand_over(Group const& world, sl::Range trainers, sl::Range servers,
                     sl::Strategy strategy) {
  auto const group_of = [&](sl::Range ranks) {
    return world.split(ranks.begin <= world.rank() && world.rank() < ranks.end ? 0 : -1);
  };
  std::optional<Group> const training = group_of(trainers);
  std::optional<Group> const serving = group_of(servers);
  Group const alone = world.split(world.rank()).value_or(world);
  std::unique_ptr<ToyEngine<ExactBf16>> trainer;
  std::unique_ptr<Server> server;
  if (training)
    trainer = std::make_unique<ToyEngine<ExactBf16>>(*training,
                                                     sl::ShardingOptions{.strategy = strategy});
  if (serving) server = std::make_unique<Server>(*serving);
  ToyEngine<ExactBf16> reference{alone, {}};

  sl::Transfer transfer{world, trainer ? sl::Holdings{trainer->fsdp} : sl::Holdings{},
                        server ? server->holdings : sl::Holdings{}};
  // The trainers are a step ahead by the time that the servers look.
  if (trainer) trainer->step(2, world.stream());
  for (int step = 0; step < 3; ++step) {
    transfer.run(world.stream());
    if (trainer) trainer->step(2, world.stream());
    if (!server) continue;
    reference.step(2, world.stream());
    std::vector<float> const expected = computed_with(reference);
    Index wrong = 0;
    for (std::size_t i = 0; i < server->tensors.size(); ++i) {
      for_each_value(server->tensors[i], [&](Index position, sl::bf16 value) {
        wrong += expected[reference.starts[i] + position] != value;
      });
    }
    CHECK(wrong == 0);
  }
  world.synchronize(world.stream());
}

TEST_CASE("servers get each step's weights, and never a later one's") {
  on_ranks(4,
           [](Group& world) { check_hand_over(world, {0, 2}, {2, 4}, sl::Strategy::full_shard); });
  once_on_ranks(4, [](Group& world) {
    check_hand_over(world, {0, 3}, {2, 4}, sl::Strategy::full_shard);
    check_hand_over(world, {2, 4}, {0, 3}, sl::Strategy::no_shard);
  });
}

TEST_CASE("a hand-over in mid-step, or into gathered weights, is refused at both ends") {
  once_on_ranks(2, [](Group& world) {
    bool const trains = world.rank() == 0;
    ToyEngine<ExactBf16> engine{world.split(world.rank()).value_or(world),
                                {.seed = trains ? 1U : 2U}};
    sl::Holdings const own{engine.fsdp};
    sl::Transfer transfer{world, trains ? own : sl::Holdings{}, trains ? sl::Holdings{} : own};
    auto const run = [&] { transfer.run(world.stream()); };
    std::vector<float> const before = computed_with(engine);
    if (trains) engine.backward(0, world.stream());
    check_throws<sl::UsageError>(run, {"rank 0", "`discard`"});
    if (trains) sl::discard(engine.adamw, world.stream());
    if (trains) check_throws<sl::UsageError>(run, {"rank 1"});
    if (!trains) {
      auto const kept = engine.fsdp.keep_gathered();
      check_throws<sl::UsageError>(run, {"rank 1"});
    }
    CHECK(computed_with(engine) == before);
    run();
    CHECK((computed_with(engine) == before) == trains);
  });
}

TEST_CASE("transfers, exports and state dicts read a model's buffers from its first rank") {
  ScratchFolder const folder;
  once_on_ranks(3, [&](Group& world) {
    sl::Model model;
    model.add("matrix", {300}, sl::init::Zeros{});
    auto const statistics = model.add_buffer("statistics", {5}, sl::init::Zeros{});
    sl::FullySharded<ExactFp32, Place> fsdp{world, model, sl::wrap::None{}};
    upload(world, fsdp.buffer<float>(statistics).data(),
           std::vector(5, 10.0F + float(world.rank())));
    auto copy = sl::zeros<float>(world, sl::ReplicatedSpec{}, {5}, {.name = "statistics"});
    sl::Transfer{world, fsdp, copy}.run(world.stream());
    for_each_value(copy, [](Index /*position*/, float value) { CHECK(value == 10); });
    sl::StateDict const dict = sl::state_dict(world, sl::FullView({.offload_to_host = true}, fsdp));
    CHECK(dict.tensors.at("statistics").view<float>()[4] == 10);
    sl::export_weights(world, folder.path(), fsdp, {.max_file_bytes = 1200});
    std::vector<float> exported(5);
    sl::TensorFiles{folder.path()}.read<float>("statistics", {0, 5}, exported);
    CHECK(exported == std::vector(5, 10.0F));
  });
}

TEST_CASE("a model that a transfer fills computes with the new weights") {
  on_ranks(3, [](Group& world) {
    ToyEngine<ExactBf16> teacher{world, {.strategy = sl::Strategy::no_shard}};
    ToyEngine<ExactBf16> pupil{world, {}};
    sl::Transfer transfer{world, teacher.fsdp, pupil.fsdp};
    teacher.step(3, world.stream());
    CHECK(computed_with(pupil) != computed_with(teacher));
    transfer.run(world.stream());
    CHECK(computed_with(pupil) == computed_with(teacher));
    pupil.backward(0, world.stream());
    check_throws<sl::UsageError>([&] { transfer.run(world.stream()); }, {"`discard`"});
    sl::step(pupil.adamw, sl::Clip<sl::L2>{1}, world.stream());
    world.synchronize(world.stream());
  });
}

}  // namespace
}  // namespace test
