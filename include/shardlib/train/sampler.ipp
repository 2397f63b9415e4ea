#pragma once

#include <shardlib/train/sampler.hpp>

#include <algorithm>
#include <bit>
#include <utility>

namespace shardlib {

namespace detail {

/// Where a random permutation of [0, size) sends `index`. It needs no table: a Feistel network
/// permutes a power of four, and is applied until the result is in range.
inline Index permute(RandomKey key, Index size, Index index) {
  constexpr int rounds = 8;
  auto const half_bits = (std::bit_width(static_cast<std::uint64_t>(size)) + 1) / 2;
  Index const mask = (Index{1} << half_bits) - 1;
  do {
    Index left = index >> half_bits;
    Index right = index & mask;
    for (int round = 0; round < rounds; ++round) {
      auto const noise = static_cast<Index>(key.bits(right * rounds + round) & mask);
      left = std::exchange(right, left ^ noise);
    }
    index = left << half_bits | right;
  } while (index >= size);
  return index;
}

}  // namespace detail

SHARDLIB_BODY Sampler::Sampler(std::optional<Index> samples, SamplerOptions const& options)
    : length_{samples.value_or(Shape::max_elements)},
      is_counted_{samples.has_value()},
      options_{options} {
  if (length_ < 1 || length_ > Shape::max_elements || options.micro_batch < 1) {
    throw UsageError("cannot deal ", length_, " samples in micro-batches of ", options.micro_batch,
                     ". Use 1 or more of each.");
  }
}

SHARDLIB_BODY std::optional<Index> Sampler::steps_until(Index epoch, Index global_batch) const {
  require_step(global_batch);
  if (!is_counted_) return std::nullopt;
  if (epoch <= epoch_) return 0;
  Index const later = std::min(epoch - epoch_ - 1, Shape::max_elements / length_);
  Index const left = std::max<Index>(length_ - position_, 0);
  auto const steps = [&](Index samples) {
    return options_.remainder == Remainder::drop ? samples / global_batch
                                                 : detail::ceil_div(samples, global_batch);
  };
  if (options_.remainder == Remainder::run_on) return steps(left + later * length_);
  return steps(left) + later * steps(length_);
}

SHARDLIB_BODY Index Sampler::begin_step(Index global_batch, int ranks) {
  require_step(global_batch);
  if (ranks < 1) throw UsageError("cannot deal samples to ", ranks, " ranks. Use 1 or more.");
  if (epoch_ < 0 || position_ < 0)
    throw UsageError("the sampler's state is negative. Load a sound one.");
  end_epoch_if_spent(global_batch);
  Index const end = position_ + global_batch;
  step_ = {epoch_,
           {position_, options_.remainder == Remainder::run_on ? end : std::min(end, length_)},
           ranks};
  position_ = step_.places.end;
  end_epoch_if_spent(global_batch);
  return detail::ceil_div<Index>(detail::ceil_div(step_.places.size(), options_.micro_batch),
                                 ranks);
}

SHARDLIB_BODY std::span<Index const> Sampler::batch(Index round, int rank) {
  detail::require_rank("the rank of a batch", rank, step_.ranks);
  Index const number = round * step_.ranks + rank;
  Range const own = detail::chunk(step_.places.size(), options_.micro_batch, number);
  batch_.clear();
  for (Index place = step_.places.begin + own.begin; std::ssize(batch_) < own.size(); ++place) {
    batch_.push_back(sample_at(step_.epoch + place / length_, place % length_));
  }
  return batch_;
}

SHARDLIB_BODY void Sampler::next_epoch() {
  ++epoch_;
  position_ = 0;
}

SHARDLIB_BODY Index Sampler::sample_at(Index epoch, Index place) const {
  if (!options_.shuffle || !is_counted_) return place;
  if (place < 0 || place >= length_) {
    throw UsageError("an epoch of ", length_, " samples has no place ", place,
                     ". Use one below that.");
  }
  return detail::permute(RandomKey{options_.seed, "shuffle"}.fork(epoch), length_, place);
}

SHARDLIB_BODY void Sampler::require_step(Index global_batch) const {
  Index const most = options_.remainder == Remainder::drop ? length_ : Shape::max_elements;
  if (global_batch >= 1 && global_batch <= most) return;
  throw UsageError("a step cannot take ", global_batch, " samples. Use 1 to ", most, '.');
}

SHARDLIB_BODY void Sampler::end_epoch_if_spent(Index global_batch) {
  if (options_.remainder == Remainder::run_on) {
    epoch_ += position_ / length_;
    position_ %= length_;
  } else if (length_ - position_ < (options_.remainder == Remainder::drop ? global_batch : 1)) {
    next_epoch();
  }
}

SHARDLIB_BODY std::string Sampler::describe_order() const {
  if (!is_counted_) return "samples of unknown number";
  return detail::concat(
      length_, " samples, ",
      options_.shuffle ? detail::concat("shuffled by seed ", options_.seed) : "unshuffled");
}

SHARDLIB_BODY State Sampler::state() {
  auto const check = [this](std::string const& saved) -> std::function<void()> {
    if (saved == describe_order() || options_.accepts_other_order) return [] {};
    throw FileError("is ", detail::quote(saved.substr(0, 80)), ", but this sampler has ",
                    describe_order(),
                    ", so samples would repeat within the epoch. Give it the run's own, or set "
                    "accepts_other_order.");
  };
  return {value("sampler.epoch", epoch_), value("sampler.position", position_),
          value(HeldValue{"sampler.optional.order", [this] { return describe_order(); }, check})};
}

}  // namespace shardlib
