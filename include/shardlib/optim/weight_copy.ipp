#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/optim/weight_copy.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <memory>

namespace shardlib::detail {

template <class Place>
void WeightCopy<Place>::restore(StreamRef<Place> stream) {
  require_not_swapped_in();
  source_.status()->require_own_weights("restore");
  source_.begin_trusted_access(stream);
  copy(values_.to_source, stream);
  source_.end_trusted_write(stream);
}

template <class Place>
WeightCopy<Place>::WeightCopy(GroupSourceRef<Place> source, std::string role, DType dtype,
                              bool on_host)
    : OwnState<Place>{source.group()},
      source_{std::move(source)},
      role_{std::move(role)},
      originals_{changing(source_.shards())},
      stage_{stage_of<Place>(*source_.status())},
      values_{make_values(dtype, on_host)} {
  this->list(values_.shards, role_);
  this->status()->content = SourceStatus::Content::copies_of_weights;
  this->status()->keeps_replicas_equal = source_.status()->keeps_replicas_equal;
  take(this->group().stream());
  this->group().synchronize(this->group().stream());
  source_.status()->followers.push_back({this, [this](NativeStream stream) {
                                           if (!this->status()->was_loaded &&
                                               this->status()->spoiled.empty() && !is_used())
                                             take(stream_from<Place>(stream));
                                         }});
}

template <class Place>
WeightCopy<Place>::~WeightCopy() {
  std::erase_if(source_.status()->followers,
                [&](auto const& follower) { return follower.owner == this; });
}

template <class Place>
void WeightCopy<Place>::take(StreamRef<Place> stream) {
  read_source(stream);
  copy(values_.from_source, stream);
}

template <class Place>
void WeightCopy<Place>::read_source(StreamRef<Place> stream) {
  require_not_swapped_in();
  source_.begin_trusted_access(stream);
}

template <class Place>
FloatArray WeightCopy<Place>::original(std::size_t i, OffloadPlan::Section& section,
                                       ArrayUse use) const {
  Shard const& shard = originals_[i];
  return section.of({shard.data, shard.dtype},
                    source_.status()->offload_stage ? shard.memory : Place::memory, use);
}

template <class Place>
std::vector<Shard> WeightCopy<Place>::changing(std::span<Shard const> shards) {
  std::vector<Shard> chosen;
  for (Shard const& shard : shards) {
    if (is_training_dtype(shard.dtype) && !shard.is_constant) chosen.push_back(shard);
  }
  return chosen;
}

template <class Place>
auto WeightCopy<Place>::make_values(DType dtype, bool on_host) -> Values& {
  if (!is_training_dtype(dtype)) {
    throw UsageError("weights cannot be kept in ", dtype, ". Use float32, bfloat16 or float16.");
  }
  if (!source_.status()->inseparable.empty()) {
    throw UsageError("the ", role_,
                     " weights would mix up the rows of a table with open ids, which "
                     "change hands. Save checkpoints instead, or give that table a "
                     "`ShardedTables` of its own.");
  }
  if (source_.status()->has_homes) {
    throw UsageError("the ", role_,
                     " weights would be a whole copy of tables that have their home "
                     "beyond memory. Save checkpoints instead, or give those tables a "
                     "`ShardedTables` of their own.");
  }
  Memory const memory =
      on_host || originals_.empty() ? host_memory_of<Place> : originals_[0].memory;
  Values& values = this->keep_object(std::make_shared<Values>());
  values.shards = this->mirror(originals_, dtype, memory, role_);
  Group<Place> const& group = this->group();
  Index count = 0;
  for (Shard const& shard : originals_) count += shard.part.size();
  // Ranks may differ in where their first shard lies, so all take part.
  if constexpr (Place::memory == Memory::device) {
    group.host().together("the buffers for offloading", [&] {
      if (!stage_ && memory == Memory::pinned)
        stage_ = std::make_shared<OffloadStage<Place>>(group, bytes_of(count, dtype));
    });
  }
  values.from_source = {stage_, 2};
  values.to_source = {stage_, 2};
  for (std::size_t i = 0; i < originals_.size(); ++i) {
    FloatArray const own{values.shards[i].data, dtype};
    values.from_source.add(originals_[i].part.size(), [&](OffloadPlan::Section& section) {
      return Convert{original(i, section, ArrayUse::read),
                     section.of(own, memory, ArrayUse::overwrite)};
    });
    values.to_source.add(originals_[i].part.size(), [&](OffloadPlan::Section& section) {
      return Convert{section.of(own, memory, ArrayUse::read),
                     original(i, section, ArrayUse::overwrite)};
    });
  }
  values.from_source.upload(group);
  values.to_source.upload(group);
  group.synchronize(group.stream());
  return values;
}

template <class Place>
void WeightCopy<Place>::copy(Tasks const& tasks, StreamRef<Place> stream) {
  this->begin_access(stream);
  tasks.run(stream);
  this->end_write(stream);
}

template <class Place>
void WeightCopy<Place>::require_not_swapped_in() const {
  if (!is_swapped_in_) return;
  throw UsageError("the ", role_, " weights are swapped in. Let that call end first.");
}

template <class Place>
void WeightCopy<Place>::swap_in(StreamRef<Place> stream) {
  read_source(stream);
  this->status()->require_sound();
  if (set_aside_ == nullptr) set_aside_ = &make_values(DType::float32, true);
  copy(set_aside_->from_source, stream);
  copy(values_.to_source, stream);
  is_swapped_in_ = true;
  ++source_.status()->stand_ins;
  source_.end_trusted_write(stream);
}

template <class Place>
void WeightCopy<Place>::swap_out(StreamRef<Place> stream) {
  is_swapped_in_ = false;
  --source_.status()->stand_ins;
  try {
    source_.begin_trusted_access(stream);
  } catch (...) {  // the group has failed, or a unit is still held: save the masters at least
    ignoring_errors([&] { copy(set_aside_->to_source, stream); });
    ignoring_errors([&] { source_.end_trusted_write(stream); });
    throw;
  }
  copy(set_aside_->to_source, stream);
  source_.end_trusted_write(stream);
}

}  // namespace shardlib::detail
