#include "interop/c_support.hpp"
#include "support/foreign_tensor.hpp"
#include "support/mailroom.hpp"

namespace {

using test::fails;
using test::succeeds;

/// A unit with a trained, an unused and a frozen tensor, and a buffer. All start as 1.
struct CModel {
  static constexpr std::int64_t length = 131;

  explicit CModel(shardlib_group group) {
    shardlib_model model{};
    succeeds(shardlib_model_create(&model));
    auto const add = [&](char const* name, int role, std::size_t& id) {
      shardlib_model_add_options options{};
      options.first = 1;
      options.role = role;
      succeeds(shardlib_model_add(model, name, 1, &length, &options, &id));
    };
    add("h.weight", SHARDLIB_TRAINED, weight);
    add("h.unused", SHARDLIB_TRAINED, unused);
    add("h.frozen", SHARDLIB_FROZEN, frozen);
    add("buffer", SHARDLIB_BUFFER, buffer);
    succeeds(shardlib_model_add_unit(model, "h", &unit));
    succeeds(shardlib_fsdp_create(group, model, nullptr, &fsdp));
    succeeds(shardlib_model_destroy(model));
    shardlib_optimizer_options options = shardlib_optimizer_defaults(SHARDLIB_SGD);
    options.weight_decay = 0.5;
    succeeds(shardlib_optimizer_create(fsdp, &options, &sgd));
    succeeds(shardlib_optimizer_set_lr(sgd, 0.25, nullptr));
  }

  /// Rank 0 has one token of gradient 4, and rank 1 three of gradient 0: the mean is 1.
  void train(test::Group const& world) const {
    if (world.rank() > 1) {
      succeeds(shardlib_fsdp_idle(fsdp, SHARDLIB_BACKWARD, nullptr));
    } else {
      void* gradient = nullptr;
      succeeds(
          shardlib_fsdp_begin_backward_pass(fsdp, world.rank() == 0 ? 1 : 3, nullptr, nullptr));
      for (std::size_t const each : {std::size_t{0}, unit}) {
        succeeds(shardlib_fsdp_acquire_gradients(fsdp, each, nullptr));
        succeeds(shardlib_fsdp_acquire(fsdp, each, SHARDLIB_BACKWARD, nullptr));
      }
      succeeds(shardlib_fsdp_gradient(fsdp, weight, &gradient));
      test::upload(world, static_cast<float*>(gradient),
                   std::vector<float>(length, world.rank() == 0 ? 4 : 0));
      succeeds(shardlib_fsdp_mark_unused(fsdp, unused, nullptr));
      for (std::size_t const each : {unit, std::size_t{0}}) {
        succeeds(shardlib_fsdp_release(fsdp, each, nullptr));
        succeeds(shardlib_fsdp_finish_backward(fsdp, each, nullptr));
      }
    }
    shardlib_step_report report{};
    succeeds(shardlib_step(sgd, 0, nullptr, &report));
    CHECK((report.skipped == 0 && report.grad_norm == doctest::Approx(std::sqrt(double{length}))));
  }

  [[nodiscard]] bool holds(test::Group const& world, std::size_t id, float value) const {
    DLManagedTensor* whole = nullptr;
    succeeds(shardlib_fsdp_acquire(fsdp, unit, SHARDLIB_FORWARD, nullptr));
    succeeds(shardlib_fsdp_weights_to_dlpack(fsdp, id, &whole));
    auto const values = test::values_of(world, sl::DLPackTensor { whole } -> dl_tensor);
    succeeds(shardlib_fsdp_release(fsdp, unit, nullptr));
    return values == std::vector<float>(length, value);
  }

  void destroy() const {
    succeeds(shardlib_fsdp_destroy(fsdp));
    succeeds(shardlib_optimizer_destroy(sgd));
  }

  std::size_t weight = 0, unused = 0, frozen = 0, buffer = 0, unit = 0;
  shardlib_fsdp fsdp{};
  shardlib_optimizer sgd{};
};

constexpr float after_one_c_step = 1 - 0.25F * (1 + 0.5F);

}  // namespace

TEST_CASE("C trains, saves and loads") {
  test::ScratchFolder const scratch;
  std::string const folder = scratch.path() / "checkpoint";
  test::on_ranks(3, [&](test::Group& world) {
    shardlib_group const group = sl::to_c(world);
    CModel const model{group};
    shardlib_state state{};
    std::int64_t step = 7;
    succeeds(shardlib_state_create(group, &state));
    succeeds(shardlib_group_destroy(group));
    succeeds(shardlib_state_add_fsdp(state, model.fsdp));
    succeeds(shardlib_state_add_optimizer(state, model.sgd));
    succeeds(shardlib_state_add_integer(state, "step", &step));

    model.train(world);
    CHECK(model.holds(world, model.weight, after_one_c_step));
    for (std::size_t const id : {model.unused, model.frozen, model.buffer})
      CHECK(model.holds(world, id, 1));
    succeeds(shardlib_save(state, folder.c_str(), nullptr));
    model.train(world);
    step = 8;
    fails(shardlib_load(state, (folder + "-absent").c_str(), nullptr), SHARDLIB_ERROR_FILE,
          {"-absent"});
    succeeds(shardlib_load(state, folder.c_str(), nullptr));
    CHECK((model.holds(world, model.weight, after_one_c_step) && step == 7));
    model.destroy();
    succeeds(shardlib_state_destroy(state));
  });
}

