#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/shard.hpp>

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

namespace shardlib::detail {

inline void require_runs_of_matrices(std::string_view rule, std::span<Shard const> shards) {
  for (TensorInfo const* last = nullptr; Shard const& shard : shards) {
    TensorInfo const& tensor = *shard.tensor;
    if (tensor.shape.ndim() != 2) {
      throw UsageError(quote(rule), " updates matrices, but ", quote(tensor.name),
                       " has the shape ", tensor.shape,
                       ". Leave it to another optimizer, with `only`.");
    }
    bool const is_run =
        shard.part.empty() || run_length(shard.box, tensor.shape) == shard.box.numel();
    if (!is_run || std::exchange(last, &tensor) == &tensor) {
      throw UsageError(quote(rule), " needs a rank's part of ", quote(tensor.name),
                       " in one run. Cut it by rows.");
    }
  }
}

/// Makes each of some sharded fp32 matrices whole on one rank, and sends the result back.
///
/// They go in rounds of one for each rank, the costliest first, so the ranks of a round have about
/// as much to do. A rank needs room for one.
template <class Place>
class WholeMatrices {
 public:
  /// Collective. There is one shard for each matrix, which is a run of its row-major elements.
  WholeMatrices(Group<Place> const& group, std::vector<Shard> shards)
      : group_{group},
        shards_{std::move(shards)},
        sends_(static_cast<std::size_t>(group.size())),
        receives_(sends_.size()) {
    std::vector<std::pair<double, std::size_t>> order;
    for (Shard const& shard : shards_)
      order.emplace_back(-cost_of(shard.tensor->shape), order.size());
    std::ranges::sort(order);
    std::vector<Shard> const listed = std::exchange(shards_, {});
    std::vector<Part> own;
    for (auto const& [cost, index] : order) {
      Shard const& shard = shards_.emplace_back(listed[index]);
      if (shard.part.empty()) continue;
      Index const first = shard.box.global_index(shard.tensor->shape, shard.part.begin);
      own.push_back(
          {shards_.size() - 1, {first, first + shard.part.size()}, group.rank(), shard.primary});
    }
    parts_.resize(ceil_div(shards_.size(), sends_.size()));
    for (auto const& theirs : group.host().all_gather_lists("the shards of matrices", own)) {
      for (Part const& part : theirs) {
        if (std::cmp_equal(part.matrix % sends_.size(), group.rank()))
          parts_[part.matrix / sends_.size()].push_back(part);
      }
    }
    Index most_elements = 0;
    for (Shape const& shape : own_shapes()) most_elements = std::max(most_elements, shape.numel());
    whole_ = local_buffer<float>(group, most_elements);
  }

  /// Collective. Calls `transform(float* whole, rows, columns)` for this rank's matrices.
  void for_each(StreamRef<Place> stream, Callback<void(float*, Index, Index)> transform) {
    for (std::size_t round = 0; round < parts_.size(); ++round) {
      exchange(round, true, stream);
      if (Shape const shape = own_shape(round); shape.numel() > 0)
        transform(whole_.data(), shape[0], shape[1]);
      exchange(round, false, stream);
    }
  }

  /// The shapes of the matrices that this rank makes whole.
  [[nodiscard]] std::vector<Shape> own_shapes() const {
    std::vector<Shape> shapes;
    for (std::size_t round = 0; round < parts_.size(); ++round) {
      if (own_shape(round).numel() > 0) shapes.push_back(own_shape(round));
    }
    return shapes;
  }

 private:
  struct Part {
    std::size_t matrix;
    Range run;
    int rank;
    bool primary;
  };

  static double cost_of(Shape const& shape) {
    return static_cast<double>(shape.numel()) * static_cast<double>(std::min(shape[0], shape[1]));
  }

  [[nodiscard]] Shape own_shape(std::size_t round) const {
    std::size_t const matrix = round * sends_.size() + static_cast<std::size_t>(group_.rank());
    return matrix < shards_.size() ? shards_[matrix].tensor->shape : Shape{0, 0};
  }

  /// Only primaries go in, and every replica comes out.
  void exchange(std::size_t round, bool is_inward, StreamRef<Place> stream) {
    std::ranges::fill(sends_, Outgoing{});
    std::ranges::fill(receives_, Incoming{});
    auto const list = [&](bool is_sent, std::size_t peer, void* data, Index count) {
      Argument const run{data, count, DType::float32};
      if (is_sent) {
        sends_[peer] = run;
      } else {
        receives_[peer] = run;
      }
    };
    for (std::size_t peer = 0;
         peer < sends_.size() && round * sends_.size() + peer < shards_.size(); ++peer) {
      Shard const& shard = shards_[round * sends_.size() + peer];
      if (shard.primary || !is_inward) list(is_inward, peer, shard.data, shard.part.size());
    }
    for (Part const& part : parts_[round]) {
      if (!part.primary && is_inward) continue;
      list(!is_inward, static_cast<std::size_t>(part.rank), whole_.data() + part.run.begin,
           part.run.size());
    }
    TraceSpan const span =
        group_.trace(Activity::communication, "all_to_all", "whole matrices", stream);
    untyped_.all_to_all(sends_, receives_, DType::float32, "whole matrices", stream.native());
  }

  Group<Place> group_;
  AnyGroup untyped_{group_};
  /// This rank's shards, in the order in which their matrices take turns.
  std::vector<Shard> shards_;
  /// For each round, which ranks hold the parts of this rank's matrix.
  std::vector<std::vector<Part>> parts_;
  std::vector<Outgoing> sends_;
  std::vector<Incoming> receives_;
  Buffer<float, Place> whole_;
};

}  // namespace shardlib::detail
