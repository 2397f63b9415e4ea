#pragma once

#include <shardlib/parallel/cross_entropy.hpp>

namespace shardlib {

template <class Place>
SplitCrossEntropy<Place>::SplitCrossEntropy(Group<Place> const& group,
                                            SplitVocabulary const& vocabulary,
                                            CrossEntropyOptions const& options)
    : group_{group},
      vocabulary_{group.host(), vocabulary, "a SplitCrossEntropy",
                  detail::concat("ignored ", options.ignored)},
      ignored_{options.ignored},
      starts_{vocabulary_.widest, group.size()} {
  group.host().together("a SplitCrossEntropy",
                        [&] { pitch_ = vocabulary_.pitch_or_share(options.pitch); });
  scratch_.reserve(group, starts_.end);
}

template <class Place>
void SplitCrossEntropy<Place>::check(detail::Argument const& logits,
                                     detail::Argument const& targets,
                                     CrossEntropyResults const& results) const {
  vocabulary_.require_room("a cross-entropy", targets.count);
  detail::require_count("the array of logits", logits.count, targets.count * pitch_,
                        "a row of this rank's columns, or of the pitch, for each target");
  std::span const mean_span{results.mean, results.mean != nullptr ? 1U : 0U};
  auto const mean = detail::argument<Place>(mean_span, "the mean loss");
  auto const losses = detail::argument<Place>(results.losses, "the array of losses");
  if (losses.count > 0)
    detail::require_count("the array of losses", losses.count, targets.count,
                          "one for each target");
  detail::require_apart("the mean loss", mean, {logits, targets, losses});
  detail::require_apart("the array of losses", losses, {logits, targets});
}

template <class Place>
void SplitCrossEntropy<Place>::find_losses(detail::Argument const& logits,
                                           detail::Argument const& targets,
                                           CrossEntropyResults const& results,
                                           StreamRef<Place> stream) {
  using detail::AverageLosses;
  using detail::TokenSummary;
  check(logits, targets, results);
  last_.reset();
  Index const tokens = targets.count;
  scratch_.use(stream, [&](std::byte* memory) {
    auto* const totals = reinterpret_cast<AverageLosses::Total*>(memory);
    auto* const joined = reinterpret_cast<TokenSummary*>(memory + starts_.joined);
    auto* const of_ranks = reinterpret_cast<TokenSummary*>(memory + starts_.of_ranks);
    auto* const of_tiles = reinterpret_cast<detail::Exponentials*>(memory + starts_.of_tiles);
    TokenSummary* const own = of_ranks + tokens * group_.rank();
    detail::Tiles const tiles{vocabulary_.ids.held.size(), detail::reduced_tile};

    detail::Loops<Place>::for_each_row(
        stream, tokens * tiles.per_row,
        detail::SumTiles{detail::as_floats(logits), pitch_, tiles, of_tiles});
    shardlib::for_each(
        stream, tokens,
        detail::SummariseTokens{vocabulary_.ids, detail::as_ids(targets), ignored_,
                                detail::as_floats(logits), pitch_, of_tiles, tiles.per_row, own});
    group_.all_gather(own, of_ranks, tokens * Index{sizeof(TokenSummary)}, DType::uint8, stream,
                      "a cross-entropy, 16 bytes a token");
    float* const losses = results.losses.empty() ? nullptr : results.losses.data();
    shardlib::for_each(stream, tokens,
                       detail::JoinSummaries{of_ranks, tokens, group_.size(), joined, losses});
    if (!on_gpu) require_sound(joined, targets);
    shardlib::for_each(stream, AverageLosses::threads,
                       AverageLosses{joined, tokens, totals, false, nullptr});
    shardlib::for_each(stream, 1, AverageLosses{joined, tokens, totals, true, results.mean});
  });
  last_ = {tokens, logits.data};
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
                     vocabulary_.ids.size - 1, ", or ", ignored_, " to ignore the token.");
  }
}

template <class Place>
void SplitCrossEntropy<Place>::find_gradient(detail::Argument const& logits,
                                             detail::Argument const& gradient,
                                             LogitGradientOptions const& options,
                                             StreamRef<Place> stream) {
  if (!last_ || (logits.count > 0 && last_->logits != logits.data)) {
    throw UsageError(
        "a cross-entropy's backward needs the logits of its last forward, at the same address and "
        "not yet overwritten. Call forward first, with one SplitCrossEntropy for each micro-batch "
        "that awaits its backward.");
  }
  Index const tokens = last_->tokens;
  auto const of_losses = detail::argument<Place>(options.loss_gradients, "the losses' gradient");
  if (options.scale != nullptr) Place::require_accessible(options.scale, "the loss scale");
  detail::require_count("the array of logits", logits.count, tokens * pitch_, "as in forward");
  detail::require_count("the logits' gradient", gradient.count, logits.count, "as many as they");
  if (of_losses.count > 0)
    detail::require_count("the losses' gradient", of_losses.count, tokens, "one for each target");
  detail::require_apart_or_in_place("a cross-entropy's backward", logits, gradient, 0);
  detail::require_apart("the logits' gradient", gradient, {of_losses});

  detail::Tiles const tiles{pitch_, detail::written_tile(on_gpu)};
  scratch_.use(stream, [&](std::byte* memory) {
    auto const* const totals = reinterpret_cast<detail::AverageLosses::Total*>(memory);
    detail::Loops<Place>::for_each_row(
        stream, tokens * tiles.per_row,
        detail::WriteLogitGradients{
            vocabulary_.ids, tiles, detail::as_floats(logits), detail::as_floats(gradient),
            reinterpret_cast<detail::TokenSummary*>(memory + starts_.joined),
            totals + detail::AverageLosses::threads,
            of_losses.count > 0 ? options.loss_gradients.data() : nullptr, options.scale});
  });
  if (detail::overlap(logits, gradient)) last_.reset();
}

}  // namespace shardlib
