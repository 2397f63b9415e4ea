#pragma once

#include <shardlib/tensor/piece.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardlib {

/// Where an entry of a listing came from, whatever its name and shape are now. A view copies this
/// with the entry and leaves it alone. That is how the sources' guards reach through any view.
///
/// Apart from addresses, it is the same on every rank.
struct Origin {
  /// A box of one tensor, as its source has it, and where the entry shows that.
  struct Part {
    std::optional<SourceRef> source{};       ///< Empty for the caller's own array.
    std::shared_ptr<SourceStatus> status{};  ///< The source's status, or null without a source.
    std::size_t tensors_in_source = 0;       ///< How many tensors the source listed.
    TensorInfo const* tensor = nullptr;      ///< Null for a value, or without a source.
    /// The model's tensor that it belongs to, as a moment does, or else null.
    TensorInfo const* owner = nullptr;
    std::string name{};  ///< What the tensor was called before any view.
    Box box{};           ///< The elements that are shown.
    Box place{};         ///< Where they lie in the entry.
    /// For each dimension of the entry, that of the tensor, or -1 if stacking has added it.
    std::vector<int> axes{};
    /// The lowest and the highest address at which this rank's pieces of the tensor begin or end.
    std::pair<std::uintptr_t, std::uintptr_t> memory{};
  };

  /// Held elements that the entry leaves out, and that a load zeroes.
  struct Padding {
    std::vector<Piece> pieces;  ///< This rank's share of them.
    std::vector<Part> parts;    ///< Which they are.
  };

  /// Tells a mapped tensor from all others, under any name.
  struct Identity {
    TensorInfo const* tensor = nullptr;  ///< The tensor that it was made from, or the first such.
    std::string steps{};                 ///< How it was made. Empty until it is mapped.

    /// Orders them, for use as keys.
    friend std::strong_ordering operator<=>(Identity const&, Identity const&) = default;
  };

  /// How an entry's name is made from its owner's, as in "adamw.updates.NAME" or "NAME.exp_avg".
  struct Pattern {
    std::string before;                    ///< The text before the owner's name.
    std::vector<std::string> owner_names;  ///< The owner's name, then its aliases.
    std::string after;                     ///< The text after the owner's name.
    Identity owner{};                      ///< Finds the owner's entry, if the listing has it.
    Shape owner_shape{};                   ///< As mappings have left it.
    std::string prefix{};                  ///< The start of `before` that views have added.

    /// The entry's name for one of its owner's.
    [[nodiscard]] std::string with(std::string_view name) const {
      return detail::concat(before, name, after);
    }
  };

  std::vector<Part> parts{};  ///< There are several after a join or a stack.
  std::vector<Box> zeros{};   ///< The boxes of the entry that are stored, but not held.
  /// Entries that were cut from one tensor share its padding.
  std::vector<std::shared_ptr<Padding const>> padding{};
  Identity identity{};  ///< Its own.
  /// It is one number or text for the whole of its owner, as a count of updates is.
  bool is_count = false;
  std::optional<Pattern> pattern{};  ///< Set while the entry's name follows its owner's.
  /// What renames called the entry before it followed its owner. It loads from these names too.
  std::vector<std::string> plain_names{};
};

}  // namespace shardlib
