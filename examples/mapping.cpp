// Two trainers keep q, k and v apart. They hand them to two servers, which keep each layer's three
// in one matrix that is transposed, and padded from 12 columns to 16.

#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <cstdio>

void as_trained(sl::Listing& tensors) {
  tensors.trim("h.*.qkv", 1, 12);
  tensors.transpose("h.*.qkv", 0, 1);
  tensors.split("h.{i}.qkv", 0, {{"h.{i}.q", 8}, "h.{i}.k", "h.{i}.v"});
}

void train(sl::Group<> const& world, sl::Group<> const& trainers) {
  sl::Model model;
  model.add("h.0.q", {8, 5}, sl::init::Full{1});
  model.add("h.0.k", {2, 5}, sl::init::Full{2});
  model.add("h.0.v", {2, 5}, sl::init::Full{3});
  sl::FullySharded fsdp{trainers, model, sl::wrap::None{}};

  sl::Transfer send{world, fsdp, {}};
  send.run(world.stream());
}

void serve(sl::Group<> const& world, sl::Group<> const& servers) {
  auto const qkv = sl::ones<sl::bf16>(servers, sl::ChunkSpec{}, {5, 16}, {.name = "h.0.qkv"});

  sl::Transfer receive{world, {}, sl::holdings_of(servers, sl::mapped(qkv, as_trained))};
  receive.run(world.stream());

  sl::bf16 const* const row = qkv.local_shards()[0].view.data();
  if (servers.rank() == 0 && row[11] == 3.0F)
    std::printf("the server has the last row of v, and %g after it\n", float{row[12]});
}

int main() {
  sl::launch(4, [](sl::Group<>& world) {
    bool const is_trainer = world.rank() < 2;
    (is_trainer ? train : serve)(world, world.split(is_trainer ? 0 : 1).value_or(world));
  });
}
