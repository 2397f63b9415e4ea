#pragma once

#include <shardlib/embedding/asker.hpp>
#include <shardlib/embedding/lookup.hpp>
#include <shardlib/embedding/open/open_tables.hpp>

namespace shardlib {

template <class Place>
Lookup<Place>::Lookup(ShardedTables<Place>& tables, LookupOptions const& options)
    : tables_{tables},
      options_{options},
      side_{tables.side_},
      asker_{std::make_unique<detail::Asker<Place>>(
          tables.group(), tables.tables(), tables.layouts_, tables.routes_, options.evaluation)},
      owner_{std::make_unique<detail::Owner<Place>>(
          tables.group(), tables.routes_[static_cast<std::size_t>(tables.group().rank())],
          tables.blocks_, tables.store_)},
      open_ids_{std::make_unique<detail::OpenIdBatch<Place>>()},
      last_use_{tables.group().stream()} {
  open_ids_->is_evaluation = options.evaluation;
}

template <class Place>
Lookup<Place>::~Lookup() {
  last_use_.try_record(side_);
}

template <class Place>
void Lookup<Place>::send_after(KeyedJagged const& input, StreamRef<Place> const* stream) {
  tables_.status_->require_sound();
  phase_ = Phase::empty;
  if (tables_.open_) tables_.open_->release(*open_ids_);
  std::exception_ptr fault = tables_.weighing_.take_late_refusal();
  if (!fault) fault = tables_.store_.file_fault();
  if (detail::has_device_arrays<Place>(input)) {
    if (stream != nullptr) {
      tables_.take_from(*stream);
    } else {
      fault = std::make_exception_ptr(
          UsageError("a lookup's input is on the GPU. Give `send_ids` the stream that writes it."));
    }
  }
  follow_readers(stream != nullptr ? *stream : tables_.group().stream());
  tables_.imply();
  asker_->send_requests(input, tables_.options_.capacity, fault, *owner_);
  owner_->gather([&](std::size_t block) {
    return tables_.store_.has_cache(block) || tables_.row_shards()[block].is_open();
  });
  if (tables_.open_) take_open_ids();
  owner_->want_cached_rows();
  phase_ = Phase::sent;
}

template <class Place>
void Lookup<Place>::follow_readers(StreamRef<Place> stream) {
  if (tables_.open_ && tables_.open_->are_shown()) tables_.take_from(stream);
}

template <class Place>
void Lookup<Place>::take_open_ids() {
  open_ids_->rows.clear();
  open_ids_->sent.clear();
  for (detail::OpenTable<Place> const& table : tables_.open_->tables()) {
    open_ids_->rows.push_back(owner_->rows_of(table.block));
    open_ids_->sent.push_back(asker_->sent_to(table.declared));
  }
  tables_.open_->take(*open_ids_);
}

template <class Place>
void Lookup<Place>::send_ahead(KeyedJagged const& input, StreamRef<Place> const* stream) {
  send_after(input, stream);
  owner_->fetch_ahead();
}

template <class Place>
void Lookup<Place>::look_up() {
  require(Phase::sent, "look_up", "send_ids");
  TraceSpan const span = tables_.group().trace(Activity::engine, "look_up", {}, side_);
  if (tables_.open_ && tables_.open_->refresh_evaluation(*open_ids_)) owner_->want_cached_rows();
  owner_->answer(tables_.plan_.forward);
  answered_version_ = tables_.weight_version_;
  phase_ = Phase::answered;
}

template <class Place>
Embeddings<float const> Lookup<Place>::return_rows(StreamRef<Place> stream) {
  require(Phase::answered, "return_rows", "look_up");
  tables_.status_->require_sound();
  follow_readers(stream);
  tables_.imply();
  bool const has_new_rows = tables_.open_ && tables_.open_->regain_rows(*open_ids_);
  if (has_new_rows) owner_->want_cached_rows();
  if (has_new_rows || answered_version_ != tables_.weight_version_) look_up();
  asker_->receive_answers(*owner_, tables_.plan_.forward);
  tables_.take_from(stream);
  float const* const output = asker_->write_output();
  tables_.hand_to(stream);
  phase_ = Phase::returned;
  return {tables_.tables(), asker_->output_layout(), output};
}

template <class Place>
Embeddings<float> Lookup<Place>::gradients(StreamRef<Place> stream) {
  require_training("gradients");
  require(Phase::returned, "gradients", "return_rows");
  float* const gradient = asker_->reserve_gradient();
  tables_.hand_to(stream);
  Place::zero(gradient, detail::bytes_of(asker_->output_layout().size, DType::float32), stream);
  phase_ = Phase::lent;
  return {tables_.tables(), asker_->output_layout(), gradient};
}

template <class Place>
void Lookup<Place>::backward(StreamRef<Place> stream) {
  require_training("backward");
  if (phase_ == Phase::returned && (!asker_->has_data() || tables_.weighing_.weighs_nothing()))
    gradients(stream);
  require(Phase::lent, "backward", "gradients");
  if (tables_.open_) tables_.open_->require_rows(*open_ids_);
  tables_.begin_backward(asker_->has_data(), stream);
  asker_->send_gradients(*owner_, tables_.plan_.backward);
  owner_->log_gradients(tables_.weighing_.factors());
  phase_ = Phase::empty;
  if (tables_.open_) tables_.open_->end_backward(*open_ids_);
  tables_.end_backward();
}

template <class Place>
std::size_t Lookup<Place>::bytes() const {
  return asker_->bytes() + owner_->bytes() + open_ids_->bytes();
}

}  // namespace shardlib
