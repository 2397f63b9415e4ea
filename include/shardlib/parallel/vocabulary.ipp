#pragma once

#include <shardlib/parallel/vocabulary.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

#include <cstdint>
#include <limits>

namespace shardlib::detail {

SHARDLIB_BODY LargestShare::LargestShare(SplitVocabulary const& vocabulary, int ranks) {
  constexpr Index most = std::numeric_limits<std::int32_t>::max();
  for (Index const count : {vocabulary.size, vocabulary.max_tokens}) {
    if (count >= 1 && count <= most) continue;
    throw UsageError("a SplitVocabulary has a size of ", vocabulary.size, " and max_tokens of ",
                     vocabulary.max_tokens, ". Set both, from 1 to ", most, '.');
  }
  HeldGrains const of_first{vocabulary.grains, 0, ranks};
  grains = of_first.size();
  longest_grain =
      ceil_div<Index>(vocabulary.share.value_or(of_first.share(vocabulary.size)).size(), grains);
}

SHARDLIB_BODY AgreedVocabulary::AgreedVocabulary(HostChannel const& host,
                                                 SplitVocabulary const& given,
                                                 std::string_view what, std::string const& options)
    : widest{given} {
  host.agree(what, concat("size ", given.size, "\nmax_tokens ", given.max_tokens, "\ngrains ",
                          given.grains, '\n', options));
  LargestShare const checked{given, host.size()};
  HeldGrains const held{given.grains, host.rank(), host.size()};
  Range const own = given.share.value_or(held.share(given.size));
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
  for (int rank = 0; given.grains > 0 && rank < host.size(); ++rank) {
    if (shares[rank].size() == HeldGrains{given.grains, rank, host.size()}.share(end).size())
      continue;
    throw ShapeError("the ranks of ", what, " hold the ids ", join(shares), ", which are not ",
                     given.grains, " whole grains. Give each rank its HeldGrains::share.");
  }
  for (int k = 0; k < held.size(); ++k) runs.push_back(given.grains > 0 ? held.run(end, k) : own);
  widest.share = Range{0, longest};
}

SHARDLIB_BODY void AgreedVocabulary::require_room(std::string_view call, Index tokens) const {
  if (tokens <= widest.max_tokens) return;
  throw ShapeError(call, " has ", tokens, " tokens, but the vocabulary's max_tokens is ",
                   widest.max_tokens, ". Raise that.");
}

SHARDLIB_BODY Index AgreedVocabulary::pitch_of(int k, Index pitch) const {
  Index const share = runs[k].size();
  if (pitch == 0 || pitch >= share) return pitch == 0 ? share : pitch;
  throw ShapeError("the pitch of the logits is ", pitch, ", but this rank has ", share,
                   " columns. Give at least that, or 0 for dense rows.");
}

SHARDLIB_BODY void AgreedVocabulary::require_logits(std::string_view what,
                                                    GrainArguments const& logits, Index tokens,
                                                    Index pitch) const {
  for (int k = 0; k < grains(); ++k) {
    require_count(what, logits[k].count, tokens * pitch_of(k, pitch),
                  "for each token, a row of this rank's or this grain's columns, or of the pitch");
  }
}

SHARDLIB_BODY HeldIds AgreedVocabulary::ids_of(int k) const {
  return {widest.size, k < grains() ? clamp(runs[k], {0, widest.size}) : Range{0, 0}};
}

SHARDLIB_BODY void AgreedVocabulary::require_known(TokenIds tokens, Index count) const {
  HeldIds const ids = ids_of(0);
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

SHARDLIB_BODY void require_apart(std::string_view what, Argument const& written,
                                 GrainArguments const& others) {
  for (Argument const& other : others) require_apart(what, written, {other});
}

SHARDLIB_BODY void require_each_apart(std::string_view what, GrainArguments const& written,
                                      std::initializer_list<Argument> others) {
  for (int k = 0; k < written.size(); ++k) {
    require_apart(what, written[k], others);
    for (int earlier = 0; earlier < k; ++earlier)
      require_apart(what, written[k], {written[earlier]});
  }
}

}  // namespace shardlib::detail
