#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>

#include <map>
#include <string>
#include <vector>

#include "support/toy_engine.hpp"

// An engine for any mesh. Each gradient follows from the weight, the micro-batch and the element's
// place in the whole tensor, and each element of a partial gradient has one addend that is not
// zero. So every mesh finds the gradients of one rank, bit for bit.

namespace test {

using Mesh = sl::Mesh<Place>;

inline Mesh mesh_of(Group const& world, int tensor) {
  return {world, {{"data", world.size() / tensor}, {"tensor", tensor}}};
}

/// Collective. A mesh of this rank alone, on which it can find the answer by itself.
inline Mesh alone_in(Group const& world) {
  return {world.split(world.rank()).value_or(world), {{"tensor", 1}, {"other", 1}}};
}

/// It has every kind of layout on the axis "tensor". Each key-value head has three query heads.
inline sl::Model<> mesh_model(Index kv_heads = 2, Index head = 5) {
  sl::init::Normal const normal{0, 0.5};
  Index const kv = kv_heads * head;
  std::vector<sl::Segment> const qkv{
      {3 * kv, head}, sl::Segment::repeated(kv), sl::Segment::repeated(kv)};
  sl::Model model;
  auto const add = [&](std::string const& name, sl::Shape const& shape,
                       sl::AxisLayout const& layout) {
    model.place(model.add(name, shape, normal), layout);
  };
  add("embedding", {211, 3}, sl::Split{"tensor", 0});
  model.tie("head", {0});
  add("few", {1, 7}, sl::Split{"tensor", 0});
  model.add("scalar", {}, normal);
  for (std::string const block : {"h.0", "h.1"}) {
    model.mark(block, "Block");
    add(block + ".norm", {13}, sl::PartialGradient{"tensor"});
    add(block + ".qkv", {5 * kv, 13}, sl::Split{"tensor", 0, qkv, kv_heads});
    add(block + ".qkv_by_column", {13, 5 * kv}, sl::Split{"tensor", 1, qkv, kv_heads});
    add(block + ".out", {13, 3 * kv}, sl::Split{"tensor", 1, {qkv[0]}, kv_heads});
    model.add(block + ".bias", {70}, normal);
  }
  return model;
}

template <class Param>
struct MeshBackward {
  Param const* weights;
  /// Each element's place in the whole tensor, or -1 where this rank's addend is zero.
  Index const* places;
  Param* gradient;
  Index micro_batch;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    float const weight = weights[i];
    gradient[i] =
        static_cast<Param>(places[i] < 0 ? 0 : weight / 2 + toy_data(micro_batch, places[i]));
  }
};

template <class Precision = ExactFp32, class StatePlace = Place>
class MeshEngine {
 public:
  using Param = typename Precision::Param;

  MeshEngine(Mesh const& mesh, sl::ShardingOptions const& options = {},
             sl::Model<> const& model = mesh_model())
      : fsdp{mesh, model, sl::wrap::ByKind{"Block"}, options}, stream{mesh.world().stream()} {
    for (std::size_t id = 0; id < model.tensors().size(); ++id) {
      sl::LocalTensor const local = model.local({id}, mesh.shape(), mesh.world().rank());
      sl::Shape const& whole = model[{id}].shape;
      std::vector<Index> places;
      for (Index i = 0; i < local.shape.numel(); ++i) {
        Index const place = local.global_index(whole, i);
        places.push_back(has_addend(mesh, local, whole, place) ? place : -1);
      }
      places_.push_back(upload(mesh.world(), places));
    }
  }

  /// The units of one backward pass, which has begun.
  void backward_units(int micro_batch) {
    auto const write = [&](auto weights, auto gradients) {
      for (auto const& entry : gradients.layout().entries()) {
        sl::for_each(stream, weights[entry.id].size(),
                     MeshBackward<Param>{weights[entry.id].data(), places_[entry.id.index].data(),
                                         gradients[entry.id].data(), micro_batch});
      }
    };
    fsdp.backward(fsdp.root(), stream, [&](auto weights, auto gradients) {
      for (std::size_t unit = fsdp.unit_count() - 1; unit > 0; --unit)
        fsdp.backward({unit}, stream, write);
      write(weights, gradients);
    });
  }

  /// All passes of a step. Micro-batch m runs on data rank m mod W.
  void passes(int micro_batches = 5) {
    Group const& data = fsdp.data_group();
    for (int own = data.rank(); own - data.rank() < micro_batches; own += data.size()) {
      if (own >= micro_batches) return fsdp.idle(sl::Pass::backward, stream);
      fsdp.begin_backward_pass({.weight = toy_weight(own)}, stream);
      backward_units(own);
    }
  }

  sl::FullySharded<Precision, Place, StatePlace> fsdp;
  Stream stream;

 private:
  static bool has_addend(Mesh const& mesh, sl::LocalTensor const& local, sl::Shape const& whole,
                         Index place) {
    Index along = place;
    for (int dim = whole.ndim() - 1; dim > local.joined_dim; --dim) along /= whole[dim];
    std::size_t part = 0;
    while (part + 1 < local.parts.size() &&
           along % whole[local.joined_dim] >= local.range(local.joined_dim, part).end)
      ++part;
    for (std::size_t axis = 0; int const addends : local.parts[part].addends) {
      if (mesh.shape().coordinate(mesh.world().rank(), axis++) % addends != place % addends)
        return false;
    }
    return true;
  }

  std::vector<sl::Buffer<Index, Place>> places_;
};

/// Whole tensors by name.
using Wholes = std::map<std::string, std::vector<float>>;

/// Visits each element that this rank holds of fp32 or bf16 shards: its tensor's name, its place in
/// that tensor, and its value.
template <class Source, class Visit>
void for_each_held(Group const& world, Source& source, Visit const& visit) {
  source.begin_access(world.stream());
  for (sl::Shard const& shard : source.shards()) {
    auto const count = shard.part.size();
    std::vector<float> values;
    if (shard.dtype == sl::DType::float32)
      values = download(world, static_cast<float const*>(shard.data), count);
    if (shard.dtype == sl::DType::bfloat16)
      for (sl::bf16 const value : download(world, static_cast<sl::bf16 const*>(shard.data), count))
        values.push_back(value);
    for (Index at = shard.part.begin; float const value : values)
      visit(shard.tensor->name,
            static_cast<std::size_t>(shard.box.global_index(shard.tensor->shape, at++)), value);
  }
  source.end_write(world.stream());
}

/// All that a source on one rank holds.
template <class Source>
Wholes wholes_of(Group const& alone, Source& source) {
  Wholes wholes;
  for_each_held(alone, source, [&](std::string const& name, std::size_t at, float value) {
    wholes[name].resize(std::max(wholes[name].size(), at + 1));
    wholes[name][at] = value;
  });
  return wholes;
}

/// Checks every element that this rank holds, those of replicas too.
template <class Source>
void check_held(Group const& world, Source& source, Wholes const& expected, float tolerance = 0) {
  std::string wrong;
  for_each_held(world, source, [&](std::string const& name, std::size_t at, float value) {
    if (!(std::abs(value - expected.at(name).at(at)) <= tolerance))
      wrong = name + ' ' + std::to_string(at);
  });
  CHECK(wrong == "");
}

}  // namespace test
