#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "support/harness.hpp"

#include TEST_C_IMPLEMENTATION

namespace test {

inline void succeeds(int status) {
  CHECK_MESSAGE(status == SHARDLIB_OK, std::string{shardlib_last_error()});
}

inline void fails(int status, int expected, std::initializer_list<std::string_view> parts) {
  CHECK(status == expected);
  check_message(shardlib_last_error(), parts);
}

inline int destroy(shardlib_group handle) { return shardlib_group_destroy(handle); }
inline int destroy(shardlib_mesh handle) { return shardlib_mesh_destroy(handle); }
inline int destroy(shardlib_redistributor handle) { return shardlib_redistributor_destroy(handle); }
inline int destroy(shardlib_split_lookup handle) { return shardlib_split_lookup_destroy(handle); }
inline int destroy(shardlib_cross_entropy handle) { return shardlib_cross_entropy_destroy(handle); }
inline int destroy(shardlib_split_sampler handle) { return shardlib_split_sampler_destroy(handle); }
inline int destroy(shardlib_model handle) { return shardlib_model_destroy(handle); }
inline int destroy(shardlib_fsdp handle) { return shardlib_fsdp_destroy(handle); }
inline int destroy(shardlib_optimizer handle) { return shardlib_optimizer_destroy(handle); }
inline int destroy(shardlib_updater handle) { return shardlib_updater_destroy(handle); }
inline int destroy(shardlib_scaler handle) { return shardlib_scaler_destroy(handle); }
inline int destroy(shardlib_ema handle) { return shardlib_ema_destroy(handle); }
inline int destroy(shardlib_state handle) { return shardlib_state_destroy(handle); }
inline int destroy(shardlib_run handle) { return shardlib_run_destroy(handle); }
inline int destroy(shardlib_files handle) { return shardlib_files_destroy(handle); }
inline int destroy(shardlib_transfer handle) { return shardlib_transfer_destroy(handle); }
inline int destroy(shardlib_plan handle) { return shardlib_plan_destroy(handle); }
inline int destroy(shardlib_tables handle) { return shardlib_tables_destroy(handle); }
inline int destroy(shardlib_lookup handle) { return shardlib_lookup_destroy(handle); }

/// A C handle that is destroyed at the end of its scope, if it was ever made.
template <class Handle>
struct Owned : Handle {
  explicit Owned(Handle made = {}) : Handle{made} {}
  Owned(Owned const&) = delete;
  Owned& operator=(Owned const&) = delete;
  ~Owned() { reset(); }

  void reset() {
    if (this->id != 0) succeeds(destroy(Handle{std::exchange(this->id, 0)}));
  }
};

/// The tensors of the model that these suites train. Tensor i is alone in unit i, but for the last,
/// which shares the unit before it.
inline std::array<sl::TensorInfo, 4> const net_tensors{
    {{"head", {3, 11}}, {"h.0.weight", {7, 19}}, {"h.1.weight", {5, 29}}, {"h.1.bias", {67}}}};
inline constexpr std::size_t net_units = 3;

inline sl::Model<> net_model() {
  sl::Model<> model;
  for (sl::TensorInfo const& tensor : net_tensors)
    model.add(tensor.name, tensor.shape, sl::init::Normal{0, 1});
  return model;
}

/// One rank's share of a step. The ranks' weights differ, so that a mean differs from a sum.
struct NetBatch {
  int rank;
  int step;
  float scale = 1;

  [[nodiscard]] float weight() const { return static_cast<float>(rank + 2); }
  [[nodiscard]] float gradient(std::size_t tensor, std::size_t element, float value) const {
    auto const noise = static_cast<int>((element * 7 + tensor) % 13) - 6 + rank - step;
    return scale * (value + static_cast<float>(noise)) / 8;
  }

