#pragma once

#include <shardlib/parallel/expert_routing.hpp>
#include <shardlib/parallel/vocabulary.hpp>
#include <shardlib/parallel/workspace.hpp>

#include <cstdint>
#include <vector>

namespace shardlib::detail {

/// Sorts a rank's choices, exchanges their counts, and refuses a routing that cannot be carried
/// out.
template <class Place>
class ExpertRouter {
 public:
  /// Collective. The host waits.
  ExpertRouter(Group<Place> const& group, DispatchOptions const& options)
      : group_{group},
        options_{options},
        keys_{options.experts, group.size()},
        key_of_expert_{local_buffer<std::int32_t>(group, options.experts)},
        scratch_{
            local_buffer<std::byte>(group, static_cast<Index>(Loops<Place>::scratch_bytes(sort_in(
                                               nullptr, options.max_tokens * options.top_k))))},
        counts_{allocate(host_allocator_of<Place>(), bytes_of(all_counts(), DType::int32), nullptr),
                all_counts()},
        has_had_tokens_(static_cast<std::size_t>(group.size())) {
    words_.reserve(group, sorting_bytes(options, group.size()));
    std::vector<std::int32_t> const table = keys_.table();  // it must outlast the copy
    Place::copy(key_of_expert_.data(), table.data(), key_of_expert_.bytes(), group.stream());
    group.synchronize(group.stream());
  }

  [[nodiscard]] std::size_t bytes() const {
    return key_of_expert_.bytes() + scratch_.bytes() + words_.bytes();
  }

  void route(RoutingState<Place>& routing, Argument const& ids, StreamRef<Place> stream) {
    words_.use(stream, [&](std::byte* memory) {
      auto* const words = reinterpret_cast<std::int32_t*>(memory);
      std::int32_t const* const sorted = sort(words, ids, stream);
      KeyCounts const counts = exchange_counts(words, stream);
      require_good_ids(counts, ids, stream);
      counts.require_capacity(options_.capacity);
      require_tokens_of_their_own(counts, ids, stream);
      std::int32_t* const shifts = words + all_counts();
      shardlib::for_each(
          stream, group_.size(),
          LandKeys{keys_.turns, keys_.ranks, group_.rank(), options_.alignment, words, shifts});
      shardlib::for_each(
          stream, ids.count,
          FileChoices{as_ids(ids), options_.top_k, group_.size(), key_of_expert_.data(), shifts,
                      sorted, routing.choices.data()});
      routing.runs.assign(counts, group_.rank(), options_.alignment);
      routing.number = ++routings_;
    });
  }

 private:
  [[nodiscard]] Index own_counts() const { return keys_.count() + 1; }
  [[nodiscard]] Index all_counts() const { return own_counts() * group_.size(); }

  /// Without `words`, it has only the sizes.
  [[nodiscard]] KeySort sort_in(std::int32_t* words, Index size) const {
    auto const at = [&](Index word) { return words == nullptr ? nullptr : words + word; };
    Index const first = all_counts() + keys_.count();
    return {.size = static_cast<int>(size),
            .kinds = static_cast<int>(own_counts()),
            .keys = at(first),
            .spare_keys = at(first + size),
            .values = at(first + 2 * size),
            .spare_values = at(first + 3 * size),
            .counts = at(own_counts() * group_.rank())};
  }

  std::int32_t const* sort(std::int32_t* words, Argument const& ids, StreamRef<Place> stream) {
    // A wrong number of ids is counted as one bad id, so that the other ranks hear of it.
    bool const fits =
        ids.count % options_.top_k == 0 && ids.count <= options_.max_tokens * options_.top_k;
    KeySort const work = sort_in(words, fits ? ids.count : 1);
    if (work.size == 0) {
      Place::zero(work.counts, bytes_of(own_counts(), DType::int32), stream);
      return nullptr;
    }
    shardlib::for_each(stream, work.size,
                       KeyChoices{as_ids(ids), fits ? options_.experts : 0, key_of_expert_.data(),
                                  work.kinds - 1, work.keys, work.values});
    return Loops<Place>::run(stream, work, {scratch_.data(), scratch_.bytes()});
  }

  KeyCounts exchange_counts(std::int32_t* words, StreamRef<Place> stream) {
    group_.all_gather(words + own_counts() * group_.rank(), words, own_counts(), DType::int32,
                      stream, "the counts of a routing");
    Place::copy(counts_.data(), words, counts_.bytes(), stream);
    group_.synchronize(stream);
    return {keys_, counts_.data()};
  }

  [[nodiscard]] std::vector<Index> on_host(Argument const& ids, StreamRef<Place> stream) const {
    Buffer<std::byte> const raw{static_cast<Index>(ids.bytes()), {}};
    read_back(group_, raw.data(), ids.data, ids.bytes(), stream);
    TokenIds const narrow_or_wide = as_ids({raw.data(), ids.count, ids.dtype});
    std::vector<Index> wide(static_cast<std::size_t>(ids.count));
    for (Index i = 0; i < ids.count; ++i) wide[i] = narrow_or_wide[i];
    return wide;
  }

  void require_good_ids(KeyCounts const& counts, Argument const& ids,
                        StreamRef<Place> stream) const {
    if (!counts.has_bad_ids()) return;
    std::vector<Index> const own = on_host(ids, stream);
    group_.host().together("a routing", [&] { require_routable(options_, own); });
  }

  /// The ranks are compared each time that one has tokens for the first time.
  void require_tokens_of_their_own(KeyCounts const& counts, Argument const& ids,
                                   StreamRef<Place> stream) {
    auto const is_new = [&](int rank) {
      return !has_had_tokens_[rank] && counts.sent_by(rank) > 0;
    };
    bool is_due = false;
    for (int rank = 0; rank < group_.size(); ++rank) is_due = is_due || is_new(rank);
    if (!is_due || group_.size() == 1) return;
    require_unshared(group_.host(), group_.lineage(), on_host(ids, stream));
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (is_new(rank)) has_had_tokens_[rank] = true;
    }
  }

  Group<Place> group_;
  DispatchOptions options_;
  ExpertKeys keys_;
  Buffer<std::int32_t, Place> key_of_expert_;
  Buffer<std::byte, Place> scratch_;
  /// In the host's memory, which is pinned for a GPU.
  Buffer<std::int32_t> counts_;
  std::vector<bool> has_had_tokens_;
  Index routings_ = 0;
  /// It comes last, so that the buffers above are freed after its last use.
  Workspace<Place> words_;
};

}  // namespace shardlib::detail
