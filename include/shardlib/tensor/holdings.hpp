#pragma once

#include <shardlib/tensor/piece.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

namespace shardlib {

/// A source whose tensors are read or written, and which of them that concerns.
struct HeldSource {
  SourceRef source;  ///< It is told of each access, and of each write.
  std::shared_ptr<SourceStatus> status = source.status();  ///< The source's own.
  /// The tensors that a write changes. If it fails, they are unusable.
  std::vector<TensorInfo const*> touched{};
  /// Those of them that a write replaces whole, and so makes usable again.
  std::vector<TensorInfo const*> filled{};
  /// Those are all that the source has.
  bool is_filled = false;
  /// The source's shards when its pieces were taken, by which a later use finds that they are
  /// stale.
  std::vector<Shard> shards{source.shards().begin(), source.shards().end()};
};

/// What a rank brings to one end of a `Transfer`: a source, `{several, sources}`, or `{}` for a
/// rank that has no part in that end. It refers to their memory, and copies no value.
class Holdings {
 public:
  Holdings() = default;

  /// @{
  /// All of a source's tensors, under their own names. The source must outlive the transfer.
  template <ShardSource Source>
  Holdings(Source& source) : Holdings(SourceRef(source)) {}
  Holdings(SourceRef const& source);
  /// @}

  /// A tensor in the caller's own memory, which no source guards.
  Holdings(HeldTensor tensor) : tensors{std::move(tensor)} {}

  /// All their tensors.
  Holdings(std::initializer_list<Holdings> parts);

  /// Appends another's tensors and sources.
  void add(Holdings const& other);

  std::vector<HeldTensor> tensors;  ///< No two of them may share a name.
  std::vector<HeldSource> sources;  ///< Those that own the tensors' memory.
  /// Memory beside the tensors' pieces, which each run zeroes if this is the destination.
  std::vector<Piece> padding;
};

namespace detail {

/// Groups shards by their tensors' names.
std::vector<HeldTensor> held_tensors_of(std::span<Shard const> shards);

/// Collective over each source's own group. Work on `stream` may then read the shards.
void begin_access(std::span<HeldSource const> sources, NativeStream stream);

/// The same, for work that replaces values. It runs `prepare`, which changes nothing, and `write`,
/// and then tells the sources. If `write` fails, the guarded ones refuse all use until their
/// touched tensors are filled again. Errors call the work `verb`. Unless it fails, it allocates
/// nothing.
void overwrite(std::span<HeldSource const> sources, NativeStream stream, std::string_view verb,
               Callback<void()> prepare, Callback<void()> write);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/holdings.ipp>
#endif
