#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/initial_values.hpp>

#include <utility>

namespace shardlib {

template <class Place>
MemoryUse FlatParamHandle<Place>::memory_needed(FlatLayout const& layout,
                                                HandleOptions const& options) {
  Index const trained = options.is_frozen ? 0 : layout.slice_size();
  MemoryUse use{.masters = detail::bytes_of(trained, options.master_dtype),
                .gradients = detail::bytes_of(trained, options.gradient_dtype)};
  if (has_copy(options)) use.compute_copies = static_cast<std::size_t>(copy_bytes(layout, options));
  use.offloaded = options.is_offloaded ? use.total() : 0;
  return use;
}

template <class Place>
SHARDLIB_NOINLINE FlatParamHandle<Place>::FlatParamHandle(Group<Place> const& group,
                                                          FlatLayout layout,
                                                          HandleOptions const& options)
    : group_{group},
      options_{options},
      layout_{std::make_unique<FlatLayout const>(checked(std::move(layout), group.size()))} {
  detail::require_sound_dtypes(options.param_dtype, options.master_dtype, options.gradient_dtype);
  if (!options.is_frozen) {
    master_ = allocate("master", layout_->slice_size(), options.master_dtype, !has_copy(options));
    gradient_ = allocate("gradient", layout_->slice_size(), options.gradient_dtype, false);
  }
  compute_ = has_copy(options)
                 ? allocate("compute", copy_bytes(*layout_, options), DType::uint8, !is_encoded())
                 : master_;
  list_shards();
}

template <class Place>
std::span<std::byte const> FlatParamHandle<Place>::travelling_slice() const {
  return {static_cast<std::byte const*>(compute_.data()),
          static_cast<std::size_t>(copy_bytes(*layout_, options_))};
}

template <class Place>
void FlatParamHandle<Place>::refresh(StreamRef<Place> stream) {
  detail::FloatArray const master{master_.data(), options_.master_dtype};
  if (is_encoded()) {
    detail::Loops<Place>::for_each_row(stream, layout_->slice_size() / detail::block_size,
                                       detail::EncodeBlocks{master, codes()});
  } else if (!options_.is_frozen && has_copy(options_)) {
    detail::Loops<Place>::for_each_pack(
        stream, layout_->slice_size(),
        detail::Convert{master, {compute_.data(), options_.param_dtype}});
  }
}

template <class Place>
std::uint64_t FlatParamHandle<Place>::fingerprint(StreamRef<Place> stream) const {
  std::span<std::byte const> rest =
      has_copy(options_) ? travelling_slice() : std::span<std::byte const>{};
  std::vector<std::uint32_t> words(
      std::min<std::size_t>(detail::ceil_div<std::size_t>(rest.size(), 4), 1 << 16));
  std::uint64_t hash = 0;
  while (!rest.empty()) {
    std::size_t const bytes = std::min(rest.size(), 4 * words.size());
    detail::read_back(group_, words.data(), rest.data(), bytes, stream);
    std::uint64_t sum = 0;
    for (std::size_t i = 0; i < words.size(); ++i) sum += words[i] * (2 * i + 1);
    hash = detail::mix(hash, sum);
    rest = rest.subspan(bytes);
  }
  return hash;
}

template <class Place>
void FlatParamHandle<Place>::gather(void* flat, StreamRef<Place> stream) const {
  if (layout_->size() == 0) return;
  DType const dtype = options_.param_dtype;
  void* own = compute_.data();
  if (options_.is_offloaded) {
    own = detail::advance(flat, layout_->slice(group_.rank()).begin, dtype);
    Place::copy(own, compute_.data(), detail::bytes_of(layout_->slice_size(), dtype), stream);
  }
  group_.all_gather(own, flat, layout_->slice_size(), dtype, stream, layout_->name());
}

template <class Place>
bool FlatParamHandle<Place>::has_copy(HandleOptions const& options) {
  return options.is_frozen || options.param_dtype != options.master_dtype ||
         options.codec != BlockCodec::none;
}

template <class Place>
Index FlatParamHandle<Place>::copy_bytes(FlatLayout const& layout, HandleOptions const& options) {
  return detail::travelling_bytes(layout.slice_size(), options.param_dtype,
                                  options.is_frozen ? BlockCodec::none : options.codec);
}

template <class Place>
BlockCodes FlatParamHandle<Place>::codes() const {
  return detail::CodedRuns{static_cast<std::byte*>(compute_.data()), layout_->slice_size(),
                           options_.codec}[0];
}

template <class Place>
FlatLayout FlatParamHandle<Place>::checked(FlatLayout layout, int ranks) {
  if (layout.slices() == ranks) return layout;
  throw ShapeError("unit ", detail::quote(layout.name()), " is laid out in ", layout.slices(),
                   " slices, but its group has ", ranks, " ranks. Use one slice for each.");
}

template <class Place>
auto FlatParamHandle<Place>::allocate(char const* role, Index count, DType dtype,
                                      bool is_gathered) const -> Storage {
  return Storage::equal(group_, count, dtype, memory(), layout_->name() + '.' + role,
                        is_gathered && group_.size() > 1 && !options_.is_offloaded);
}

template <class Place>
void FlatParamHandle<Place>::list_shards() {
  Range const slice = layout_->slice(group_.rank());
  Range const used{0, layout_->entries().empty() ? 0 : layout_->entries().back().range.end};
  flat_info_ =
      std::make_unique<TensorInfo const>(TensorInfo{layout_->name() + ".flat_param", {used.end}});
  flat_shard_ = {.tensor = flat_info_.get(),
                 .box = Box::whole(flat_info_->shape),
                 .part = detail::clamp(slice, used),
                 .data = options_.is_frozen ? compute_.data() : master_.data(),
                 .dtype = options_.is_frozen ? options_.param_dtype : options_.master_dtype,
                 .memory = memory(),
                 .primary = options_.primary,
                 .is_constant = options_.is_frozen};
  for (FlatLayout::Entry const& entry : layout_->entries()) {
    shards_.push_back(detail::shard_in_slice(*layout_, entry, group_.rank(), flat_shard_));
    if (options_.is_frozen) continue;
    Index const at = detail::clamp(entry.range, slice).begin - slice.begin;
    void* const copy = has_copy(options_) && !is_encoded()
                           ? detail::advance(compute_.data(), at, options_.param_dtype)
                           : nullptr;
    parameters_.push_back({shards_.back(),
                           detail::advance(gradient_.data(), at, options_.gradient_dtype),
                           options_.gradient_dtype, copy, options_.param_dtype});
    if (is_encoded()) parameters_.back().codes = detail::advance(codes(), at);
  }
}

template <class Place>
void FlatParamHandle<Place>::initialise(detail::ShardFiller fill) {
  detail::fill_slice(group_, *layout_, group_.rank(), flat_shard_, fill);
}

}  // namespace shardlib
