#pragma once

#include <shardlib/parallel/sampler.hpp>

namespace shardlib {

template <class Place>
SplitSampler<Place>::SplitSampler(Group<Place> const& group, SplitVocabulary const& vocabulary)
    : group_{group}, vocabulary_{group.host(), vocabulary, "a SplitSampler", ""} {
  candidates_.reserve(group, sampler_bytes(vocabulary_.widest, group.size()));
}

template <class Place>
void SplitSampler<Place>::choose(detail::Argument const& logits, detail::Argument const& ids,
                                 DrawOptions const& options, StreamRef<Place> stream) {
  Index const rows = ids.count;
  Index const pitch = vocabulary_.pitch_or_share(options.pitch);
  vocabulary_.require_room("a draw", rows);
  detail::require_count("the array of logits", logits.count, rows * pitch,
                        "a row of this rank's columns, or of the pitch, for each id");
  detail::require_apart("a draw's array of ids", ids, {logits});
  if (!is_finite(options.temperature) || options.temperature < 0)
    throw UsageError("the temperature is ", options.temperature, ". Use 0 or more.");

  // Every rank has as many tiles as the one with the longest share.
  Index const longest = detail::longest_share(vocabulary_.widest, group_.size());
  detail::Tiles const tiles{vocabulary_.ids.held.size(), detail::reduced_tile,
                            detail::ceil_div(longest, detail::reduced_tile)};
  Index const count = rows * tiles.per_row;
  detail::TokenIds const drawn = detail::as_ids(ids);
  candidates_.use(stream, [&](std::byte* memory) {
    auto* const all = reinterpret_cast<detail::Candidate*>(memory);
    detail::Candidate* const own = all + count * group_.rank();
    shardlib::for_each(stream, count,
                       detail::NominateInTiles{vocabulary_.ids, detail::as_floats(logits), pitch,
                                               tiles, options.temperature, options.key, own});
    group_.all_gather(own, all, count, DType::uint64, stream, "a draw from split logits");
    shardlib::for_each(stream, rows,
                       detail::ChooseCandidates{all, group_.size(), rows, tiles.per_row, ids.data,
                                                drawn.are_wide});
  });
  for (Index row = 0; Place::memory != Memory::device && row < rows; ++row) {
    if (drawn[row] != detail::Candidate::none) continue;
    throw NumericError("cannot draw from row ", row,
                       " of the logits: it has a NaN, or nothing above minus infinity. Check the "
                       "weights, and any mask.");
  }
}

}  // namespace shardlib
