#pragma once

#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/policies.hpp>
#include <shardlib/fsdp/unit_view.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace shardlib {
namespace detail {

template <class Place>
class FlatUnit;
template <class Place>
class Ledger;

}  // namespace detail

/// For `FlatParamHandle`. Every rank gives the same options.
struct FlatParamOptions {
  /// The tensors to hold, and a name for errors. By default they are all of the model's.
  std::optional<UnitSpec> unit{};
  /// With each tensor's name, it keys the init ops.
  std::uint64_t seed = 0;
  /// If set, it comes before the init ops, which fill only what it does not write.
  RangeReader initial_values{};
};

/// All of `FlatParamHandle` that needs no element type. It is a `ParameterSource`.
template <class Placed>
class FlatParamHandleBase {
 public:
  /// Where the slices are, and where the engine computes.
  using Place = Placed;

  FlatParamHandleBase(FlatParamHandleBase const&) = delete;
  FlatParamHandleBase& operator=(FlatParamHandleBase const&) = delete;

  /// Starts no collective. Call `free` first if work on a stream may still read the weights.
  virtual ~FlatParamHandleBase();

  /// Where each trained tensor lies in the flat buffer.
  [[nodiscard]] FlatLayout const& layout() const { return layout_.trained; }
  /// What this rank has allocated now. The two whole buffers count only while they exist.
  [[nodiscard]] MemoryUse memory() const;
  /// True from `gather` until `free`.
  [[nodiscard]] bool is_gathered() const { return weights_.is_live; }

  /// Collective. Adds every rank's gradients, times the weight of its `batch`, to the gradient
  /// slices, and frees the whole gradient. A rank with no data gives a weight of 0.
  /// @throws UsageError unless `gradients` came first.
  void reduce(MicroBatch const& batch, StreamRef<Place> stream);

  /// Frees the gathered weights, if there are any, once the work on `stream` has read them. Every
  /// rank calls it alike.
  void free(StreamRef<Place> stream);

  /// This rank's elements of a trained tensor, and of the weighted sum of its gradients. They are
  /// those of `layout().part`, and are often none.
  /// @throws UsageError unless `begin_access` came first, or if the tensor is frozen or elsewhere.
  /// @{
  [[nodiscard]] std::span<float> master(TensorId tensor) const;
  [[nodiscard]] std::span<float> gradient(TensorId tensor) const;
  /// @}

  /// Lets `stream` read and write the slices. It completes the gradients, so no `reduce` can add to
  /// them until they are cleared.
  /// @throws UsageError while the weights are gathered, or gradients await `reduce`.
  void begin_access(StreamRef<Place> stream);
  /// Converts the masters into the compute copy. If this is left out, the next `gather` does it.
  void end_write(StreamRef<Place> stream);
  /// `end_write`, for a writer that has refreshed the compute copy itself.
  void end_update(StreamRef<Place> stream);
  /// Forgets the reduced gradients and their totals, so that the next `reduce` starts a new sum.
  void clear_gradients(StreamRef<Place> stream);

