#pragma once

// Every stable header that needs no CUDA, NCCL or MPI.
#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/custom.hpp>
#include <shardlib/comm/group.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/mesh.hpp>
#include <shardlib/comm/threads.hpp>
#include <shardlib/comm/trace.hpp>
#include <shardlib/core/version.h>
#include <shardlib/device/buffer.hpp>
#include <shardlib/device/cpu.hpp>
#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/embedding/planner.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/interop/c.h>
#include <shardlib/interop/dlpack.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/best_state.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/shardlib.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/model.hpp>
#include <shardlib/tensor/parameter_list.hpp>
#include <shardlib/tensor/reshard.hpp>
#include <shardlib/tensor/sharded_tensor.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/json_lines.hpp>
#include <shardlib/train/progress.hpp>
#include <shardlib/train/trainer.hpp>
#include <shardlib/train/validation.hpp>

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

namespace pin {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

using World = sl::Group<>;
using Floats = std::vector<float>;
using Indices = std::vector<sl::Index>;
using Names = std::vector<std::string>;

inline void on_ranks(int ranks, std::function<void(World&)> const& body) {
  sl::launch(ranks, body);
}

inline doctest::Approx about(double value) { return doctest::Approx{value}.epsilon(1e-5); }

/// Whether these are the first values of their enum, in order.
template <class... Enum>
constexpr bool are_first(Enum... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

/// Element i is `first` + i * `step`.
struct Ramp {
  float first = 0;
  float step = 1;
  SHARDLIB_HOST_DEVICE float operator()(sl::RandomKey /*key*/, sl::Index i) const {
    return first + step * static_cast<float>(i);
  }
};

using Model = sl::Model<Ramp>;

/// Collective.
inline Floats whole(World const& world, sl::State const& state, std::string const& name) {
  sl::StateDict const dict = sl::state_dict(world, sl::FullView{state});
  auto const view = dict.tensors.at(name).view<float>();
  return {view.begin(), view.end()};
}

/// Later versions may list more.
inline bool lists(std::span<sl::Shard const> shards, std::string const& name) {
  for (sl::Shard const& shard : shards) {
    if (shard.tensor->name == name) return true;
  }
  return false;
}

/// One backward pass over a model of one unit, in which every element has this gradient.
inline void give_gradient(sl::ShardedModel<float>& model, float gradient) {
  model.backward(model.root(), {}, [&](auto /*weights*/, auto gradients) {
    for (float& each : gradients.flat()) each = gradient;
  });
}

/// A new folder, which goes with this.
class Scratch {
 public:
  Scratch() {
    std::string name = fs::temp_directory_path() / "shardlib-test-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error{"cannot create " + name};
    path_ = name;
  }
  Scratch(Scratch const&) = delete;
  Scratch& operator=(Scratch const&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path operator/(char const* name) const { return path_ / name; }

 private:
  fs::path path_;
};

}  // namespace pin
