#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/fsdp/flat_slices.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/kernels/scale.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

/// The bytes that a gather moves of one slice with this many elements.
inline Index travelling_bytes(Index slice_size, DType dtype, BlockCodec codec) {
  return codec == BlockCodec::none ? static_cast<Index>(bytes_of(slice_size, dtype))
                                   : CodedRuns{nullptr, slice_size, codec}.run_bytes();
}

/// Zeroes whole blocks of a slice. It may be pinned, so a kernel does it, as floats whatever its
/// dtype.
template <class Place>
void zero_blocks(FloatArray first, Index count, StreamRef<Place> stream) {
  Loops<Place>::for_each_pack(stream,
                              static_cast<Index>(bytes_of(count, first.dtype) / sizeof(float)),
                              AddWeighted{static_cast<float*>(first.data), false, {}, 0, 1});
}

/// Converts or encodes whole blocks of a master into the compute copy.
struct Refresh {
  FloatArray master{};
  /// Null if there are codes.
  FloatArray copy{};
  BlockCodes codes{};
  Index count = 0;

  template <class Place>
  void run(StreamRef<Place> stream) const {
    if (codes.codec != BlockCodec::none) {
      Loops<Place>::for_each_row(stream, count / block_size, EncodeBlocks{master, codes});
    } else if (count > 0) {
      Loops<Place>::for_each_pack(stream, count, Convert{master, copy});
    }
  }
};

/// Which slices a rank keeps of a flat buffer, in which dtypes, and where.
struct SliceFormat {
  /// The dtype that the engine computes with.
  DType param_dtype = DType::float32;
  /// float32, or the parameter dtype to do without a compute copy.
  DType master_dtype = DType::float32;
  /// float32 or bfloat16.
  DType gradient_dtype = DType::float32;
  /// If set, codes of the master stand in for the compute copy.
  BlockCodec codec = BlockCodec::none;
  /// On a GPU, the slices are in pinned host memory.
  bool is_offloaded = false;
  /// False if another group holds the replica that counts.
  bool primary = true;
  /// Only the compute copy is kept.
  bool is_frozen = false;

  /// The format of frozen tensors beside these trained ones. They are never encoded.
  [[nodiscard]] SliceFormat frozen_as(DType dtype) const {
    return {
        .param_dtype = dtype, .is_offloaded = is_offloaded, .primary = primary, .is_frozen = true};
  }

  [[nodiscard]] bool is_encoded() const { return codec != BlockCodec::none; }
  /// Whether the compute slice has memory apart from the master's.
  [[nodiscard]] bool has_copy() const {
    return is_frozen || param_dtype != master_dtype || is_encoded();
  }
  [[nodiscard]] Index compute_bytes(FlatLayout const& layout) const {
    return travelling_bytes(layout.slice_size(), param_dtype, codec);
  }

  /// Adds what a rank allocates for a buffer in this format.
  void count(FlatLayout const& layout, MemoryUse& use) const {
    std::size_t const before = use.total();
    if (has_copy()) use.compute_copies += static_cast<std::size_t>(compute_bytes(layout));
    if (!is_frozen) {
      use.masters += bytes_of(layout.slice_size(), master_dtype);
      use.gradients += bytes_of(layout.slice_size(), gradient_dtype);
    }
    if (is_offloaded) use.offloaded += use.total() - before;
  }
};

/// Owns this rank's slices of one flat buffer: the master, the compute copy and the gradient.
template <class Place>
class FlatParam : public FlatSlices {
 public:
  /// Collective. Each rank of `group` takes one of the layout's slices, whose values start at zero.
  SHARDLIB_NOINLINE FlatParam(Group<Place> const& group, FlatLayout const& flat,
                              SliceFormat const& format)
      : FlatSlices{flat}, group_{group}, format_{format} {
    if (!format.is_frozen) {
      master_ = allocate("master", flat.slice_size(), format.master_dtype, !format.has_copy());
      gradient_ = allocate("gradient", flat.slice_size(), format.gradient_dtype, false);
    }
    compute_ = format.has_copy() ? allocate("compute", format.compute_bytes(flat), DType::uint8,
                                            !format.is_encoded())
                                 : master_;
    list_shards(group.rank(), {.box = {},
                               .part = {},
                               .data = format.is_frozen ? compute_.data() : master_.data(),
                               .dtype = format.is_frozen ? format.param_dtype : format.master_dtype,
                               .memory = memory(),
                               .primary = format.primary,
                               .is_constant = format.is_frozen});
    if (!format.is_frozen) list_parameters();
  }