TEST_CASE("C reshards and reduces DLPack tensors") {
  test::once_on_ranks(2, [](test::Group& world) {
    shardlib_group const group = sl::to_c(world);
    auto const own = static_cast<float>(world.rank());
    test::ForeignTensor row{world, {1, 3}, {own, own + 10, own + 20}};
    std::array<std::int64_t, 2> const shape{2, 3};
    std::array<std::int64_t, 2> offsets{0, 0};
    shardlib_tensor rows{};
    shardlib_tensor columns{};
    auto const adopt = [&] {
      return shardlib_tensor_from_dlpack(group, "t", 2, shape.data(), offsets.data(), &row.managed,
                                         &rows);
    };
    fails(adopt(), SHARDLIB_ERROR_SHAPE, {"overlap"});
    offsets[0] = world.rank();
    succeeds(adopt());
    succeeds(shardlib_tensor_create(group, "t", SHARDLIB_FLOAT32, 2, shape.data(), -1, &columns));
    succeeds(shardlib_tensor_reshard_into(rows, columns));
    DLManagedTensor* local = nullptr;
    succeeds(shardlib_tensor_to_dlpack(columns, offsets.data(), &local));
    CHECK(row.deletions == 0);
    succeeds(shardlib_tensor_destroy(rows));
    succeeds(shardlib_tensor_destroy(columns));
    CHECK((row.deletions == 1 && offsets[0] == 0 && offsets[1] == 2 * world.rank()));
    CHECK(test::values_of(
              world, sl::DLPackTensor { local } -> dl_tensor) ==
          (world.rank() == 0 ? std::vector<float>{0, 10, 1, 11} : std::vector<float>{20, 21}));

    test::ForeignTensor const both{world, {6}, std::vector<float>(6)};
    DLTensor const* const part = &row.managed.dl_tensor;
    DLTensor const* const whole = &both.managed.dl_tensor;
    succeeds(shardlib_all_gather(group, part, whole, nullptr));
    succeeds(shardlib_all_reduce(group, whole, whole, SHARDLIB_SUM, nullptr));
    succeeds(shardlib_reduce_scatter(group, whole, part, SHARDLIB_MAX, nullptr));
    succeeds(shardlib_broadcast(group, part, 1, nullptr));
    CHECK(test::values_of(world, *part) == std::vector<float>{2, 22, 42});
    fails(shardlib_all_gather(group, part, part, nullptr), SHARDLIB_ERROR_SHAPE,
          {"3 elements, but needs 6"});
    fails(shardlib_all_reduce(group, part, part, 3, nullptr), SHARDLIB_ERROR_USAGE,
          {"shardlib_reduce_op 3"});
    succeeds(shardlib_group_destroy(group));
  });
}

TEST_CASE("null and stale C handles, and null arguments, are errors") {
  test::once_on_ranks(1, [](test::Group& world) {
    constexpr int usage = SHARDLIB_ERROR_USAGE;
    shardlib_group const group = sl::to_c(world);
    CModel const model{group};
    void* data = nullptr;
    fails(shardlib_barrier({}, nullptr), usage, {"shardlib_group is null"});
    fails(shardlib_fsdp_release({group.id}, 0, nullptr), usage, {"shardlib_fsdp", "never made"});
    fails(shardlib_model_create(nullptr), usage, {"`model` is null"});
    fails(shardlib_broadcast(group, nullptr, 0, nullptr), usage, {"`data` is null"});
    fails(shardlib_fsdp_acquire(model.fsdp, 2, SHARDLIB_FORWARD, nullptr), usage, {"no unit 2"});
    fails(shardlib_fsdp_release(model.fsdp, 1, nullptr), usage, {"Pair each acquire"});
    fails(shardlib_fsdp_weights(model.fsdp, 99, &data), usage, {"not from this model"});
    fails(shardlib_fsdp_weights(model.fsdp, model.weight, &data), usage,
          {"'h.weight' is not whole"});
    fails(shardlib_fsdp_gradient(model.fsdp, model.frozen, &data), usage, {"is frozen"});
    fails(shardlib_step(model.sgd, -1, nullptr, nullptr), usage, {"max_norm is -1"});
    CHECK(data == nullptr);
    shardlib_optimizer_options later = shardlib_optimizer_defaults(SHARDLIB_SGD);
    later.reserved[3] = 5;
    shardlib_optimizer unmade{};
    fails(shardlib_optimizer_create(model.fsdp, &later, &unmade), usage, {"reserved[3] is 5"});
    shardlib_group_options const unknown{0, 0, {}, 0, 0, 0, 0, {1}};
    auto const idle = [](shardlib_group /*world*/, void* /*context*/) { return 0; };
    fails(shardlib_launch(1, &unknown, idle, nullptr), usage, {"reserved[0] is 1"});

    DLManagedTensor* buffer = nullptr;
    succeeds(shardlib_fsdp_weights_to_dlpack(model.fsdp, model.buffer, &buffer));
    model.destroy();
    succeeds(shardlib_group_destroy(group));
    CHECK(test::values_of(world, sl::DLPackTensor { buffer } -> dl_tensor).back() == 1);
    fails(shardlib_step(model.sgd, 0, nullptr, nullptr), usage,
          {"shardlib_optimizer was destroyed"});
    fails(shardlib_group_destroy(group), usage, {"shardlib_group was destroyed"});
  });
}

