#pragma once

#include <shardlib/kernels/scale.hpp>
#include <shardlib/optim/own_state.hpp>
#include <shardlib/tensor/offload_stage.hpp>
#include <shardlib/tensor/source_ref.hpp>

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
  void restore(StreamRef<Place> stream = {});

 protected:
  /// Collective. The copy starts equal to the source, and is listed as "NAME.`role`".
  WeightCopy(GroupSourceRef<Place> source, std::string role, DType dtype, bool on_host);
  virtual ~WeightCopy();

  /// Collective. Whether it has values of its own, and so no longer follows loads of its source.
  [[nodiscard]] virtual bool is_used() const = 0;

  /// Collective.
  void take(StreamRef<Place> stream);

  /// Collective. Afterwards `stream` may read the originals.
  void read_source(StreamRef<Place> stream);

  [[nodiscard]] std::span<Shard const> originals() const { return originals_; }
  [[nodiscard]] std::span<Shard const> copies() const { return values_.shards; }
  /// Null unless the source or a copy is offloaded.
  [[nodiscard]] SharedStage<Place> const& stage() const { return stage_; }
  /// Where a kernel finds a section of an original. Only a model's pinned shards can stream.
  FloatArray original(std::size_t i, OffloadPlan::Section& section, ArrayUse use) const;

 private:
  using Tasks = StreamedTasks<Convert, Place>;

  struct Values {
    std::vector<Shard> shards;
    Tasks from_source;
    Tasks to_source;
  };

  static std::vector<Shard> changing(std::span<Shard const> shards);
  Values& make_values(DType dtype, bool on_host);
  void copy(Tasks const& tasks, StreamRef<Place> stream);
  void require_not_swapped_in() const;
  void swap_in(StreamRef<Place> stream);
  void swap_out(StreamRef<Place> stream);

  template <class Work>
  auto run_or_restore(StreamRef<Place> stream, Work& work) {
    try {
      return work();
    } catch (...) {
      ignoring_errors([&] { swap_out(stream); });
      throw;
    }
  }

  GroupSourceRef<Place> source_;
  std::string role_;
  std::vector<Shard> originals_;
  SharedStage<Place> stage_;
  Values& values_;
  Values* set_aside_ = nullptr;
  bool is_swapped_in_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/weight_copy.ipp>
#endif