  /// These are as for `ShardedModelBase`, and serve optimizers, clippers and checkpoints.
  /// @{
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  [[nodiscard]] std::span<Parameter const> parameters() const;
  [[nodiscard]] Group<Place> const& group() const { return group_; }
  [[nodiscard]] Totals const* totals() const;
  [[nodiscard]] Index gradient_version() const { return version_; }
  [[nodiscard]] bool has_pending_gradients() const { return sum_ != Sum::empty; }
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }
  /// @}

 protected:
  /// These are the untyped forms of the members of `FlatParamHandle`.
  /// @{
  FlatParamHandleBase(Group<Place> const& ranks, ModelInfo const& model,
                      detail::Policies<Place> const& policies, FlatParamOptions const& options,
                      detail::InitRunner run_init);
  static MemoryUse memory_for(Group<Place> const& ranks, ModelInfo const& model,
                              detail::Policies<Place> const& policies,
                              FlatParamOptions const& options);
  void gather_weights(StreamRef<Place> stream);
  [[nodiscard]] detail::LentUnit lend_weights() const;
  detail::LentUnit lend_gradients(StreamRef<Place> stream);
  /// @}

 private:
  /// How far the sum in the gradient slice has come since it was cleared.
  enum class Sum : std::uint8_t { empty, growing, complete };

  /// The whole weights or the whole gradient. It is live even if its unit has no elements.
  struct Whole {
    void drop() {
      memory = {};
      is_live = false;
      ++frees;
    }

    Buffer<std::byte, Place> memory;
    bool is_live = false;
    Index frees = 0;
  };

  /// Orders the side stream and `stream` after each other's work so far.
  void meet(StreamRef<Place> stream);
  [[nodiscard]] Buffer<std::byte, Place> allocate(Index count) const {
    return {static_cast<Index>(detail::bytes_of(count, policies_.param)), side_,
            group_.allocator()};
  }
  void require_gathered(std::string_view call) const;
  void require_at_rest(std::string_view call) const;
  [[nodiscard]] Parameter const& accessed(TensorId id) const;

  std::shared_ptr<SourceStatus> status_ = detail::guarded_status();
  Group<Place> group_;
  /// All communication, and the allocation of whole buffers, is on this stream.
  StreamRef<Place> side_;
  detail::Policies<Place> policies_;
  detail::UnitLayout layout_;
  std::unique_ptr<detail::FlatUnit<Place>> slices_;
  std::unique_ptr<detail::Ledger<Place>> ledger_;
  std::vector<Shard> shards_;
  Whole weights_;
  Whole gradients_;
  Sum sum_ = Sum::empty;
  Index version_ = 0;
  typename Place::Event handed_over_;
  detail::LastUse<Place> last_use_;
};

/// One unit of tensors, flattened into a buffer of which each rank keeps a slice, for an engine
/// that schedules its own gathers. A micro-batch goes `gather`, `gradients`, `reduce` and `free`.
///
/// Masters and gradient slices are fp32. Unlike `FullySharded`, it allocates the whole buffers each
/// time, and prefetches nothing. The object cannot move, because optimizers refer to it.
template <class Precision = FullPrecision, class Place = Cpu>
class FlatParamHandle
    : public FlatParamHandleBase<typename detail::Checked<Precision, Place>::Place> {
 public:
  /// The type of the weights and of the gradients that the engine sees: float, bf16 or fp16.
  using Param = typename Precision::Param;
  /// The whole weights, frozen ones included.
  using Weights = UnitView<Param const>;
  /// The whole gradients of one micro-batch.
  using Gradients = UnitView<Param>;

  /// Collective. Each rank allocates and initialises only its own slices, and the host waits for
  /// that. `model` is not used afterwards.
  /// @throws MismatchError if ranks differ in the tensors or the options.
  /// @throws OutOfMemoryError before allocating, if it would not fit.
  template <class... Inits>
  FlatParamHandle(Group<Place> const& ranks, Model<Inits...> const& model,
                  FlatParamOptions const& options = {})
      : FlatParamHandle::FlatParamHandleBase{
            ranks, model, detail::Policies<Place>::template of<Precision, Place>(), options,
            detail::InitsOf<Place, Inits...>{model, ranks.stream()}} {}

  /// The most that each rank would hold, with both whole buffers. It neither allocates nor
  /// communicates.
  static MemoryUse memory_needed(Group<Place> const& ranks, ModelInfo const& model,
                                 FlatParamOptions const& options = {}) {
    return FlatParamHandle::memory_for(
        ranks, model, detail::Policies<Place>::template of<Precision, Place>(), options);
  }

  /// Collective, unless the weights are gathered already. Allocates a whole buffer, and fills it
  /// from every rank's slice, for work queued on `stream` until `free`.
  Weights gather(StreamRef<Place> stream) {
    this->gather_weights(stream);
    return weights();
  }

  /// The view that `gather` returned.
  /// @throws UsageError unless the weights are gathered.
  [[nodiscard]] Weights weights() const {
    return detail::Access::make<UnitView<Param const>>(this->lend_weights());
  }

  /// Where this micro-batch's mean gradients go, for work queued on `stream` until `reduce`. The
  /// first call allocates and zeroes a whole buffer, and later ones return the same.
  /// @throws UsageError if it has to allocate and the weights are not gathered.
  [[nodiscard]] Gradients gradients(StreamRef<Place> stream) {
    return detail::Access::make<UnitView<Param>>(this->lend_gradients(stream));
  }
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/flat_param_handle.ipp>
#endif
