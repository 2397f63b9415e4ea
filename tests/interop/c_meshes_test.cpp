#include <map>

#include "interop/c_support.hpp"

namespace {

using test::fails;
using test::Owned;
using test::succeeds;

/// Two key-value heads of 3, with three query heads each.
constexpr std::array<shardlib_segment, 3> qkv_segments{
    {{18, 3, 0, {}}, {6, 0, 1, {}}, {6, 0, 1, {}}}};
constexpr std::array<shardlib_segment, 2> gate_up_segments{{{7, 0, 0, {}}, {7, 0, 0, {}}}};

struct PlacedTensor {
  char const* name;
  std::array<std::int64_t, 2> shape;
  shardlib_layout layout;
};

constexpr std::array<PlacedTensor, 5> placed_tensors{{
    {"qkv", {30, 11}, {"tensor", SHARDLIB_LAYOUT_SPLIT, 0, qkv_segments.data(), 3, 2, {}}},
    {"gate_up", {13, 14}, {"tensor", SHARDLIB_LAYOUT_SPLIT, 1, gate_up_segments.data(), 2, 0, {}}},
    {"down", {37, 3}, {"tensor", SHARDLIB_LAYOUT_SPLIT, 1, nullptr, 0, 0, {}}},
    {"norm", {1, 67}, {"tensor", SHARDLIB_LAYOUT_PARTIAL_GRADIENT, 0, nullptr, 0, 0, {}}},
    {"bias", {1, 5}, {"tensor", SHARDLIB_LAYOUT_REPLICATED, 0, nullptr, 0, 0, {}}},
}};

/// Whole tensors by id, and within each by the row-major position of an element.
using Elements = std::array<std::map<sl::Index, float>, placed_tensors.size()>;

/// Those tensors on data x tensor ranks, with AdamW or with an updater.
class PlacedNet {
 public:
  PlacedNet(test::Group const& world, int degree, bool has_updater)
      : group{sl::to_c(world)}, world_{world}, degree_{degree} {
    Owned<shardlib_model> model;
    Owned<shardlib_mesh> mesh;
    succeeds(shardlib_model_create(&model));
    for (PlacedTensor const& tensor : placed_tensors) {
      std::size_t id = 0;
      succeeds(shardlib_model_add(model, tensor.name, 2, tensor.shape.data(), nullptr, &id));
      succeeds(shardlib_model_place(model, id, &tensor.layout));
    }
    std::array<shardlib_mesh_axis, 2> const axes{
        {{"batch", world.size() / degree}, {"tensor", degree}}};
    succeeds(shardlib_mesh_create(group, axes.data(), axes.size(), &mesh));
    succeeds(shardlib_mesh_coordinate(mesh, "tensor", &place_));
    shardlib_fsdp_options options{};
    options.data_axes = &axes[0].name;
    options.data_axis_count = 1;
    options.initial_values = [](void*, size_t id, int64_t first, int64_t count, float* values) {
      for (int64_t i = 0; i < count; ++i) values[i] = first_value(id, first + i);
      return 0;
    };
    succeeds(shardlib_fsdp_create_on_mesh(mesh, model, &options, &fsdp));
    succeeds(shardlib_fsdp_data_group(fsdp, &data_group_));
    succeeds(shardlib_state_create(group, &state));
    succeeds(shardlib_state_add_fsdp(state, fsdp));
    if (has_updater) {
      std::array const names{"fast", "slow"};
      shardlib_updater_options const own{names.data(), 2, {1, 0, 0, {}}, {}};
      succeeds(shardlib_updater_create(fsdp, &own, &updater_));
      succeeds(shardlib_state_add_updater(state, updater_));
    } else {
      succeeds(shardlib_optimizer_create(fsdp, nullptr, &adamw_));
      succeeds(shardlib_state_add_optimizer(state, adamw_));
    }
  }