  template <class Param>
  void write(Group const& world, std::size_t tensor, Param const* weights, Param* to) const {
    std::vector<Param> values = download(world, weights, net_tensors.at(tensor).shape.numel());
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<Param>(gradient(tensor, i, static_cast<float>(values[i])));
    upload(world, to, values);
    world.synchronize(world.stream());
  }
};

/// Appends what a rank holds of each shard, as bytes.
inline std::vector<std::byte> bytes_in(Group const& world, std::span<shardlib_shard const> shards) {
  std::vector<std::byte> all;
  for (shardlib_shard const& shard : shards) {
    auto const size = static_cast<Index>(sl::size_of(static_cast<sl::DType>(shard.dtype)));
    auto const own = download(world, static_cast<std::byte*>(shard.data), shard.count * size);
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

template <sl::ShardSource Source>
std::vector<std::byte> bytes_in(Group const& world, Source& source) {
  source.begin_access(world.stream());
  std::vector<shardlib_shard> listed;
  for (sl::Shard const& shard : source.shards()) {
    listed.emplace_back().data = shard.data;
    listed.back().count = shard.part.size();
    listed.back().dtype = static_cast<int>(shard.dtype);
  }
  return bytes_in(world, listed);
}

/// That model, through the C interface.
template <class Param = float>
struct CNet {
  explicit CNet(Group const& on, shardlib_fsdp_options options = {})
      : world{on}, group{sl::to_c(on)} {
    Owned<shardlib_model> model;
    shardlib_model_add_options normal{};
    normal.init = SHARDLIB_INIT_NORMAL;
    normal.second = 1;
    std::size_t number = 0;
    succeeds(shardlib_model_create(&model));
    for (sl::TensorInfo const& tensor : net_tensors) {
      succeeds(shardlib_model_add(model, tensor.name.c_str(), tensor.shape.ndim(),
                                  tensor.shape.begin(), &normal, &number));
    }
    for (char const* const prefix : {"h.0", "h.1"})
      succeeds(shardlib_model_add_unit(model, prefix, &number));
    options.param_dtype = static_cast<int>(sl::dtype_of<Param>);
    succeeds(shardlib_fsdp_create(group, model, &options, &fsdp));
  }

  void backward(NetBatch const& batch) const {
    backward(batch,
             [&](std::size_t unit) { return shardlib_fsdp_finish_backward(fsdp, unit, nullptr); });
  }

  /// `finish` ends a unit's backward, and returns its status.
  template <class Finish>
  void backward(NetBatch const& batch, Finish const& finish) const {
    succeeds(shardlib_fsdp_begin_backward_pass(fsdp, batch.weight(), nullptr, nullptr));
    for (std::size_t unit = net_units; unit-- > 0;) {
      succeeds(shardlib_fsdp_acquire_gradients(fsdp, unit, nullptr));
      succeeds(shardlib_fsdp_acquire(fsdp, unit, SHARDLIB_BACKWARD, nullptr));
      for (std::size_t id = unit; id < (unit + 1 == net_units ? unit + 2 : unit + 1); ++id) {
        void* weights = nullptr;
        void* gradient = nullptr;
        succeeds(shardlib_fsdp_weights(fsdp, id, &weights));
        succeeds(shardlib_fsdp_gradient(fsdp, id, &gradient));
        batch.write(world, id, static_cast<Param const*>(weights), static_cast<Param*>(gradient));
      }
      succeeds(shardlib_fsdp_release(fsdp, unit, nullptr));
      succeeds(finish(unit));
    }
  }

  /// A whole tensor, as the engine sees it.
  [[nodiscard]] std::vector<float> whole(std::size_t id) const {
    std::size_t unit = 0;
    void* data = nullptr;
    succeeds(shardlib_fsdp_unit_of(fsdp, id, &unit));
    succeeds(shardlib_fsdp_acquire(fsdp, unit, SHARDLIB_FORWARD, nullptr));
    succeeds(shardlib_fsdp_weights(fsdp, id, &data));
    std::vector<float> values;
    for (Param const value :
         download(world, static_cast<Param*>(data), net_tensors.at(id).shape.numel()))
      values.push_back(static_cast<float>(value));
    succeeds(shardlib_fsdp_release(fsdp, unit, nullptr));
    return values;
  }

  [[nodiscard]] std::span<shardlib_shard const> shards() const {
    shardlib_shard const* first = nullptr;
    std::size_t count = 0;
    succeeds(shardlib_fsdp_begin_access(fsdp, nullptr, &first, &count));
    return {first, count};
  }

  [[nodiscard]] std::vector<std::byte> bytes() const { return bytes_in(world, shards()); }

  /// A new state that holds the model.
  [[nodiscard]] shardlib_state state() const {
    shardlib_state made{};
    succeeds(shardlib_state_create(group, &made));
    succeeds(shardlib_state_add_fsdp(made, fsdp));
    return made;
  }

  Group world;
  Owned<shardlib_group> group;
  Owned<shardlib_fsdp> fsdp;
};

/// The pass of `CNet::backward`, through the C++ interface.
template <class Param>
void net_backward(sl::ShardedModel<Param, Place>& model, NetBatch const& batch) {
  Group const& world = model.group();
  model.begin_backward_pass({batch.weight()}, world.stream());
  for (std::size_t unit = net_units; unit-- > 0;) {
    model.backward({unit}, world.stream(), [&](auto weights, auto gradients) {
      for (sl::TensorId id{0}; id.index != net_tensors.size(); ++id.index) {
        if (weights.has(id)) batch.write(world, id.index, weights[id].data(), gradients[id].data());
      }
    });
  }
}

inline sl::wrap::ByName net_wrap() { return {{"h.0", "h.1"}}; }

}  // namespace test
