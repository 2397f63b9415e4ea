#pragma once

#include <shardlib/parallel/vocabulary.hpp>
#include <shardlib/parallel/workspace.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace shardlib {

/// For a `SplitLookup`. Every rank gives the same.
struct SplitLookupOptions {
  Index width = 0;  ///< The elements in a row of the table.
  /// An id whose row gets no gradient from lookups, as PyTorch's `padding_idx`.
  std::optional<Index> padding_id{};
};

/// For `SplitLookup::backward`.
struct TableGradientOptions {
  /// Add to what the table's gradient holds, such as a tied head's part, instead of overwriting it.
  bool accumulate = false;
};

/// The memory that a `SplitLookup` takes on each of `ranks`.
[[nodiscard]] inline std::size_t lookup_bytes(SplitVocabulary const& vocabulary, int ranks) {
  return detail::bytes_of(
      detail::LargestShare{vocabulary, ranks}.longest_grain + vocabulary.max_tokens, DType::int32);
}

/// Looks tokens up in a table whose rows are split over the ranks of one axis.
///
/// Every rank gives the same ids, of 32 or 64 bits. All arrays are dense and in the placement's
/// memory, and each may have its own training dtype. The calls are ordered on their stream, and
/// neither communicate nor allocate. Move-only, and for one thread at a time.
///
/// On CPUs an id outside the vocabulary is a `UsageError`, before anything is written. On a GPU,
/// where the host does not wait to see the ids, it gives NaNs, so that the step is skipped.
template <class Place = Cpu>
class SplitLookup {
 public:
  /// Collective. The host waits.
  SplitLookup(Group<Place> const& group, SplitVocabulary const& vocabulary,
              SplitLookupOptions const& options);

  /// `table` is this rank's rows. `output` gets a row for each id, and zeros for other ranks' ids,
  /// so it is partial. Under grains, each grain has a table and an addend of its own.
  template <ElementsByGrain Table, Elements Ids, WritableElementsByGrain Out>
  void forward(Table const& table, Ids const& ids, Out&& output,
               StreamRef<Place> stream = {}) const {
    look_up(detail::floats_by_grain<Place>(table, vocabulary_.grains(), "a lookup's table"),
            detail::integers<Place>(ids, "a lookup's ids"),
            detail::floats_by_grain<Place>(output, vocabulary_.grains(), "a lookup's output"),
            stream);
  }

  /// Finds the gradient of this rank's rows from the output's, which is replicated. The tokens that
  /// share an id are added in their order, in fp32.
  template <Elements Ids, Elements Gradient, WritableElementsByGrain TableGradient>
  void backward(Ids const& ids, Gradient const& output_gradient, TableGradient&& table_gradient,
                TableGradientOptions const& options = {}, StreamRef<Place> stream = {}) {
    add_up(detail::integers<Place>(ids, "a lookup's ids"),
           detail::floats<Place>(output_gradient, "the gradient of a lookup's output"),
           detail::floats_by_grain<Place>(table_gradient, vocabulary_.grains(),
                                          "the gradient of a lookup's table"),
           options, stream);
  }

  /// As `lookup_bytes` says.
  [[nodiscard]] std::size_t bytes() const { return chains_.bytes(); }

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  void look_up(detail::GrainArguments const& tables, detail::Argument const& ids,
               detail::GrainArguments const& outputs, StreamRef<Place> stream) const;
  void add_up(detail::Argument const& ids, detail::Argument const& gradient,
              detail::GrainArguments const& table_gradients, TableGradientOptions const& options,
              StreamRef<Place> stream);
  void check(detail::GrainArguments const& tables, detail::Argument const& ids) const;
  void require_rows(detail::Argument const& rows, detail::Argument const& ids) const;

  detail::AgreedVocabulary vocabulary_;
  SplitLookupOptions options_;
  detail::Workspace<Place> chains_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/lookup.ipp>
#endif
