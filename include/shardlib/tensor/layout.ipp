#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/tensor/layout.hpp>

#include <algorithm>
#include <unordered_map>

namespace shardlib::detail {

inline std::uint64_t hash_of(Shape const& shape, std::uint64_t hash) {
  for (Index const extent : shape) hash = mix(hash, static_cast<std::uint64_t>(extent));
  return hash;
}

inline std::vector<Layout::Cell> cells_of(std::span<Layout::Entry const> entries) {
  std::vector<Layout::Cell> cells;
  std::unordered_map<std::uint64_t, std::size_t> by_hash;
  std::uint32_t piece = 0;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    auto const& [box, rank, primary, may_differ] = entries[i];
    piece = i > 0 && entries[i - 1].rank == rank ? piece + 1 : 0;
    if (box.numel() == 0) continue;
    std::size_t at = 0;
    // Boxes whose hashes collide take the next free key.
    for (std::uint64_t key = hash_of(box.sizes, hash_of(box.offsets, 1));; ++key) {
      at = by_hash.try_emplace(key, cells.size()).first->second;
      if (at == cells.size()) cells.push_back({box, {}});
      if (cells[at].box == box) break;
    }
    cells[at].holders.push_back({rank, piece});
    cells[at].primaries += primary ? 1 : 0;
    if (primary && may_differ) cells[at].only_source = cells[at].holders.back();
  }
  return cells;
}

inline std::vector<Box> boxes_in(std::span<Layout::Cell const> cells) {
  std::vector<Box> boxes;
  boxes.reserve(cells.size());
  for (Layout::Cell const& cell : cells) boxes.push_back(cell.box);
  return boxes;
}

SHARDLIB_BODY Layout::Layout(std::span<Entry const> entries)
    : cells_{cells_of(entries)}, index_{boxes_in(cells_)} {
  for (std::size_t cell = 0; cell < cells_.size(); ++cell) {
    for (Holder const& holder : cells_[cell].holders) by_rank_.emplace_back(holder.rank, cell);
  }
  std::ranges::sort(by_rank_);
}

SHARDLIB_BODY std::vector<std::size_t> Layout::held_by(int rank) const {
  std::vector<std::size_t> held;
  auto next = std::ranges::lower_bound(by_rank_, std::pair<int, std::size_t>{rank, 0});
  for (; next != by_rank_.end() && next->first == rank; ++next) {
    if (held.empty() || held.back() != next->second) held.push_back(next->second);
  }
  return held;
}

SHARDLIB_BODY std::shared_ptr<Layout const> Layout::on_one_rank(std::span<Box const> boxes,
                                                                int rank) {
  std::vector<Entry> entries;
  entries.reserve(boxes.size());
  for (Box const& box : boxes) entries.push_back({box, rank});
  return std::make_shared<Layout const>(entries);
}

/// For each tensor, the last one before it that has its shape and, but for the digits, its name.
/// That is the one most likely to be cut alike. A tensor that has none gets its own position.
inline std::vector<std::size_t> likely_twins(std::span<HeldTensor const> tensors) {
  std::unordered_map<std::uint64_t, std::size_t> latest;
  std::vector<std::size_t> twins;
  for (HeldTensor const& tensor : tensors) {
    std::string kind = tensor.name;
    std::erase_if(kind, [](char c) { return c >= '0' && c <= '9'; });
    auto const slot =
        latest.try_emplace(hash_of(tensor.shape, hash_text(kind)), twins.size()).first;
    twins.push_back(std::exchange(slot->second, twins.size()));
  }
  return twins;
}

inline bool is_cut_alike(HeldTensor const& a, HeldTensor const& b) {
  return a.shape == b.shape &&
         std::ranges::equal(a.pieces, b.pieces, [](Piece const& one, Piece const& other) {
           return one.box == other.box && one.primary == other.primary &&
                  one.may_differ == other.may_differ;
         });
}

SHARDLIB_BODY std::vector<LaidOutTensor> exchange_layouts(HostChannel const& host,
                                                          std::vector<HeldTensor> tensors) {
  constexpr std::string_view what = "the layouts of tensors";
  std::vector<std::size_t> const twins = likely_twins(tensors);
  // A tensor's bit is set if any rank cuts it unlike its twin.
  std::vector<std::uint64_t> differs(ceil_div<std::size_t>(tensors.size(), 64));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (twins[i] == i || !is_cut_alike(tensors[i], tensors[twins[i]]))
      differs[i / 64] |= std::uint64_t{1} << i % 64;
  }
  if (tensors.size() > 1) {
    for (auto const& theirs : host.all_gather_lists(what, differs)) {
      for (std::size_t word = 0; word < differs.size(); ++word) differs[word] |= theirs.at(word);
    }
  }
  auto const has_own_layout = [&](std::size_t i) { return (differs[i / 64] >> i % 64 & 1U) != 0; };

  struct Record {
    std::size_t tensor;
    Layout::Entry entry;
  };
  std::vector<Record> own;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!has_own_layout(i)) continue;
    for (Piece const& piece : tensors[i].pieces)
      own.push_back({i, {piece.box, host.rank(), piece.primary, piece.may_differ}});
  }
  std::vector<std::vector<Layout::Entry>> entries(tensors.size());
  for (auto const& theirs : host.all_gather_lists(what, std::move(own))) {
    for (Record const& record : theirs) entries.at(record.tensor).push_back(record.entry);
  }
  std::vector<LaidOutTensor> laid_out;
  laid_out.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    laid_out.push_back({std::move(tensors[i]), has_own_layout(i)
                                                   ? std::make_shared<Layout const>(entries[i])
                                                   : laid_out[twins[i]].layout});
  }
  return laid_out;
}

}  // namespace shardlib::detail