  static float first_value(std::size_t id, sl::Index element) {
    return std::sin(static_cast<float>(element + 1) * static_cast<float>(id + 1));
  }

  /// A step of six micro-batches. It returns the norm.
  double step(int number) {
    int data_rank = 0;
    int data_ranks = 0;
    succeeds(shardlib_group_rank(data_group_, &data_rank));
    succeeds(shardlib_group_size(data_group_, &data_ranks));
    for (int batch = data_rank; batch < 6; batch += data_ranks) backward({batch, number});
    shardlib_step_report report{};
    succeeds(updater_.id != 0 ? shardlib_updater_step(updater_, update, &world_, nullptr, &report)
                              : shardlib_step(adamw_, 1, nullptr, &report));
    CHECK((report.total_weight == 27 && report.updates == number + 1));
    return report.grad_norm;
  }

  /// What this rank's engine sees.
  [[nodiscard]] Elements weights() const {
    Elements seen;
    succeeds(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_FORWARD, nullptr));
    for (std::size_t id = 0; id < seen.size(); ++id) {
      std::vector<float> const values = local_weights(id);
      for (std::size_t i = 0; Element const& element : elements_of(id))
        seen[id][element.position] = values.at(i++);
    }
    succeeds(shardlib_fsdp_release(fsdp, 0, nullptr));
    return seen;
  }

  Owned<shardlib_group> group;
  Owned<shardlib_fsdp> fsdp;
  Owned<shardlib_state> state;

 private:
  struct Element {
    sl::Index position;
    /// How much of its gradient this rank finds.
    float share;
  };

  /// The elements of a local tensor, in its order.
  [[nodiscard]] std::vector<Element> elements_of(std::size_t id) const {
    shardlib_local_tensor local{};
    succeeds(shardlib_fsdp_local(fsdp, id, &local));
    std::map<std::pair<sl::Index, sl::Index>, Element> ordered;
    for (shardlib_local_part const& part : std::span{local.parts, local.part_count}) {
      float share = 1;
      if (id == 0 && part.has_copies != 0) share = part.primary != 0 ? 0.25F : 0.75F;
      if (id == 3)
        share = static_cast<float>(2 * place_ + 1) / static_cast<float>(degree_ * degree_);
      for (sl::Index i = 0; i < part.sizes[0] * part.sizes[1]; ++i) {
        sl::Index const row = part.offsets[0] + i / part.sizes[1];
        sl::Index const column = part.offsets[1] + i % part.sizes[1];
        ordered[{row, column}] = {row * placed_tensors.at(id).shape[1] + column, share};
      }
    }
    CHECK(std::ssize(ordered) == local.shape[0] * local.shape[1]);
    std::vector<Element> elements;
    for (auto const& each : ordered) elements.push_back(each.second);
    return elements;
  }

  /// It trusts only the shape of the DLPack tensor.
  [[nodiscard]] std::vector<float> local_weights(std::size_t id) const {
    DLManagedTensor* lent = nullptr;
    succeeds(shardlib_fsdp_weights_to_dlpack(fsdp, id, &lent));
    DLTensor const& view = lent->dl_tensor;
    auto values =
        test::download(world_, static_cast<float*>(view.data), view.shape[0] * view.shape[1]);
    lent->deleter(lent);
    return values;
  }

