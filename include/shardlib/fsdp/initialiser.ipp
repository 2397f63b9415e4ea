#pragma once

#include <shardlib/fsdp/initialiser.hpp>

#include <algorithm>

namespace shardlib::detail {

/// The most elements that pass through host memory at once: 4 MiB of floats.
inline constexpr Index longest_initial_run = Index{1} << 20;
/// A NaN that no computation gives, which marks the values that a reader has left alone.
inline constexpr std::uint32_t unwritten_bits = 0x7fd1b0a7;

inline bool is_unwritten(float const& value) {
  return bit_cast<std::uint32_t>(value) == unwritten_bits;
}

SHARDLIB_BODY void Initialiser::run(Callback<void()> fill_all) const {
  // Ranks that follow rank 0 meet at every run, and learn of errors there.
  if (from_.follows_rank_0) return fill_all();
  group_.host().together("the initial values", fill_all);
}

SHARDLIB_BODY void Initialiser::fill(TensorId id, Shard const& shard) {
  constexpr std::string_view what = "rank 0's initial values";
  bool const is_typed = from_.model.own_dtype_of(id).has_value();
  if (!from_.reader && !is_typed) return from_.run_init(id, shard, from_.seed);
  Range const asked = from_.follows_rank_0 ? Range{0, shard.tensor->shape.numel()} : shard.part;
  for (Index first = asked.begin; first < asked.end; first += longest_initial_run) {
    Range const run{first, std::min(asked.end, first + longest_initial_run)};
    auto const write_own = [&] {
      Shard own = shard;
      own.part = clamp(shard.part, run);
      if (own.part.empty()) return;
      own.data = advance(shard.data, own.part.begin - shard.part.begin, shard.dtype);
      std::span const values{read_.data() + (own.part.begin - run.begin),
                             static_cast<std::size_t>(own.part.size())};
      if (is_typed) return write_typed(id, own, values);
      write_floats(id, own, values);
    };
    if (from_.follows_rank_0) {
      group_.host().together(what, [&] { read(*shard.tensor, run); });
      group_.host().broadcast(what, Incoming{read_.data(), read_.size() * sizeof(float)}, 0);
      group_.host().together(what, write_own);
    } else {
      read(*shard.tensor, run);
      write_own();
    }
  }
}

SHARDLIB_BODY void Initialiser::read(TensorInfo const& tensor, Range run) {
  read_.assign(static_cast<std::size_t>(run.size()), bit_cast<float>(unwritten_bits));
  if (from_.reader && (!from_.follows_rank_0 || group_.rank() == 0))
    from_.reader(tensor, run, read_);
}

SHARDLIB_BODY void Initialiser::write_floats(TensorId id, Shard const& shard,
                                             std::span<float> values) const {
  if (std::ranges::any_of(values, is_unwritten)) {
    from_.run_init(id, shard, from_.seed);
    std::vector<float> made(values.size());
    group_.synchronize();
    group_.copy(made.data(), shard.data, values.size_bytes());
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (is_unwritten(values[i])) values[i] = made[i];
    }
  }
  group_.synchronize();
  group_.copy(shard.data, values.data(), values.size_bytes());
}

SHARDLIB_BODY void Initialiser::write_typed(TensorId id, Shard const& shard,
                                            std::span<float const> values) const {
  std::vector<std::byte> bytes(bytes_of(shard.part.size(), shard.dtype));
  from_.model.make_frozen_values(id, shard.part, from_.seed, bytes);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (is_unwritten(values[i])) continue;
    if (!is_training_dtype(shard.dtype)) {
      throw UsageError("initial_values has written floats for ", quote(shard.tensor->name),
                       ", which holds ", shard.dtype,
                       ". Leave that tensor unwritten, and give its values to `add_frozen`.");
    }
    ScalarPack{values[i]}.store(FloatArray{bytes.data(), shard.dtype}, static_cast<Index>(i));
  }
  group_.synchronize();
  group_.copy(shard.data, bytes.data(), bytes.size());
}

}  // namespace shardlib::detail
