#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/tensor/copier.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <sstream>
#include <vector>

namespace shardlib::detail {

inline std::uint64_t sum_over_ranks(HostChannel const& host, std::string_view what,
                                    std::uint64_t own) {
  auto const all = host.all_gather(what, own);
  return std::accumulate(all.begin(), all.end(), std::uint64_t{0});
}

SHARDLIB_BODY void require_covered(HostChannel const& host, Listing const& listing) {
  constexpr std::string_view what = "the check that shards cover their tensors";
  auto const is_covered = [&](std::span<ListedTensor const> tensors) {
    std::uint64_t balance = 0;
    for (ListedTensor const& tensor : tensors) {
      std::uint64_t own = host.rank() == 0 ? 0 - tiling_mark(Box::whole(tensor.shape)) : 0;
      for (Piece const& piece : to_read(tensor, host.rank()).pieces)
        own += piece.primary ? tiling_mark(piece.box) : 0;
      balance += own * (hash_text(tensor.name()) | 1U);
    }
    return sum_over_ranks(host, what, balance) == 0;
  };
  if (is_covered(listing.tensors)) return;
  for (ListedTensor const& tensor : listing.tensors) {
    if (is_covered({&tensor, 1})) continue;
    std::uint64_t own = 0;
    for (Piece const& piece : to_read(tensor, host.rank()).pieces)
      own += piece.primary ? piece.box.numel() : 0;
    throw ShapeError(
        "the primary shards of ", quote(tensor.name()), " hold ", sum_over_ranks(host, what, own),
        " elements, but must hold each of the ", tensor.shape.numel(), " of ", tensor.shape,
        " once. Use the group that holds all of it, with each element primary on one rank.");
  }
}

/// Whether it stands for the counts of several tensors that are stored as one.
inline bool is_joined_count(ListedTensor const& tensor) {
  return tensor.origin.is_count && tensor.origin.parts.size() > 1;
}

/// Whether its sources keep its replicas equal.
inline bool is_trusted(ListedTensor const& tensor) {
  return !is_joined_count(tensor) &&
         std::ranges::all_of(tensor.origin.parts, [](Origin::Part const& part) {
           return part.status && part.status->keeps_replicas_equal;
         });
}

SHARDLIB_BODY void require_equal_replicas(AnyGroup const& group, Listing const& listing) {
  constexpr std::string_view what = "the comparison of replicas";
  HostChannel const host = group.host();
  // Which tensors have replicas anywhere. The rest need not be read.
  std::vector<std::uint32_t> own;
  for (std::uint32_t i = 0; i < listing.tensors.size(); ++i) {
    ListedTensor const& tensor = listing.tensors[i];
    if (!is_trusted(tensor) && !std::ranges::all_of(tensor.pieces, &Piece::primary))
      own.push_back(i);
  }
  std::set<std::uint32_t> replicated;
  for (auto const& theirs : host.all_gather_lists(what, own))
    replicated.insert(theirs.begin(), theirs.end());
  if (replicated.empty()) return;

  struct Digest {
    std::uint64_t tensor, place, values;
  };
  std::vector<Digest> digests;
  Copier copier{group, checksum_chunk_bytes};
  for (std::uint32_t const i : replicated) {
    for (Piece const& piece : listing.tensors[i].pieces) {
      std::string sums;
      auto const window = static_cast<Index>(checksum_chunk_bytes / size_of(piece.dtype));
      copier.read(piece.box, {&piece, 1}, piece.dtype, window, [&](Range run, void const* values) {
        sums = checksum_of(sums + checksum_of(values, bytes_of(run.size(), piece.dtype)));
      });
      digests.push_back({i, hash_text(concat(piece.box)), hash_text(sums)});
    }
  }
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::pair<std::uint64_t, int>> first_seen;
  int rank = 0;
  for (auto const& theirs : host.all_gather_lists(what, digests)) {
    for (auto const& [tensor, place, values] : theirs) {
      auto const first = first_seen.try_emplace({tensor, place}, values, rank).first->second;
      if (first.first == values) continue;
      if (first.second == rank && is_joined_count(listing.tensors[tensor])) {
        throw UsageError(quote(listing.tensors[tensor].name()), " stands for several tensors that ",
                         "have not had the same number of updates. Save the optimizer without ",
                         "the rule that joins or stacks them.");
      }
      throw MismatchError("ranks ", first.second, " and ", rank, " hold different values of ",
                          quote(listing.tensors[tensor].name()), ", which is replicated, so only ",
                          "one would be saved. Make them equal, or save it with `per_rank`.");
    }
    ++rank;
  }
}

SHARDLIB_BODY Values agreed_values(HostChannel const& host, Listing const& listing) {
  constexpr std::string_view what = "the values to save";
  Values values;
  std::string description;
  host.together(what, [&] {
    for (HeldValue const& value : listing.values) {
      if (value.is_first_ranks) continue;
      std::string const& text = values[value.name] = value.text();
      if (text.size() > max_value_bytes) {
        throw UsageError("the value ", quote(value.name), " is past the limit of ",
                         describe_bytes(max_value_bytes), ". Save it with `replicated`.");
      }
      try {
        description += concat(quote(value.name), " = ", json_string(text), '\n');
      } catch (UsageError const&) {
        throw UsageError("the value ", quote(value.name),
                         " is not UTF-8. Save its bytes with `replicated`.");
      }
    }
  });
  host.agree(what, description);
  std::string own;
  for (HeldValue const& value : listing.values) {
    if (value.is_first_ranks) own += value.name + '\0' + value.text() + '\0';
  }
  std::istringstream first_ranks{host.broadcast(what, own, 0)};
  for (std::string name; std::getline(first_ranks, name, '\0');)
    std::getline(first_ranks, values[name], '\0');
  std::erase_if(values,
                [](auto const& value) { return is_optional(value.first) && value.second.empty(); });
  return values;
}

}  // namespace shardlib::detail