  [[nodiscard]] SliceFormat const& format() const { return format_; }

  /// The slice in the parameter dtype, or under a codec its codes and scales.
  [[nodiscard]] std::span<std::byte const> compute_slice() const {
    return {static_cast<std::byte const*>(compute_.data()),
            static_cast<std::size_t>(format_.compute_bytes(layout()))};
  }

  /// The compute slices of all ranks as one array.
  /// @pre The group has one rank, or shares memory.
  [[nodiscard]] void const* all_slices() const {
    return group_.size() == 1 ? compute_.data() : group_.all_buffers(compute_.data());
  }

  /// What makes the compute copy from the master. It is empty unless there are both.
  [[nodiscard]] Refresh refreshing() const {
    if (format_.is_frozen || !format_.has_copy()) return {};
    FloatArray const master{master_.data(), format_.master_dtype};
    if (format_.is_encoded()) return {master, {}, codes(), layout().slice_size()};
    return {master, {compute_.data(), format_.param_dtype}, {}, layout().slice_size()};
  }

  /// Runs that on `stream`. It is not collective.
  void refresh(StreamRef<Place> stream) const { refreshing().template run<Place>(stream); }

  void zero_gradient(StreamRef<Place> stream) const {
    zero_blocks<Place>({gradient_.data(), format_.gradient_dtype}, layout().slice_size(), stream);
  }

  /// Frees the gradient slice, in the order of the group's stream.
  void free_gradient() {
    gradient_ = {};
    gradient_slice_ = nullptr;
    for (Parameter& parameter : parameters_) parameter.gradient = nullptr;
  }

  /// A hash of the compute copy, or 0 if the master serves as that. The host waits for `stream`.
  [[nodiscard]] std::uint64_t fingerprint(StreamRef<Place> stream) const {
    std::span<std::byte const> rest =
        format_.has_copy() ? compute_slice() : std::span<std::byte const>{};
    std::vector<std::uint32_t> words(
        std::min<std::size_t>(ceil_div<std::size_t>(rest.size(), 4), 1 << 16));
    std::uint64_t hash = 0;
    while (!rest.empty()) {
      std::size_t const bytes = std::min(rest.size(), 4 * words.size());
      read_back(group_, words.data(), rest.data(), bytes, stream);
      std::uint64_t sum = 0;
      for (std::size_t i = 0; i < words.size(); ++i) sum += words[i] * (2 * i + 1);
      hash = mix(hash, sum);
      rest = rest.subspan(bytes);
    }
    return hash;
  }

  /// Collective. Copies every rank's compute slice into `whole`, in the order of `stream`.
  /// @pre The format has no codec.
  void gather(void* whole, StreamRef<Place> stream) const {
    if (layout().size() == 0) return;
    DType const dtype = format_.param_dtype;
    void* own = compute_.data();
    if (format_.is_offloaded) {
      own = advance(whole, layout().slice(group_.rank()).begin, dtype);
      Place::copy(own, compute_.data(), bytes_of(layout().slice_size(), dtype), stream);
    }
    group_.all_gather(own, whole, layout().slice_size(), dtype, stream, layout().name());
  }

 private:
  using Storage = FlatStorage<Place>;

  [[nodiscard]] BlockCodes codes() const {
    return CodedRuns{static_cast<std::byte*>(compute_.data()), layout().slice_size(),
                     format_.codec}[0];
  }

  [[nodiscard]] Memory memory() const {
    return format_.is_offloaded ? host_memory_of<Place> : Place::memory;
  }

  Storage allocate(char const* role, Index count, DType dtype, bool is_gathered) const {
    return Storage::equal(group_, count, dtype, memory(), layout().name() + '.' + role,
                          is_gathered && group_.size() > 1 && !format_.is_offloaded);
  }

  void list_parameters() {
    gradient_slice_ = gradient_.data();
    for (Shard const& shard : shards()) {
      Index const at = offset_of(shard);
      void* const copy = format_.has_copy() && !format_.is_encoded()
                             ? advance(compute_.data(), at, format_.param_dtype)
                             : nullptr;
      parameters_.push_back({shard, advance(gradient_.data(), at, format_.gradient_dtype),
                             format_.gradient_dtype, copy, format_.param_dtype});
      if (format_.is_encoded()) parameters_.back().codes = advance(codes(), at);
    }
  }

  Group<Place> group_;
  SliceFormat format_;
  Storage master_;
  Storage gradient_;
  Storage compute_;
};

}  // namespace shardlib::detail
