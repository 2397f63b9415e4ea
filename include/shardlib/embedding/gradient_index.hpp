#pragma once

#include <shardlib/embedding/gradient_log.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

/// What kernels need of a log that is being indexed.
struct LogToIndex {
  Index const* rows;
  LoggedUse const* uses;
  Index row_count;
};

/// One log's part of the index. The first `counted` of its sorted uses have a gradient.
struct IndexedLog {
  LogToIndex log;
  Index first;
  Index length;
  Index* starts;
  Index counted;
  Index touched;
};

/// The arrays of an index. A log has the same positions in each, and one more of the `starts`.
struct UseIndex {
  SegmentSort sort;
  LogToIndex const* logs;
  /// For each log, the `counted` and the `touched` of an `IndexedLog`.
  Index* counts;
  Index* rows;
  Index* starts;
  Index* arrivals;
  float* weights;

  [[nodiscard]] SHARDLIB_INLINE IndexedLog log(Index number) const {
    Range const range = sort.segments.range(number);
    return {logs[number], range.begin, range.size(), starts + range.begin + number, 0, 0};
  }
};

struct KeyUses {
  UseIndex at;

  [[nodiscard]] SHARDLIB_INLINE IndexedLog part(Index number) const { return at.log(number); }

  SHARDLIB_INLINE void operator()(IndexedLog const& part, Index i) const {
    // They are read next in the sorted order, which a CPU could not foresee.
    if (i % 8 == 0) prefetch<CacheLevel::second>(part.log.uses + i, 1);
    at.sort.keys[part.first + i] = static_cast<std::uint64_t>(part.log.rows[i]);
  }
};

/// Runs for each log, after the sort.
struct CountTouched {
  UseIndex at;

  SHARDLIB_HOST_DEVICE void operator()(Index number) const {
    IndexedLog const part = at.log(number);
    Index const counted = first_where({0, part.length}, [&](Index i) {
      return static_cast<Index>(at.sort.keys[part.first + i]) == part.log.row_count;
    });
    Index const touched = counted == 0 ? 0 : Index{at.sort.runs[part.first + counted - 1]} + 1;
    part.starts[0] = 0;
    at.counts[2 * number] = counted;
    at.counts[2 * number + 1] = touched;
  }
};

/// Writes the sorted uses as a `RowGradient`.
struct FileUses {
  UseIndex at;
  bool on_gpu;

  [[nodiscard]] SHARDLIB_INLINE IndexedLog part(Index number) const {
    IndexedLog part = at.log(number);
    part.counted = at.counts[2 * number];
    part.touched = at.counts[2 * number + 1];
    return part;
  }

  SHARDLIB_INLINE void operator()(IndexedLog const& part, Index i) const {
    Index const sorted = part.first + i;
    if (on_gpu && i >= part.touched) {
      at.rows[sorted] = no_row;
      part.starts[i + 1] = part.counted;
    }
    LoggedUse const use = part.log.uses[at.sort.order[sorted] - part.first];
    at.arrivals[sorted] = use.arrival;
    at.weights[sorted] = use.weight;
    Position const run = at.sort.runs[sorted];
    if (i >= part.counted) return;
    // The last use of a row writes for it. A CPU lets each overwrite the last, and spares a branch.
    if (on_gpu && i + 1 < part.counted && at.sort.runs[sorted + 1] == run) return;
    at.rows[part.first + run] = static_cast<Index>(at.sort.keys[sorted]);
    part.starts[run + 1] = i + 1;
  }
};

