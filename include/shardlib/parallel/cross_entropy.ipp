#pragma once

#include <shardlib/parallel/cross_entropy.hpp>

#include <algorithm>
#include <tuple>

namespace shardlib {

template <class Place>
SplitCrossEntropy<Place>::SplitCrossEntropy(Group<Place> const& group,
                                            SplitVocabulary const& vocabulary,
                                            CrossEntropyOptions const& options)
    : group_{group},
      vocabulary_{group.host(), vocabulary, "a SplitCrossEntropy",
                  detail::concat("ignored ", options.ignored)},
      pitch_{options.pitch},
      ignored_{options.ignored},
      starts_{vocabulary_.widest, group.size()} {
  group.host().together("a SplitCrossEntropy",
                        [&] { std::ignore = vocabulary_.pitch_of(0, pitch_); });
  scratch_.reserve(group, starts_.end);
}

template <class Place>
void SplitCrossEntropy<Place>::check(detail::GrainArguments const& logits,
                                     detail::Argument const& targets,
                                     CrossEntropyResults const& results) const {
  vocabulary_.require_room("a cross-entropy", targets.count);
  vocabulary_.require_logits("the array of logits", logits, targets.count, pitch_);
  auto const losses = detail::argument<Place>(results.losses, "the array of losses");
  if (losses.count > 0)
    detail::require_count("the array of losses", losses.count, targets.count,
                          "one for each target");
  auto const check_total = [&](float* total, std::string_view what, detail::Argument const& other) {
    std::span const one{total, total != nullptr ? 1U : 0U};
    auto const written = detail::argument<Place>(one, what);
    detail::require_apart(what, written, {targets, losses, other});
    detail::require_apart(what, written, logits);
    return written;
  };
  check_total(results.sum, "the sum of the losses", check_total(results.mean, "the mean loss", {}));
  detail::require_apart("the array of losses", losses, {targets});
  detail::require_apart("the array of losses", losses, logits);
}

template <class Place>
void SplitCrossEntropy<Place>::find_losses(detail::GrainArguments const& logits,
                                           detail::Argument const& targets,
                                           CrossEntropyResults const& results,
                                           StreamRef<Place> stream) {
  using detail::AverageLosses;
  using detail::TokenSummary;
  check(logits, targets, results);
  last_.reset();
  Index const tokens = targets.count;
  int const grains = detail::LargestShare{vocabulary_.widest, group_.size()}.grains;
  scratch_.use(stream, [&](std::byte* memory) {
    auto* const totals = reinterpret_cast<AverageLosses::Total*>(memory);
    auto* const joined = reinterpret_cast<TokenSummary*>(memory + starts_.joined);
    auto* const of_ranks = reinterpret_cast<TokenSummary*>(memory + starts_.of_ranks);
    auto* const of_tiles = reinterpret_cast<detail::Exponentials*>(memory + starts_.of_tiles);
    TokenSummary* const own = of_ranks + tokens * grains * group_.rank();
    // A rank that has fewer grains than the first adds an empty one, which changes no bit.
    for (int k = 0; k < grains; ++k) {
      int const source = std::min(k, logits.size() - 1);
      detail::FloatArray const values = detail::as_floats(logits[source]);
      Index const pitch = vocabulary_.pitch_of(source, pitch_);
      detail::HeldIds const ids = vocabulary_.ids_of(k);
      detail::Tiles const tiles{ids.held.size(), detail::reduced_tile};
      detail::Loops<Place>::for_each_row(stream, tokens * tiles.per_row,
                                         detail::SumTiles{values, pitch, tiles, of_tiles});
      shardlib::for_each(stream, tokens,
                         detail::SummariseTokens{ids, detail::as_ids(targets), ignored_, values,
                                                 pitch, of_tiles, tiles.per_row, own + tokens * k});
    }
    group_.all_gather(own, of_ranks, tokens * grains * Index{sizeof(TokenSummary)}, DType::uint8,
                      stream, "a cross-entropy, 16 bytes a token");
    float* const losses = results.losses.empty() ? nullptr : results.losses.data();
    shardlib::for_each(
        stream, tokens,
        detail::JoinSummaries{of_ranks, tokens, group_.size() * grains, joined, losses});
    if (!on_gpu) require_sound(joined, targets);
    shardlib::for_each(stream, AverageLosses::threads,
                       AverageLosses{joined, tokens, totals, false, nullptr, nullptr});
    shardlib::for_each(stream, 1,
                       AverageLosses{joined, tokens, totals, true, results.mean, results.sum});
  });
  last_ = {tokens, logits, results.sum != nullptr};
}

template <class Place>
void SplitCrossEntropy<Place>::require_sound(detail::TokenSummary const* joined,
                                             detail::Argument const& targets) const {
  for (Index token = 0; token < targets.count; ++token) {
    if (!joined[token].is_faulty()) continue;
    Index const own = detail::as_ids(targets)[token];
    if (joined[token].target == detail::TokenSummary::disputed) {
      throw MismatchError("the ranks of a cross-entropy differ in the target of token ", token,
                          ", which on rank ", group_.rank(), " is ", own,
                          ". Give all ranks of the axis the same tokens.");
    }
    throw UsageError("token ", token, " has the target ", own, ". Use an id from 0 to ",
                     vocabulary_.widest.size - 1, ", or ", ignored_, " to ignore the token.");
  }
}

template <class Place>
void SplitCrossEntropy<Place>::check_backward(detail::GrainArguments const& logits,
                                              detail::GrainArguments const& gradient,
                                              LogitGradientOptions const& options) const {
  auto const is_same = [](detail::Argument const& now, detail::Argument const& before) {
    return now.count == 0 || now.data == before.data;
  };
  if (!last_ || !std::ranges::equal(logits, last_->logits, is_same)) {
    throw UsageError(
        "a cross-entropy's backward needs the logits of its last forward, at the same address and "
        "not yet overwritten. Call forward first, with one SplitCrossEntropy for each micro-batch "
        "that awaits its backward.");
  }
  Index const tokens = last_->tokens;
  auto const of_losses = detail::argument<Place>(options.loss_gradients, "the losses' gradient");
  if (options.scale != nullptr) Place::require_accessible(options.scale, "the loss scale");
  vocabulary_.require_logits("the array of logits", logits, tokens, pitch_);
  vocabulary_.require_logits("the logits' gradient", gradient, tokens, pitch_);
  if (of_losses.count > 0)
    detail::require_count("the losses' gradient", of_losses.count, tokens, "one for each target");
  for (int k = 0; k < logits.size(); ++k) {
    detail::require_apart_or_in_place("a cross-entropy's backward", logits[k], gradient[k], 0);
    for (int other = 0; other < logits.size(); ++other) {
      if (other != k) detail::require_apart("the logits' gradient", gradient[k], {logits[other]});
    }
  }
  detail::require_each_apart("the logits' gradient", gradient, {of_losses});
}

template <class Place>
void SplitCrossEntropy<Place>::find_gradient(detail::GrainArguments const& logits,
                                             detail::GrainArguments const& gradient,
                                             LogitGradientOptions const& options,
                                             StreamRef<Place> stream) {
  check_backward(logits, gradient, options);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): checked above
  detail::CrossEntropyForward const forward = *last_;
  scratch_.use(stream, [&](std::byte* memory) {
    auto const* const totals = reinterpret_cast<detail::AverageLosses::Total*>(memory);
    for (int k = 0; k < logits.size(); ++k) {
      detail::Tiles const tiles{vocabulary_.pitch_of(k, pitch_), detail::written_tile(on_gpu)};
      detail::Loops<Place>::for_each_row(
          stream, forward.tokens * tiles.per_row,
          detail::WriteLogitGradients{
              vocabulary_.ids_of(k), tiles, detail::as_floats(logits[k]),
              detail::as_floats(gradient[k]),
              reinterpret_cast<detail::TokenSummary*>(memory + starts_.joined),
              forward.is_sum ? nullptr : totals + detail::AverageLosses::threads,
              options.loss_gradients.empty() ? nullptr : options.loss_gradients.data(),
              options.scale});
      if (detail::overlap(logits[k], gradient[k])) last_.reset();
    }
  });
}

}  // namespace shardlib
