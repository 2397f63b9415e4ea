#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/shard.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The part of an optimizer, a loss scaler or an average that is a `ShardSource`.
template <class Placed>
class OwnState {
 public:
  /// The placement of its group.
  using Place = Placed;

  /// The ranks that take part in its collective calls.
  [[nodiscard]] Group<Place> const& group() const { return group_; }

  /// This rank's bytes of the state that is sharded like the model.
  [[nodiscard]] std::size_t state_bytes() const { return bytes_; }

  /// This rank's part of the state. The list and its addresses last as long as the object.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// Orders `stream` after the last write of the state. It neither communicates nor waits on the
  /// host.
  void begin_access(StreamRef<Place> stream) const {
    status_->require_sound();
    last_use_.order(stream);  // the last step writes the state
  }
  /// Orders later uses of the state, and its freeing, after the work queued on `stream`.
  void end_write(StreamRef<Place> stream) { last_use_.record(stream); }
  /// What a checkpoint shows when its caller names no view. Every rank sets the same.
  [[nodiscard]] ViewChoice& view() { return view_; }

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

 protected:
  explicit OwnState(Group<Place> const& group);
  ~OwnState() = default;

  /// Memory of this rank alone, which lasts until all work on the state has ended.
  template <class T>
  T* keep(Buffer<T, Place> const& buffer) {
    kept_.push_back(buffer.share());
    return buffer.data();
  }

  template <class T>
  T* keep_copy(std::span<T const> values) {
    T* const data = keep(local_buffer<T>(group_, std::ssize(values)));
    Place::copy(data, values.data(), values.size_bytes(), group_.stream());
    return data;
  }

  /// Keeps anything else that queued work may use, for as long.
  template <class T>
  T& keep_object(std::shared_ptr<T> const& object) {
    kept_.push_back(object);
    return *object;
  }

  /// Waits for a value of the state, which is in the placement's memory.
  template <class T>
  [[nodiscard]] T read_state(T const* data, StreamRef<Place> stream) const {
    T value{};
    begin_access(stream);
    read_back(group_, &value, data, sizeof(T), stream);
    return value;
  }

  /// Collective. Zeros in the shape of `like`, which are not listed yet. Shards that lie end to end
  /// there do so here too, and any other starts on a whole block.
  std::vector<Shard> mirror(std::span<Shard const> like, DType dtype, Memory memory,
                            std::string const& role);

  /// Lists each shard under its tensor's name, a dot and `role`.
  void list(std::span<Shard const> mirrored, std::string const& role);

  /// A number in the placement's memory that is the same on every rank.
  template <class T>
  void list_scalar(std::string name, T* data) {
    infos_.push_back({std::move(name), {}});
    shards_.push_back(
        {&infos_.back(), {}, {0, 1}, data, dtype_of<T>, Place::memory, group_.rank() == 0});
  }

 private:
  Group<Place> group_;
  std::shared_ptr<SourceStatus> status_ = guarded_status();
  std::vector<std::shared_ptr<void const>> kept_;
  std::size_t bytes_ = 0;
  std::deque<TensorInfo> infos_;
  std::vector<Shard> shards_;
  ViewChoice view_;
  LastUse<Place> last_use_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/own_state.ipp>
#endif
