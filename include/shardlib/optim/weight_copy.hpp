#pragma once

#include <shardlib/device/task_table.hpp>
#include <shardlib/kernels/scale.hpp>
#include <shardlib/optim/own_state.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// Other values for a source's floating shards, which can stand in for them for a while.
template <class Place>
class WeightCopy : public OwnState<Place> {
 public:
  /// Collective. Runs `work()` with these values in the source. However it ends, the source then
  /// has its own bits back. They wait in host memory, which is kept for the next time.
  template <class Work>
  decltype(auto) swapped_in(StreamRef<Place> stream, Work&& work) {
    swap_in(stream);
    if constexpr (std::is_void_v<decltype(work())>) {
      run_or_restore(stream, work);
      swap_out(stream);
    } else {
      auto result = run_or_restore(stream, work);
      swap_out(stream);
      return result;
    }
  }

  /// Collective. Overwrites the source for good, in the order of `stream`.
  /// @throws UsageError inside `swapped_in`.
  void restore(StreamRef<Place> stream = {}) {
    require_not_swapped_in();
    source_.begin_access(stream);
    copy(values_.to_source, stream);
    source_.end_write(stream);
  }

 protected:
  /// Collective. The copy starts equal to the source, and is listed as "NAME.`role`".
  WeightCopy(ShardsRef<Place> source, std::string role, DType dtype, bool on_host)
      : OwnState<Place>{source.group},
        source_{std::move(source)},
        role_{std::move(role)},
        originals_{changing(source_.shards)},
        values_{make_values(dtype, on_host)} {
    this->list(values_.shards, role_);
    take(this->group().stream());
    this->group().synchronize(this->group().stream());
  }
  ~WeightCopy() = default;

  /// Collective.
  void take(StreamRef<Place> stream) {
    read_source(stream);
    copy(values_.from_source, stream);
  }

  /// Collective. Afterwards `stream` may read the originals.
  void read_source(StreamRef<Place> stream) {
    require_not_swapped_in();
    source_.begin_access(stream);
  }

  [[nodiscard]] std::span<Shard const> originals() const { return originals_; }
  [[nodiscard]] std::span<Shard const> copies() const { return values_.shards; }

 private:
  using Tasks = TaskTable<Convert, Place>;

  struct Values {
    std::vector<Shard> shards;
    Tasks from_source;
    Tasks to_source;
  };

  static std::vector<Shard> changing(std::span<Shard const> shards) {
    std::vector<Shard> chosen;
    for (Shard const& shard : shards) {
      if (is_training_dtype(shard.dtype) && !shard.is_constant) chosen.push_back(shard);
    }
    return chosen;
  }

  Values& make_values(DType dtype, bool on_host) {
    if (!is_training_dtype(dtype)) {
      throw UsageError("weights cannot be kept in ", dtype, ". Use float32, bfloat16 or float16.");
    }
    Memory const memory =
        on_host || originals_.empty() ? host_memory_of<Place> : originals_[0].memory;
    Values& values = this->keep_object(std::make_shared<Values>());
    values.shards = this->mirror(originals_, dtype, memory, role_);
    for (std::size_t i = 0; i < originals_.size(); ++i) {
      FloatArray const original{originals_[i].data, originals_[i].dtype};
      FloatArray const own{values.shards[i].data, dtype};
      values.from_source.add({original, own}, originals_[i].part.size());
      values.to_source.add({own, original}, originals_[i].part.size());
    }
    Group<Place> const& group = this->group();
    values.from_source.upload(group.stream(), group.allocator());
    values.to_source.upload(group.stream(), group.allocator());
    group.synchronize(group.stream());
    return values;
  }

  void copy(Tasks const& tasks, StreamRef<Place> stream) {
    this->begin_access(stream);
    Loops<Place>::for_each_pack(stream, tasks.list());
    this->end_write(stream);
  }

  void require_not_swapped_in() const {
    if (!is_swapped_in_) return;
    throw UsageError("the ", role_, " weights are swapped in. Let that call end first.");
  }

  void swap_in(StreamRef<Place> stream) {
    read_source(stream);
    if (set_aside_ == nullptr) set_aside_ = &make_values(DType::float32, true);
    copy(set_aside_->from_source, stream);
    copy(values_.to_source, stream);
    is_swapped_in_ = true;
    source_.end_write(stream);
  }

  void swap_out(StreamRef<Place> stream) {
    is_swapped_in_ = false;
    try {
      source_.begin_access(stream);
    } catch (...) {  // the group has failed, or a unit is still held: save the masters at least
      ignoring_errors([&] { copy(set_aside_->to_source, stream); });
      ignoring_errors([&] { source_.end_write(stream); });
      throw;
    }
    copy(set_aside_->to_source, stream);
    source_.end_write(stream);
  }

  template <class Work>
  auto run_or_restore(StreamRef<Place> stream, Work& work) {
    try {
      return work();
    } catch (...) {
      ignoring_errors([&] { swap_out(stream); });
      throw;
    }
  }

  ShardsRef<Place> source_;
  std::string role_;
  std::vector<Shard> originals_;
  Values& values_;
  Values* set_aside_ = nullptr;
  bool is_swapped_in_ = false;
};

}  // namespace shardlib::detail