/// Sorts the uses of some logs by row, all at once, and holds the results. The host does not wait.
template <class Place>
class GradientIndex {
 public:
  /// Makes the `gradient()` of these logs right for work on `stream`. Those that it had indexed
  /// before must still exist, and lose theirs.
  void build(Group<Place> const& group, std::span<GradientLog<Place>* const> logs,
             StreamRef<Place> stream) {
    for (GradientLog<Place>* const log : logs_) log->forget_index();
    logs_.assign(logs.begin(), logs.end());
    Index const count = std::ssize(logs_);
    Index size = 0;
    for (GradientLog<Place> const* const log : logs_) size += log->use_count_;
    if (size > most_sorted)
      throw UsageError("tables have had over 2^32 ids since their last step. Step more often.");
    Index* const indices = indices_.reserve(group, 3 * size + 3 * count, stream);
    UseIndex at{{},
                nullptr,
                indices,
                indices + 2 * count,
                indices + 2 * count + size,
                indices + 3 * count + 2 * size,
                weights_.reserve(group, size, stream)};
    // A CPU takes one log at a time, so that the sort's memory stays in its caches.
    std::size_t const each = on_gpu ? logs.size() : 1;
    for (std::size_t first = 0; first < logs.size(); first += each)
      add(group, logs.subspan(first, each), at, stream);
  }

  /// The exact number of a log's touched rows. The host waits for `stream`.
  [[nodiscard]] Index count_touched(Group<Place> const& group, GradientLog<Place> const& log,
                                    StreamRef<Place> stream) const {
    Index touched = 0;
    if (log.gradient().count == 0) return touched;
    auto const number = std::ranges::find(logs_, &log) - logs_.begin();
    read_back(group, &touched, indices_.data() + 2 * number + 1, sizeof(touched), stream);
    return touched;
  }

  [[nodiscard]] std::size_t bytes() const {
    return sorter_.bytes() + indices_.bytes() + weights_.bytes();
  }

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  /// Indexes some logs at `at`, and moves that past them.
  void add(Group<Place> const& group, std::span<GradientLog<Place>* const> logs, UseIndex& at,
           StreamRef<Place> stream) {
    int const most_bits = describe(logs);
    Ragged const segments{starts_.upload(group, stream), std::ssize(logs), starts_.host.back()};
    at.sort = sorter_.prepare(group, segments, bits_.upload(group, stream), stream);
    at.logs = described_.upload(group, stream);
    for_each_in(stream, segments, KeyUses{at});
    sorter_.sort(group, at.sort, most_bits, stream);
    shardlib::for_each(stream, segments.count, CountTouched{at});
    for_each_in(stream, segments, FileUses{at, on_gpu});
    for (GradientLog<Place>* const log : logs) {
      Index const uses = log->use_count_;
      log->indexed_ = {{nullptr, DType::float32, 0, 0, at.starts, at.arrivals, at.weights, uses},
                       at.rows,
                       on_gpu ? std::min(uses, log->row_count_) : at.counts[1]};
      log->is_indexed_ = true;
      at = {{},
            nullptr,
            at.counts + 2,
            at.rows + uses,
            at.starts + uses + 1,
            at.arrivals + uses,
            at.weights + uses};
    }
  }

  /// Returns the most bits that a log's sort needs.
  int describe(std::span<GradientLog<Place>* const> logs) {
    starts_.host.assign(1, 0);
    bits_.host.clear();
    described_.host.clear();
    int most_bits = 1;
    for (GradientLog<Place> const* const log : logs) {
      starts_.host.push_back(starts_.host.back() + log->use_count_);
      bits_.host.push_back(key_bits(log->row_count_));
      described_.host.push_back({log->rows_.data(), log->uses_.data(), log->row_count_});
      most_bits = std::max<int>(most_bits, bits_.host.back());
    }
    return most_bits;
  }

  std::vector<GradientLog<Place>*> logs_;
  // The memory of a `UseIndex`.
  Mirror<Index, Place> starts_;
  Mirror<std::uint8_t, Place> bits_;
  Mirror<LogToIndex, Place> described_;
  SegmentSorter<Place> sorter_;
  Scratch<Index, Place> indices_;
  Scratch<float, Place> weights_;
};

}  // namespace shardlib::detail
