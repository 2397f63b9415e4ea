#pragma once

#include <shardlib/embedding/row_cache.hpp>

#include <algorithm>
#include <limits>

namespace shardlib::detail {

/// Whether a sample of the swaps finds one of its rows on the disk.
inline bool waits_for_disk(MappedFile const& file, std::span<RowSwap const> swaps,
                           std::size_t row_bytes) {
  constexpr std::size_t samples = 32;
  for (std::size_t i = 0; i < swaps.size(); i += swaps.size() / samples + 1) {
    for (Index const row : {swaps[i].leaving, swaps[i].coming}) {
      if (row != no_row && !file.is_resident(static_cast<std::size_t>(row) * row_bytes))
        return true;
    }
  }
  return false;
}

/// A row that leaves is read too, because it fills only a part of its page.
inline void read_rows_ahead(MappedFile const& file, std::span<RowSwap const> swaps,
                            std::size_t row_bytes) {
  for (RowSwap const& swap : swaps) {
    for (Index const row : {swap.leaving, swap.coming}) {
      if (row != no_row) file.read_ahead(static_cast<std::size_t>(row) * row_bytes, row_bytes);
    }
  }
}

template <class Place>
RowCache<Place>::RowCache(Group<Place> const& group, Index rows, Index slots)
    : group_{group},
      side_{group.side_stream()},
      rows_{rows},
      slot_of_{local_buffer<std::int32_t>(group, rows)},
      counters_{local_buffer<CacheCounters>(group, 1)} {
  Place::zero(counters_.data(), counters_.bytes(), group.stream());
  resize(std::min(slots, rows));
}

template <class Place>
RowCache<Place>::~RowCache() {
  // Pinned memory is freed at once, and not in a stream's order.
  ignoring_errors([&] { group_.synchronize(side_); });
}

template <class Place>
std::size_t RowCache<Place>::bytes_for(Index rows, Index slots, std::size_t row_bytes) {
  constexpr std::size_t directory_bytes = sizeof(Index) + sizeof(std::uint32_t) + sizeof(RowSwap);
  return static_cast<std::size_t>(rows) * sizeof(std::int32_t) +
         static_cast<std::size_t>(std::min(slots, rows)) * (row_bytes + directory_bytes);
}

template <class Place>
void RowCache<Place>::add(RowHome home) {
  vacate();
  homes_.push_back(std::move(home));
  try {
    resize(slots());
  } catch (...) {
    homes_.pop_back();
    throw;
  }
}

template <class Place>
void RowCache<Place>::remove(void const* home) noexcept {
  ignoring_errors([&] { group_.synchronize(side_); });
  auto const is_it = [&](RowHome const& each) { return each.rows.data == home; };
  auto const at = std::ranges::find_if(homes_, is_it) - homes_.begin();
  homes_.erase(homes_.begin() + at);
  if (arrays_.empty()) return;
  std::erase_if(by_slot_, [&](auto const& each) { return each.get() == arrays_.begin()[at].data; });
  arrays_.erase(arrays_.begin() + at);
}

template <class Place>
void RowCache<Place>::fetch(WantedRows& wanted) {
  while (!try_fetch(wanted, side_)) {
    // The hand needs some slots that it may take, and the next call may be a little larger.
    Index const needed = slots_needed(wanted.count);
    resize(std::max(slots(), std::min(needed + needed / 8, rows_)));
  }
}

template <class Place>
bool RowCache<Place>::try_fetch(WantedRows& wanted, StreamRef<Place> stream) {
  if (wanted.count == 0 || wanted.found_at == changes_) return true;
  if (calls_ == SlotMark::last_call) return false;
  CacheCall const call{++calls_, wanted.is_new_lookup, wanted.will_change};
  Place::zero(&counters_.data()->missing, sizeof(CacheCounters::missing), stream);
  auto const find_places = [&](bool only_missing) {
    shardlib::for_each(
        stream, wanted.count,
        FindPlaces{slot_of_.data(), wanted.rows, wanted.places, wanted.count, only_missing});
  };
  find_places(false);
  shardlib::for_each(stream, wanted.count,
                     MarkRows{directory_, call, wanted.rows, wanted.places, wanted.count});
  Index missing = std::min(wanted.count, rows_);
  if (missing > slots() && slots_needed(wanted.count) > slots()) return false;
  if constexpr (!on_gpu) missing = counters_.data()->missing;
  if (missing > 0) {
    shardlib::for_each(stream, missing, ChooseSlots{directory_, call});
    find_places(true);
    swap_rows(missing, stream);
    is_vacant_ = false;
    ++changes_;
  }
  if (std::exchange(wanted.is_new_lookup, false)) ids_ += wanted.count;
  wanted.found_at = changes_;
  return true;
}

template <class Place>
void RowCache<Place>::vacate() {
  if (std::exchange(is_vacant_, true)) return;
  shardlib::for_each(side_, slots(), VacateSlots{directory_});
  swap_rows(slots(), side_);
  ++changes_;
}

template <class Place>
Index RowCache<Place>::misses() const {
  Index misses = 0;
  read_back(group_, &misses, &counters_.data()->misses, sizeof(misses), side_);
  return misses;
}

template <class Place>
void RowCache<Place>::resize(Index slots) {
  if (slots > std::numeric_limits<std::int32_t>::max()) {
    throw UsageError("a cache cannot hold ", slots,
                     " rows. Keep `cache_rows`, and the ids of a step, below 2^31.");
  }
  vacate();
  group_.synchronize(side_);
  directory_ = {slot_of_.data(), nullptr, nullptr, nullptr, counters_.data(), 0};
  arrays_.clear();
  by_slot_.clear();

  StreamRef<Place> const stream = group_.stream();
  std::vector<Allocation> by_slot;
  auto const zeros = [&]<class T>(T /*element*/, Index each) {
    auto const buffer = local_buffer<T>(group_, slots * each);
    Place::zero(buffer.data(), buffer.bytes(), stream);
    by_slot.push_back(buffer.share());
    return buffer.data();
  };
  CacheDirectory const directory{slot_of_.data(),           zeros(Index{}, 1),
                                 zeros(std::uint32_t{}, 1), zeros(RowSwap{}, 1),
                                 counters_.data(),          static_cast<std::uint32_t>(slots)};
  std::vector<RowArray> arrays;
  for (RowHome const& home : homes_) {
    auto const row_bytes = static_cast<Index>(bytes_of(home.rows.width, home.rows.dtype));
    arrays.push_back({zeros(std::byte{}, row_bytes), home.rows.width, home.rows.dtype});
  }
  Place::zero(slot_of_.data(), slot_of_.bytes(), stream);
  Place::zero(&counters_.data()->hand, sizeof(CacheCounters::hand), stream);
  group_.synchronize(stream);
  calls_ = 0;
  by_slot_ = std::move(by_slot);
  directory_ = directory;
  if (slots > 0) arrays_ = std::move(arrays);
}

template <class Place>
Index RowCache<Place>::slots_needed(Index count) const {
  if constexpr (on_gpu) {
    return std::min(count, rows_);
  } else {
    auto const is_marked = [&](std::uint32_t mark) {
      return mark >> SlotMark::call_shift == calls_;
    };
    return counters_.data()->missing +
           std::count_if(directory_.marks, directory_.marks + slots(), is_marked);
  }
}

template <class Place>
void RowCache<Place>::swap_rows(Index count, StreamRef<Place> stream) {
  // Enough reads to keep a disk busy, and few enough that their pages stay until they are used.
  constexpr Index window = 512;
  for (std::size_t i = 0; i < homes_.size(); ++i) {
    RowHome const& home = homes_[i];
    std::size_t const row_bytes = bytes_of(home.rows.width, home.rows.dtype);
    auto const carry_out = [&](Range swaps) {
      Loops<Place>::for_each_row(
          stream, swaps.size(),
          SwapRows{static_cast<std::byte*>(home.rows.data),
                   static_cast<std::byte*>(arrays_[i].data), static_cast<Index>(row_bytes),
                   directory_.swaps, &counters_.data()->missing, swaps.begin});
    };
    auto const listed = [&](Range swaps) {
      return std::span{directory_.swaps + swaps.begin, directory_.swaps + swaps.end};
    };
    if (home.file != nullptr) home.file->expect_scattered_use();
    if (home.file == nullptr || !waits_for_disk(*home.file, listed({0, count}), row_bytes)) {
      carry_out({0, count});
      continue;
    }
    home.file->set_may_stay_dirty(false);  // the host has no room for it after all
    home.file->expect_scattered_use();
    for (Index number = 0; (number - 1) * window < count; ++number) {
      read_rows_ahead(*home.file, listed(chunk(count, window, number)), row_bytes);
      if (number > 0) carry_out(chunk(count, window, number - 1));
    }
  }
}

}  // namespace shardlib::detail
