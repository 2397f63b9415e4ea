#pragma once

#include <shardlib/parallel/vocabulary.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

#include <cstdint>
#include <limits>

namespace shardlib::detail {

SHARDLIB_BODY Index longest_share(SplitVocabulary const& vocabulary, int ranks) {
  constexpr Index most = std::numeric_limits<std::int32_t>::max();
  for (Index const count : {vocabulary.size, vocabulary.max_tokens}) {
    if (count >= 1 && count <= most) continue;
    throw UsageError("a SplitVocabulary has a size of ", vocabulary.size, " and max_tokens of ",
                     vocabulary.max_tokens, ". Set both, from 1 to ", most, '.');
  }
  return vocabulary.share.value_or(even_share(vocabulary.size, 0, ranks)).size();
}

SHARDLIB_BODY AgreedVocabulary::AgreedVocabulary(HostChannel const& host,
                                                 SplitVocabulary const& given,
                                                 std::string_view what, std::string const& options)
    : widest{given} {
  host.agree(what, concat("size ", given.size, "\nmax_tokens ", given.max_tokens, '\n', options));
  longest_share(given, host.size());
  Range const own = given.share.value_or(even_share(given.size, host.rank(), host.size()));
  std::vector<Range> const shares = host.all_gather(what, own);
  Index end = 0;
  Index longest = 0;
  bool follow = true;
  for (Range const each : shares) {
    follow = follow && each.size() >= 0 && (each.empty() || each.begin == end);
    end += each.size();
    longest = std::max(longest, each.size());
  }
  if (!follow || end < given.size) {
    throw ShapeError("the ranks of ", what, " hold the ids ", join(shares),
                     ". These must follow each other from 0, and reach ", given.size,
                     ". Give the group of the axis that the vocabulary is split on.");
  }
  ids = {given.size, clamp(own, {0, given.size})};
  share = own.size();
  widest.share = Range{0, longest};
}

SHARDLIB_BODY void AgreedVocabulary::require_room(std::string_view call, Index tokens) const {
  if (tokens <= widest.max_tokens) return;
  throw ShapeError(call, " has ", tokens, " tokens, but the vocabulary's max_tokens is ",
                   widest.max_tokens, ". Raise that.");
}

SHARDLIB_BODY Index AgreedVocabulary::pitch_or_share(Index pitch) const {
  if (pitch == 0 || pitch >= share) return pitch == 0 ? share : pitch;
  throw ShapeError("the pitch of the logits is ", pitch, ", but this rank has ", share,
                   " columns. Give at least that, or 0 for dense rows.");
}

SHARDLIB_BODY void AgreedVocabulary::require_known(TokenIds tokens, Index count) const {
  for (Index token = 0; token < count; ++token) {
    if (ids.has(tokens[token])) continue;
    throw UsageError("token ", token, " has the id ", tokens[token],
                     ", but the vocabulary's are from 0 to ", ids.size - 1,
                     ". Use the tokenizer that the model was made for.");
  }
}

SHARDLIB_BODY void require_apart(std::string_view what, Argument const& written,
                                 std::initializer_list<Argument> others) {
  for (Argument const& other : others) {
    if (overlap(written, other))
      throw UsageError(what, " overlaps another array of the call. Keep them apart.");
  }
}

}  // namespace shardlib::detail