  void backward(test::NetBatch const& batch) const {
    succeeds(shardlib_fsdp_begin_backward_pass(fsdp, batch.weight(), nullptr, nullptr));
    succeeds(shardlib_fsdp_acquire_gradients(fsdp, 0, nullptr));
    succeeds(shardlib_fsdp_acquire(fsdp, 0, SHARDLIB_BACKWARD, nullptr));
    for (std::size_t id = 0; id < placed_tensors.size(); ++id) {
      std::vector<float> values = local_weights(id);
      std::vector<Element> const elements = elements_of(id);
      DLManagedTensor* lent = nullptr;
      succeeds(shardlib_fsdp_gradient_to_dlpack(fsdp, id, &lent));
      REQUIRE(values.size() == elements.size());
      CHECK(lent->dl_tensor.shape[0] * lent->dl_tensor.shape[1] == std::ssize(values));
      for (std::size_t i = 0; i < values.size(); ++i) {
        auto const position = static_cast<std::size_t>(elements[i].position);
        values[i] = elements[i].share * batch.gradient(id, position, values[i]);
      }
      test::upload(world_, static_cast<float*>(lent->dl_tensor.data), values);
      world_.synchronize(world_.stream());
      lent->deleter(lent);
    }
    succeeds(shardlib_fsdp_release(fsdp, 0, nullptr));
    succeeds(shardlib_fsdp_finish_backward(fsdp, 0, nullptr));
  }

  /// Two momenta that differ, so that a mix-up of the arrays shows.
  static void update(void* context, shardlib_parameter const* parameters, std::size_t count,
                     std::int64_t /*number*/, void* /*stream*/) {
    auto const& world = *static_cast<test::Group*>(context);
    for (shardlib_parameter const& each : std::span{parameters, count}) {
      auto weights = test::download(world, each.weights, each.count);
      auto const gradient = test::download(world, each.gradient, each.count);
      for (int const k : {0, 1}) {
        auto moment = test::download(world, each.state[k], each.count);
        for (std::size_t i = 0; i < weights.size(); ++i) {
          moment[i] = moment[i] * (k == 0 ? 0.5F : 0.9F) + gradient[i];
          weights[i] -= moment[i];
        }
        test::upload(world, each.state[k], moment);
        world.synchronize(world.stream());
      }
      test::upload(world, each.weights, weights);
      world.synchronize(world.stream());
    }
  }

  test::Group world_;
  int degree_;
  int place_ = 0;
  Owned<shardlib_group> data_group_;
  Owned<shardlib_optimizer> adamw_;
  Owned<shardlib_updater> updater_;
};

void check_same_elements(Elements const& found, Elements const& expected) {
  float worst = 0;
  for (std::size_t id = 0; id < found.size(); ++id) {
    for (auto const& [position, value] : found[id])
      worst = std::max(worst, std::abs(value - expected[id].at(position)));
  }
  CHECK(worst < 1e-5F);
}

}  // namespace

TEST_CASE("in C, a run on a mesh follows one rank's, and resumes on another mesh") {
  test::ScratchFolder const scratch;
  for (bool const has_updater : {false, true}) {
    std::string const folder = scratch.path() / (has_updater ? "updater" : "adamw");
    // A back end may run its ranks in other processes, so each makes the reference for itself.
    for (auto const& [ranks, degree, first] : {std::array{4, 4, 0}, {6, 2, 2}, {1, 1, 4}}) {
      test::once_on_ranks(ranks, [&, tensor = degree, from = first](test::Group& world) {
        PlacedNet alone{world.split(world.rank()).value_or(world), 1, has_updater};
        PlacedNet net{world, tensor, has_updater};
        Elements const first_values = net.weights();
        for (auto const& [position, value] : first_values[1])
          CHECK(value == PlacedNet::first_value(1, position));
        for (int step = 0; step < from; ++step) alone.step(step);
        if (from > 0) succeeds(shardlib_load(net.state, folder.c_str(), nullptr));
        for (int const step : {from, from + 1})
          CHECK(net.step(step) == doctest::Approx(alone.step(step)));
        check_same_elements(net.weights(), alone.weights());
        succeeds(shardlib_save(net.state, folder.c_str(), nullptr));
      });
    }
  }
}

