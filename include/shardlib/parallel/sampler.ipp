#pragma once

#include <shardlib/parallel/sampler.hpp>

#include <algorithm>

namespace shardlib {

template <class Place>
SplitSampler<Place>::SplitSampler(Group<Place> const& group, SplitVocabulary const& vocabulary)
    : group_{group}, vocabulary_{group.host(), vocabulary, "a SplitSampler", ""} {
  candidates_.reserve(group, sampler_bytes(vocabulary_.widest, group.size()));
}

template <class Place>
void SplitSampler<Place>::choose(detail::GrainArguments const& logits, detail::Argument const& ids,
                                 DrawOptions const& options, StreamRef<Place> stream) {
  Index const rows = ids.count;
  vocabulary_.require_room("a draw", rows);
  vocabulary_.require_logits("the array of logits", logits, rows, options.pitch);
  detail::require_apart("a draw's array of ids", ids, logits);
  if (!is_finite(options.temperature) || options.temperature < 0)
    throw UsageError("the temperature is ", options.temperature, ". Use 0 or more.");

  // Every rank has as many grains and tiles as the one with the largest share. The rest are empty.
  detail::LargestShare const largest{vocabulary_.widest, group_.size()};
  Index const per_row = largest.tiles_per_grain();
  Index const count = rows * per_row;
  detail::TokenIds const drawn = detail::as_ids(ids);
  candidates_.use(stream, [&](std::byte* memory) {
    auto* const all = reinterpret_cast<detail::Candidate*>(memory);
    detail::Candidate* const own = all + count * largest.grains * group_.rank();
    for (int k = 0; k < largest.grains; ++k) {
      detail::HeldIds const held = vocabulary_.ids_of(k);
      int const source = std::min(k, logits.size() - 1);
      detail::Loops<Place>::for_each_row(
          stream, count,
          detail::NominateInTiles{held,
                                  detail::as_floats(logits[source]),
                                  vocabulary_.pitch_of(source, options.pitch),
                                  {held.held.size(), detail::reduced_tile, per_row},
                                  options.temperature,
                                  options.key,
                                  own + count * k});
    }
    group_.all_gather(own, all, count * largest.grains, DType::uint64, stream,
                      "a draw from split logits");
    shardlib::for_each(stream, rows,
                       detail::ChooseCandidates{all, group_.size() * largest.grains, rows, per_row,
                                                ids.data, drawn.are_wide});
  });
  for (Index row = 0; Place::memory != Memory::device && row < rows; ++row) {
    if (drawn[row] != detail::Candidate::none) continue;
    throw NumericError("cannot draw from row ", row,
                       " of the logits: it has a NaN, or nothing above minus infinity. Check the "
                       "weights, and any mask.");
  }
}

}  // namespace shardlib
