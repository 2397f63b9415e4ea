#pragma once

#include <shardlib/core/scope.hpp>
#include <shardlib/tensor/holdings.hpp>

#include <map>

namespace shardlib {

SHARDLIB_BODY Holdings::Holdings(SourceRef const& source)
    : tensors{detail::held_tensors_of(source.shards())} {
  HeldSource& held = sources.emplace_back(HeldSource{source});
  for (Shard const& shard : source.shards()) {
    if (held.touched.empty() || held.touched.back() != shard.tensor)
      held.touched.push_back(shard.tensor);
  }
  held.filled = held.touched;
  held.is_filled = true;
}

SHARDLIB_BODY Holdings::Holdings(std::initializer_list<Holdings> parts) {
  for (Holdings const& part : parts) add(part);
}

SHARDLIB_BODY void Holdings::add(Holdings const& other) {
  tensors.insert(tensors.end(), other.tensors.begin(), other.tensors.end());
  sources.insert(sources.end(), other.sources.begin(), other.sources.end());
  padding.insert(padding.end(), other.padding.begin(), other.padding.end());
}

namespace detail {

SHARDLIB_BODY std::vector<HeldTensor> held_tensors_of(std::span<Shard const> shards) {
  std::vector<HeldTensor> tensors;
  std::map<std::string_view, std::size_t> positions;
  for (auto next = shards.begin(); next != shards.end();) {
    auto const first = next;
    Shard const& shard = *first;
    TensorInfo const& info = *shard.tensor;
    while (next != shards.end() && next->tensor == &info && next->dtype == shard.dtype) ++next;
    auto const [position, is_new] = positions.emplace(info.name, tensors.size());
    if (is_new) tensors.push_back({info.name, info.shape, shard.dtype, {}, info.aliases});
    HeldTensor& tensor = tensors[position->second];
    if (tensor.shape != info.shape || tensor.dtype != shard.dtype)
      throw UsageError("two tensors are called ", quote(info.name), ". Give each its own name.");
    for (Piece const& piece : pieces_of({first, next})) tensor.pieces.push_back(piece);
  }
  return tensors;
}

SHARDLIB_BODY void begin_access(std::span<HeldSource const> sources, NativeStream stream) {
  for (HeldSource const& held : sources) {
    // The library always ends its writes, so the source need not watch for one that is forgotten.
    auto const access = std::exchange(held.status->access, SourceStatus::Access::open);
    Scope const restore{[&] { held.status->access = access; }};
    held.source.begin_access(stream);
  }
}

inline void mark_as_written(HeldSource const& held) {
  if (held.touched.empty()) return;
  SourceStatus& status = *held.status;
  status.was_loaded = true;
  for (TensorInfo const* const tensor : held.filled) status.spoiled.erase(tensor);
  // The source may have been spoiled in its other form, flat or not.
  if (held.is_filled) status.spoiled.clear();
}

SHARDLIB_BODY void overwrite(std::span<HeldSource const> sources, NativeStream stream,
                             std::string_view verb, Callback<void()> prepare,
                             Callback<void()> write) {
  for (HeldSource const& held : sources) {
    if (!held.touched.empty()) held.status->require_own_weights(verb);
  }
  auto const end_write = [&] {
    for (HeldSource const& held : sources) held.source.end_write(stream);
  };
  auto const allow_spoiled = [&](bool is_allowed) {
    for (HeldSource const& held : sources) held.status->is_being_loaded = is_allowed;
  };
  {
    allow_spoiled(true);
    Scope const writing{[&] { allow_spoiled(false); }};
    begin_access(sources, stream);
    prepare();
    try {
      write();
    } catch (...) {
      for (HeldSource const& held : sources) {
        if (held.status->is_guarded)
          held.status->spoiled.insert(held.touched.begin(), held.touched.end());
      }
      ignoring_errors(end_write);
      throw;
    }
    end_write();
  }
  for (HeldSource const& held : sources) mark_as_written(held);
  // A follower may itself have been written, which it must know by now.
  for (HeldSource const& held : sources) {
    SourceStatus const& status = *held.status;
    if (held.touched.empty() || !status.spoiled.empty()) continue;
    for (SourceStatus::Follower const& follower : status.followers) follower.after_load(stream);
  }
}

}  // namespace detail
}  // namespace shardlib
