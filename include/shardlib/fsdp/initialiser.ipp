#pragma once

#include <shardlib/fsdp/initialiser.hpp>
#include <shardlib/tensor/mover.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

/// The most elements that pass through host memory at once: 4 MiB of floats.
inline constexpr Index longest_initial_run = Index{1} << 20;
/// A NaN that no computation gives, which marks the values that a reader has left alone.
inline constexpr std::uint32_t unwritten_bits = 0x7fd1b0a7;

inline bool is_unwritten(float const& value) {
  return bit_cast<std::uint32_t>(value) == unwritten_bits;
}

/// Writes `values` to an fp32 shard, and the tensor's init op where they are unwritten.
inline void write_floats(AnyGroup const& group, InitialValues const& from, TensorId id,
                         Shard const& shard, std::span<float> values) {
  if (std::ranges::any_of(values, is_unwritten)) {
    from.run_init(id, shard, from.seed);
    std::vector<float> made(values.size());
    group.synchronize();
    group.copy(made.data(), shard.data, values.size_bytes());
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (is_unwritten(values[i])) values[i] = made[i];
    }
  }
  group.synchronize();
  group.copy(shard.data, values.data(), values.size_bytes());
}

/// The same for a tensor that has a dtype of its own.
inline void write_typed(AnyGroup const& group, InitialValues const& from, TensorId id,
                        Shard const& shard, std::span<float const> values) {
  std::vector<std::byte> bytes(bytes_of(shard.part.size(), shard.dtype));
  from.model.make_frozen_values(id, shard.part, from.seed, bytes);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (is_unwritten(values[i])) continue;
    if (!is_training_dtype(shard.dtype)) {
      throw UsageError("initial_values has written floats for ", quote(shard.tensor->name),
                       ", which holds ", shard.dtype,
                       ". Leave that tensor unwritten, and give its values to `add_frozen`.");
    }
    ScalarPack{values[i]}.store(FloatArray{bytes.data(), shard.dtype}, static_cast<Index>(i));
  }
  group.synchronize();
  group.copy(shard.data, bytes.data(), bytes.size());
}

/// Collective. Gives each rank the elements `own` of a tensor, out of the run that rank 0 has.
inline std::vector<float> share_out_run(AnyGroup const& group, TensorInfo const& tensor, Range run,
                                        std::span<float> on_rank_0, Range own) {
  std::vector<float> values(static_cast<std::size_t>(own.size()));
  auto const end_with = [&](Range part, float* data) {
    Piece const first{Box::whole(tensor.shape), data, DType::float32};
    return HeldTensor{tensor.name, tensor.shape, DType::float32, pieces_of_part(first, part)};
  };
  Mover{group, default_staging_bytes}.move(
      {end_with(group.rank() == 0 ? run : Range{}, on_rank_0.data())},
      {end_with(own, values.data())});
  return values;
}

SHARDLIB_BODY void fill_shard(AnyGroup const& group, InitialValues const& from, TensorId id,
                              Shard const& shard) {
  constexpr std::string_view what = "rank 0's initial values";
  bool const is_typed = from.model.own_dtype_of(id).has_value();
  if (!from.reader && !is_typed) return from.run_init(id, shard, from.seed);
  Range const asked = from.follows_rank_0 ? Range{0, shard.tensor->shape.numel()} : shard.part;
  std::vector<float> given;
  for (Index first = asked.begin; first < asked.end; first += longest_initial_run) {
    Range const run{first, std::min(asked.end, first + longest_initial_run)};
    Shard own = shard;
    own.part = clamp(shard.part, run);
    auto const read = [&] {
      if (from.follows_rank_0 && group.rank() != 0) return;
      given.assign(static_cast<std::size_t>(run.size()), bit_cast<float>(unwritten_bits));
      if (from.reader) from.reader(*shard.tensor, run, given);
    };
    auto const write_own = [&] {
      if (own.part.empty()) return;
      own.data = advance(shard.data, own.part.begin - shard.part.begin, shard.dtype);
      if (is_typed) return write_typed(group, from, id, own, given);
      write_floats(group, from, id, own, given);
    };
    if (from.follows_rank_0) {
      group.host().together(what, read);
      given = share_out_run(group, *shard.tensor, run, given, own.part);
      group.host().together(what, write_own);
    } else {
      read();
      write_own();
    }
  }
}

}  // namespace shardlib::detail