TEST_CASE("in C, a mesh gives each rank its boxes, and refuses what needs one piece") {
  test::once_on_ranks(4, [](test::Group& world) {
    PlacedNet const net{world, 4, false};
    auto const rank = static_cast<std::size_t>(world.rank());
    shardlib_local_tensor qkv{};
    succeeds(shardlib_fsdp_local(net.fsdp, 0, &qkv));
    REQUIRE((qkv.ndim == 2 && qkv.part_count == 3 && qkv.joined_dim == 0));
    CHECK(qkv.shape[0] == std::array{12, 9, 12, 9}.at(rank));
    CHECK(qkv.parts[0].offsets[0] == std::array{0, 6, 9, 15}.at(rank));
    CHECK(qkv.parts[2].offsets[0] == std::array{24, 24, 27, 27}.at(rank));

    std::int64_t first = 0;
    std::int64_t count = 0;
    succeeds(shardlib_even_share(3, world.rank(), 4, &first, &count));
    CHECK((first == world.rank() && count == (rank < 3 ? 1 : 0)));
    fails(shardlib_even_share(3, 4, 4, &first, &count), SHARDLIB_ERROR_USAGE, {"place 4 of 4"});

    shardlib_shard piece{};
    DLManagedTensor* lent = nullptr;
    succeeds(shardlib_fsdp_shard_to_dlpack(net.fsdp, 2, SHARDLIB_VALUES, &piece, &lent));
    CHECK((piece.shape[1] == 3 && piece.offsets[1] == first && piece.count == 37 * count));
    CHECK(lent->dl_tensor.shape[0] == piece.count);
    lent->deleter(lent);
    fails(shardlib_fsdp_shard_to_dlpack(net.fsdp, 0, SHARDLIB_VALUES, &piece, &lent),
          SHARDLIB_ERROR_USAGE, {"'qkv'", "shardlib_fsdp_begin_access"});
    fails(shardlib_fsdp_free_gradient_shards(net.fsdp), SHARDLIB_ERROR_USAGE, {"'tensor' of 4"});
    fails(shardlib_fsdp_local(net.fsdp, 5, &qkv), SHARDLIB_ERROR_USAGE, {"not from this model"});
  });
}

TEST_CASE("in C, a mesh or a layout that cannot work is refused on every rank") {
  test::once_on_ranks(3, [](test::Group& world) {
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_mesh> mesh;
    shardlib_mesh_axis axis{world.rank() == 1 ? nullptr : "tensor", 2};
    fails(shardlib_mesh_create(group, &axis, 1, &mesh), SHARDLIB_ERROR_USAGE, {"axes[i].name"});
    axis.name = "tensor";
    fails(shardlib_mesh_create(group, &axis, 1, &mesh), SHARDLIB_ERROR_SHAPE, {"mesh of 3 ranks"});
    axis.size = 3;
    succeeds(shardlib_mesh_create(group, &axis, 1, &mesh));
    Owned<shardlib_group> line;
    fails(shardlib_mesh_along(mesh, "data", &line), SHARDLIB_ERROR_USAGE, {"no axis 'data'"});

    Owned<shardlib_model> model;
    auto [name, shape, layout] = placed_tensors[0];
    std::size_t id = 0;
    succeeds(shardlib_model_create(&model));
    succeeds(shardlib_model_add(model, name, 2, shape.data(), nullptr, &id));
    layout.kind = SHARDLIB_LAYOUT_REPLICATED;
    fails(shardlib_model_place(model, id, &layout), SHARDLIB_ERROR_USAGE, {"is no split"});
    layout.kind = 3;
    fails(shardlib_model_place(model, id, &layout), SHARDLIB_ERROR_USAGE, {"layout_kind 3"});
    succeeds(shardlib_model_place(model, id, &placed_tensors[0].layout));
    Owned<shardlib_fsdp> fsdp;
    fails(shardlib_fsdp_create_on_mesh(mesh, model, nullptr, &fsdp), SHARDLIB_ERROR_USAGE,
          {"'qkv'", "'tensor'", "2 groups"});
    fails(shardlib_fsdp_create(group, model, nullptr, &fsdp), SHARDLIB_ERROR_USAGE,
          {"'qkv'", "no such axis"});
  });
}
