#pragma once

#include <shardlib/checkpoint/held_tensors.hpp>
#include <shardlib/checkpoint/weight_files.hpp>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Says which stored tensor fills each tensor of a source. Making one checks everything that can
/// be checked before a write. It needs no other rank.
class LoadPlan {
 public:
  struct Match {
    HeldTensor held;
    /// More than one where the files hold several of a tied tensor's names.
    std::vector<StoredTensor const*> stored{};
  };

  LoadPlan() = default;

  LoadPlan(std::span<Shard const> shards, WeightFiles const& files, Rename const& rename,
           std::size_t staging_bytes)
      : files_{&files}, staging_bytes_{staging_bytes} {
    for (HeldTensor& held : held_tensors(shards)) matches_.push_back({std::move(held)});
    require_same_names(match_names(rename));
    for (Match const& match : matches_) {
      for (StoredTensor const* const stored : match.stored) require_fit(match.held, *stored);
    }
    for (Match const& match : matches_) {
      for (StoredTensor const* const other : std::span{match.stored}.subspan(1)) {
        require_same_values(match, *other);
      }
    }
  }

  [[nodiscard]] std::span<Match const> matches() const { return matches_; }

  /// Reads in the dtype of the source's tensor.
  void read(Match const& match, Range range, void* values) const {
    read(*match.stored.front(), range, match.held.dtype, values);
  }

  /// What ranks must agree on, a line for each tensor.
  [[nodiscard]] std::string description() const {
    std::string text;
    for (Match const& match : matches_) {
      StoredTensor const& stored = *match.stored.front();
      text += concat(match.held, " from ", quote(stored.name), ' ', stored.format_dtype, '\n');
    }
    return text;
  }

 private:
  /// Returns the quoted names that match nothing.
  std::vector<std::string> match_names(Rename const& rename) {
    std::map<std::string, Match*> by_name;
    for (Match& match : matches_) {
      for (std::string const& name : match.held.names()) {
        if (!by_name.emplace(name, &match).second) {
          throw UsageError("two tensors are called ", quote(name), ". Give each its own name.");
        }
      }
    }
    std::vector<std::string> unexpected;
    for (StoredTensor const& stored : files_->tensors()) {
      auto const name = renamed(rename, stored.name);
      if (!name) continue;
      if (auto const found = by_name.find(*name); found != by_name.end()) {
        found->second->stored.push_back(&stored);
      } else {
        unexpected.push_back(quote(stored.name) +
                             (*name == stored.name ? "" : " as " + quote(*name)));
      }
    }
    return unexpected;
  }

  static std::string list_some(std::string_view label, std::span<std::string const> names) {
    if (names.empty()) return "";
    std::size_t const shown = std::min<std::size_t>(names.size(), 5);
    return concat(label, join(names.first(shown)),
                  shown < names.size() ? concat(" and ", names.size() - shown, " more. ") : ". ");
  }

  void require_same_names(std::vector<std::string> const& unexpected) const {
    std::vector<std::string> missing;
    for (Match const& match : matches_) {
      if (match.stored.empty()) missing.push_back(quote(match.held.info->name));
    }
    if (missing.empty() && unexpected.empty()) return;
    throw FileError(quote_path(files_->path()), " does not match the model. ",
                    list_some("It is missing ", missing),
                    list_some("It has the unexpected ", unexpected),
                    "Use this model's weights, or map or drop names with `rename`.");
  }

  void require_fit(HeldTensor const& held, StoredTensor const& stored) const {
    File const& file = file_of(*files_, stored);
    if (stored.shape != held.info->shape) {
      throw ShapeError(describe(stored, file), " has the shape ", stored.shape,
                       ", but the model's ", quote(held.info->name), " has ", held.info->shape,
                       ". Make the model's sizes match the file's.");
    }
    require_readable_as(file, stored, held.dtype);
    // The file may have been cut since it was opened.
    if (static_cast<Index>(file.size()) < stored.bytes.end) refuse_cut_file(file, stored);
  }

  /// Compares the elements of this rank's primary shards, so the ranks together compare them all.
  void require_same_values(Match const& match, StoredTensor const& other) const {
    StoredTensor const& first = *match.stored.front();
    DType const dtype = first.dtype == other.dtype && first.dtype ? *first.dtype : DType::float64;
    std::vector<std::byte> expected;
    std::vector<std::byte> found;
    auto const compare = [&](Range piece) {
      expected.resize(bytes_of(piece.size(), dtype));
      found.resize(expected.size());
      read(first, piece, dtype, expected.data());
      read(other, piece, dtype, found.data());
      if (std::memcmp(expected.data(), found.data(), found.size()) == 0) return;
      auto const byte = std::ranges::mismatch(expected, found).in1 - expected.begin();
      refuse_different(match, other, piece.begin + byte / static_cast<Index>(size_of(dtype)));
    };
    for (Shard const& shard : match.held.shards) {
      if (!shard.primary) continue;
      for_each_run(shard.box, first.shape, shard.part, shard.part.size(),
                   [&](Range run, Index) { for_each_piece(run, dtype, staging_bytes_, compare); });
    }
  }

  [[noreturn]] void refuse_different(Match const& match, StoredTensor const& other,
                                     Index element) const {
    throw FileError(quote(match.stored.front()->name), " and ", quote(other.name), " in ",
                    quote_path(files_->path()), " differ at element ", element,
                    ", but both load into the one tensor ", quote(match.held.info->name),
                    ". Untie them, or drop one with `rename`.");
  }

  void read(StoredTensor const& stored, Range range, DType dtype, void* values) const {
    read_elements(file_of(*files_, stored), stored, range, dtype, values, staging_bytes_);
  }

  WeightFiles const* files_ = nullptr;
  std::size_t staging_bytes_ = 0;
  std::vector<Match> matches_;
};

}  // namespace shardlib::detail