TEST_CASE("a C rank's error reaches the launcher with its code") {
  auto const body = [](shardlib_group world, void* /*context*/) {
    return shardlib_fsdp_create(world, {}, nullptr, nullptr);
  };
  fails(shardlib_launch(1, nullptr, body, nullptr), SHARDLIB_ERROR_USAGE,
        {"rank 0 failed", "shardlib_model is null"});
}

#ifndef SHARDLIB_C_ON_CUDA
TEST_CASE("C trains over the caller's transport and allocator") {
  struct Rank {
    test::Mailroom* mailroom;
    int rank;
    std::size_t live_bytes = 0;
    bool is_full = false;
  };
  auto const exchange = [](void* context, shardlib_message const* sends, std::size_t send_count,
                           shardlib_message const* receives, std::size_t receive_count,
                           std::int64_t timeout_ms) {
    auto const& self = *static_cast<Rank*>(context);
    std::array<std::vector<sl::Message>, 2> lists;
    for (auto const& m : std::span{sends, send_count})
      lists[0].push_back({m.peer, m.data, m.bytes});
    for (auto const& m : std::span{receives, receive_count})
      lists[1].push_back({m.peer, m.data, m.bytes});
    self.mailroom->exchange(self.rank, lists[0], lists[1], std::chrono::milliseconds{timeout_ms});
    return self.is_full ? 42 : 0;
  };
  auto const allocate = [](void* context, std::size_t bytes, void* /*stream*/) -> void* {
    auto& self = *static_cast<Rank*>(context);
    if (self.is_full) return nullptr;
    self.live_bytes += bytes;
    return ::operator new(bytes, std::align_val_t{64});
  };
  auto const deallocate = [](void* context, void* data, std::size_t bytes, void* /*stream*/) {
    static_cast<Rank*>(context)->live_bytes -= bytes;
    ::operator delete(data, std::align_val_t{64});
  };

  test::Mailroom mailroom;
  test::once_on_ranks(3, [&](test::Group& threads) {
    Rank self{&mailroom, threads.rank()};
    shardlib_transport const transport{threads.rank(), 3, &self, exchange, {}};
    shardlib_group_options const options{60'000, 1, {&self, allocate, deallocate}, 0, 0, 0, 0, {}};
    shardlib_group group{};
    shardlib_group alone{};
    succeeds(shardlib_group_from_transport(&transport, &options, &group));
    succeeds(shardlib_group_split(group, threads.rank(), 0, &alone));
    int rank = -1;
    int size = -1;
    succeeds(shardlib_group_rank(group, &rank));
    succeeds(shardlib_group_size(group, &size));
    CHECK((rank == threads.rank() && size == 3));
    CModel const model{group};
    model.train(threads);
    CHECK((model.holds(threads, model.weight, after_one_c_step) && self.live_bytes > 0));
    model.destroy();

    self.is_full = true;
    shardlib_tensor tensor{};
    fails(shardlib_tensor_create(alone, "t", SHARDLIB_INT8, 1, &CModel::length, 0, &tensor),
          SHARDLIB_ERROR_OUT_OF_MEMORY, {"allocator refused"});
    fails(shardlib_barrier(group, nullptr), SHARDLIB_ERROR_TRANSPORT, {"barrier", "returned 42"});
    for (shardlib_group const each : {group, alone}) succeeds(shardlib_group_destroy(each));
    CHECK(self.live_bytes == 0);
  });
}
#endif

TEST_CASE("a null stream is in order with the default stream") {
  test::once_on_ranks(2, [](test::Group& world) {
    shardlib_group const group = sl::to_c(world);
    test::ForeignTensor const sums{world, {1}, {0}};
    auto const ones = test::upload(world, std::vector{1.0F, 0.0F});
    world.synchronize(world.stream());
    DLTensor const* const tensor = &sums.managed.dl_tensor;
    test::Stream const usual = test::default_stream();
    test::Place::copy(tensor->data, ones.data(), sizeof(float), usual);
    succeeds(shardlib_all_reduce(group, tensor, tensor, SHARDLIB_SUM, nullptr));
    test::Place::copy(ones.data() + 1, tensor->data, sizeof(float), usual);
    world.synchronize(usual);
    CHECK(test::download(world, ones)[1] == 2);
    succeeds(shardlib_group_destroy(group));
  });
}
