#pragma once

#include <shardlib/fsdp/initialiser.hpp>
#include <shardlib/tensor/holdings.hpp>
#include <shardlib/tensor/mover.hpp>

#include <algorithm>
#include <functional>
#include <vector>

namespace shardlib::detail {

/// The most elements that pass through host memory at once: 4 MiB of floats.
inline constexpr Index longest_initial_run = Index{1} << 20;
/// A NaN that no computation gives, which marks the values that a reader has left alone.
inline constexpr std::uint32_t unwritten_bits = 0x7fd1b0a7;

inline bool is_unwritten(float const& value) {
  return bit_cast<std::uint32_t>(value) == unwritten_bits;
}

/// Visits a shard's elements run by run: where they lie in the tensor, and how far into the shard.
inline void for_each_run(Shard const& shard, Callback<void(Range, Index)> visit) {
  Shape const& shape = shard.tensor->shape;
  for (Index first = shard.part.begin; first < shard.part.end;) {
    Index const length = run_length(shard.box, shape);
    Index const count = std::min(length - first % length, shard.part.end - first);
    Index const global = shard.box.global_index(shape, first);
    visit({global, global + count}, first - shard.part.begin);
    first += count;
  }
}

/// The elements `part` of a shard's box, as a shard.
inline Shard narrowed(Shard shard, Range part) {
  shard.data = advance(shard.data, part.begin - shard.part.begin, shard.dtype);
  shard.part = part;
  return shard;
}

/// The elements of a shard that lie in a run of its tensor.
inline Shard within_run(Shard const& shard, Range run) {
  auto const first_from = [&](Index global) {
    Range left = shard.part;
    while (!left.empty()) {
      Index const middle = left.begin + left.size() / 2;
      bool const is_before = shard.box.global_index(shard.tensor->shape, middle) < global;
      left = is_before ? Range{middle + 1, left.end} : Range{left.begin, middle};
    }
    return left.begin;
  };
  return narrowed(shard, {first_from(run.begin), first_from(run.end)});
}

inline std::vector<float> unwritten_values(Index count) {
  std::vector<float> values(static_cast<std::size_t>(count), bit_cast<float>(unwritten_bits));
  return values;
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
  for_each_run(shard, [&](Range run, Index at) {
    from.model.make_frozen_values(
        id, run, from.seed,
        std::span{bytes}.subspan(bytes_of(at, shard.dtype), bytes_of(run.size(), shard.dtype)));
  });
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

inline void write_given(AnyGroup const& group, InitialValues const& from, TensorId id,
                        Shard const& shard, std::span<float> values) {
  if (from.model.own_dtype_of(id)) return write_typed(group, from, id, shard, values);
  write_floats(group, from, id, shard, values);
}

/// Collective. Rank 0 reads a run of a tensor, and each rank writes what its shards have of that.
inline void fill_from_rank_0(AnyGroup const& group, InitialValues const& from, TensorId id,
                             std::span<Shard const> shards, Range run) {
  constexpr std::string_view what = "rank 0's initial values";
  TensorInfo const& tensor = *shards.front().tensor;
  std::vector<float> read = unwritten_values(group.rank() == 0 ? run.size() : 0);
  group.host().together(what, [&] {
    if (group.rank() == 0) from.reader(tensor, run, read);
  });
  auto const on_host = [&](Box const& box, Range part, float* data) {
    return Shard{&tensor, box, part, data};
  };
  std::vector<Shard> own;
  Index count = 0;
  for (Shard const& shard : shards) {
    if (Shard const inside = within_run(shard, run); !inside.part.empty()) {
      own.push_back(inside);
      count += inside.part.size();
    }
  }
  std::vector<float> values(static_cast<std::size_t>(count));
  std::vector<Shard> staged;
  for (float* next = values.data(); Shard const& shard : own)
    staged.push_back(on_host(shard.box, shard.part, std::exchange(next, next + shard.part.size())));
  Shard const source = on_host(Box::whole(tensor.shape), read.empty() ? Range{} : run, read.data());
  Mover{group, default_staging_bytes}.move(
      {{tensor.name, tensor.shape, DType::float32, pieces_of({&source, 1})}},
      {{tensor.name, tensor.shape, DType::float32, pieces_of(staged)}});
  group.host().together(what, [&] {
    for (std::size_t i = 0; i < own.size(); ++i) {
      write_given(
          group, from, id, own[i],
          {static_cast<float*>(staged[i].data), static_cast<std::size_t>(own[i].part.size())});
    }
  });
}

inline void fill_from_host(AnyGroup const& group, InitialValues const& from, TensorId id,
                           Shard const& shard) {
  std::vector<float> values = unwritten_values(shard.part.size());
  if (from.reader) {
    for_each_run(shard, [&](Range run, Index at) {
      from.reader(*shard.tensor, run, {values.data() + at, static_cast<std::size_t>(run.size())});
    });
  }
  write_given(group, from, id, shard, values);
}

SHARDLIB_BODY void fill_shards(AnyGroup const& group, InitialValues const& from, TensorId id,
                               std::span<Shard const> shards) {
  auto const in_runs = [](Range all, auto const& visit) {
    for (Index first = all.begin; first < all.end; first += longest_initial_run)
      visit(Range{first, std::min(all.end, first + longest_initial_run)});
  };
  if (from.follows_rank_0) {
    return in_runs({0, shards.front().tensor->shape.numel()},
                   [&](Range run) { fill_from_rank_0(group, from, id, shards, run); });
  }
  for (Shard const& shard : shards) {
    if (from.reader || from.model.own_dtype_of(id)) {
      in_runs(shard.part,
              [&](Range part) { fill_from_host(group, from, id, narrowed(shard, part)); });
    } else {
      from.run_init(id, shard, from.seed);
    }
  }
}

SHARDLIB_BODY void copy_primaries(AnyGroup const& group, std::span<Shard const> shards) {
  std::vector<HeldTensor> primaries = held_tensors_of(shards);
  std::vector<HeldTensor> replicas = primaries;
  for (HeldTensor& tensor : primaries) std::erase_if(tensor.pieces, std::not_fn(&Piece::primary));
  for (HeldTensor& tensor : replicas) std::erase_if(tensor.pieces, std::mem_fn(&Piece::primary));
  group.synchronize();
  Mover{group, default_staging_bytes}.move(std::move(primaries), std::move(replicas));
}

}  // namespace shardlib::detail
