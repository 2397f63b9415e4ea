#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/tensor/piece.hpp>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <utility>

namespace shardlib::detail {

inline constexpr std::string_view transfer_set_up = "the set-up of a transfer";

/// The tensors at one end of a transfer, whichever ranks list them, under each of their names.
class Catalogue {
 public:
  struct Entry {
    Shape shape;
    DType dtype;
    /// The first of its tensor's names.
    std::string tensor;
    /// The first rank that lists it.
    int rank;
  };

  /// Collective. Ranks mostly list the same tensors, so only one copy of each list travels.
  Catalogue(HostChannel const& host, std::span<HeldTensor const> own) {
    std::string text;
    for (HeldTensor const& tensor : own) {
      append(text, tensor.name, tensor);
      for (std::string const& alias : tensor.aliases) append(text, alias, tensor);
    }
    std::set<std::uint64_t> seen;
    int rank = 0;
    for (std::uint64_t const hash : host.all_gather(transfer_set_up, hash_text(text))) {
      if (seen.insert(hash).second) enter(host.broadcast(transfer_set_up, text, rank), rank);
      ++rank;
    }
  }

  /// The names in the order in which they were first listed.
  [[nodiscard]] std::span<std::string const> names() const { return names_; }
  [[nodiscard]] Entry const* find(std::string const& name) const {
    auto const found = entries_.find(name);
    return found == entries_.end() ? nullptr : &found->second;
  }

  /// The tensors of these names, with the pieces that this rank has of each.
  [[nodiscard]] std::vector<HeldTensor> pick(std::span<std::string const> names,
                                             std::span<HeldTensor const> own) const {
    std::map<std::string_view, HeldTensor const*> held;
    for (HeldTensor const& tensor : own) {
      held[tensor.name] = &tensor;
      for (std::string const& alias : tensor.aliases) held[alias] = &tensor;
    }
    std::vector<HeldTensor> picked;
    for (std::string const& name : names) {
      Entry const& entry = entries_.at(name);
      picked.push_back({name, entry.shape, entry.dtype});
      if (auto const found = held.find(name); found != held.end())
        picked.back().pieces = found->second->pieces;
    }
    return picked;
  }

 private:
  /// What comes before the two names of an entry, as it travels. It has no padding to hash.
  struct Head {
    std::size_t name_bytes;
    std::size_t tensor_bytes;
    std::size_t dtype;
    std::size_t ndim;
    std::array<Index, Shape::max_dimensions> extents;
  };

  static void append(std::string& text, std::string const& name, HeldTensor const& tensor) {
    Head head{name.size(),
              tensor.name.size(),
              static_cast<std::size_t>(tensor.dtype),
              static_cast<std::size_t>(tensor.shape.ndim()),
              {}};
    std::ranges::copy(tensor.shape, head.extents.begin());
    text.append(reinterpret_cast<char const*>(&head), sizeof(head))
        .append(name)
        .append(tensor.name);
  }

  void enter(std::string_view text, int rank) {
    auto const take = [&](std::size_t bytes) {
      return std::exchange(text, text.substr(bytes)).substr(0, bytes);
    };
    while (!text.empty()) {
      Head head{};
      std::memcpy(&head, take(sizeof(head)).data(), sizeof(head));
      std::string const name{take(head.name_bytes)};
      Entry const entry{Shape{std::span{head.extents}.first(head.ndim)},
                        static_cast<DType>(head.dtype), std::string{take(head.tensor_bytes)}, rank};
      auto const [known, is_new] = entries_.try_emplace(name, entry);
      if (is_new) names_.push_back(name);
      Entry const& first = known->second;
      if (first.shape == entry.shape && first.dtype == entry.dtype) continue;
      throw MismatchError(quote(name), " is ", first.dtype, ' ', first.shape, " on rank ",
                          first.rank, ", but ", entry.dtype, ' ', entry.shape, " on rank ", rank,
                          ". Give it one shape and dtype at each end of a transfer.");
    }
  }

  std::map<std::string, Entry> entries_;
  std::vector<std::string> names_;
};

}  // namespace shardlib::detail
