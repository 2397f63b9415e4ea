#pragma once

#include <shardlib/embedding/lookup_steps.hpp>

#include <algorithm>
#include <span>

namespace shardlib::detail {

template <class Place>
LookupSteps<Place>::LookupSteps(ShardedTables<Place>& tables)
    : tables_{tables},
      group_{tables.group()},
      side_{tables.side_},
      features_(tables.tables().features().size()),
      owner_{group_, tables.routes_[static_cast<std::size_t>(group_.rank())], tables.blocks_},
      last_use_{group_.stream()} {}

template <class Place>
LookupSteps<Place>::~LookupSteps() {
  last_use_.try_record(side_);
}

template <class Place>
void LookupSteps<Place>::send_ids(KeyedJagged const& input) {
  tables_.status_->require_sound();
  phase_ = Phase::empty;
  std::exception_ptr fault;
  try {
    bags_.read(tables(), input, tables_.options_.capacity);
    write_requests(input);
  } catch (...) {
    fault = std::current_exception();
  }
  imply_source(group_, group_, tables_.status_->number);
  exchange_counts(fault);
  owner_.receive(outgoing_, send_counts_.host, receive_counts_.host);
  has_data_ = bags_.samples() > 0;
  phase_ = Phase::sent;
}

template <class Place>
void LookupSteps<Place>::look_up() {
  require(Phase::sent, "look_up", "send_ids");
  TraceSpan const span = group_.trace(Activity::engine, "look_up", {}, side_);
  owner_.answer(tables_.plan_.forward);
  answered_version_ = tables_.weight_version_;
  phase_ = Phase::answered;
}

template <class Place>
Embeddings<float const> LookupSteps<Place>::return_rows(StreamRef<Place> stream) {
  require(Phase::answered, "return_rows", "look_up");
  tables_.status_->require_sound();
  if (answered_version_ != tables_.weight_version_) look_up();
  imply_source(group_, group_, tables_.status_->number);
  asked_.lay_out(group_, tables_.plan_.forward, true, side_);
  owner_.wire().send_to(asked_, group_, side_);
  answers_.reserve(group_, answer_floats_, side_);
  for (std::size_t i = 0; i < asked_.parcels.size(); ++i) {
    Parcel const& parcel = asked_.parcels[i];
    if (!parcel.is_answered) continue;
    decode_rows(tables_.plan_.forward, asked_.data_of(parcel), answers_.data() + parcel_places_[i],
                parcel.rows, parcel.width, side_);
  }
  tables_.take_from(stream);
  layout_.arrange(tables(), bags_.samples(),
                  [&](std::size_t f) { return features_[f].routed.outputs.count(); });
  output_.reserve(group_, layout_.size, side_);
  for (std::size_t f = 0; f < features_.size(); ++f) sum_answers(f);
  tables_.hand_to(stream);
  phase_ = Phase::returned;
  return {tables(), layout_, output_.data()};
}

template <class Place>
Embeddings<float> LookupSteps<Place>::gradients(StreamRef<Place> stream) {
  require(Phase::returned, "gradients", "return_rows");
  gradient_.reserve(group_, layout_.size, side_);
  tables_.hand_to(stream);
  Place::zero(gradient_.data(), bytes_of(layout_.size, DType::float32), stream);
  phase_ = Phase::lent;
  return {tables(), layout_, gradient_.data()};
}

template <class Place>
void LookupSteps<Place>::backward(StreamRef<Place> stream) {
  if (phase_ == Phase::returned && (!has_data_ || tables_.weighs_nothing())) gradients(stream);
  require(Phase::lent, "backward", "gradients");
  tables_.begin_backward(has_data_, stream);
  for (std::size_t f = 0; f < features_.size(); ++f) spread_gradients(f);
  send_gradients();
  owner_.log_gradients(tables_.plan_.backward, tables_.ledger_.proposed());
  phase_ = Phase::empty;
  tables_.end_backward();
}

template <class Place>
std::size_t LookupSteps<Place>::bytes() const {
  std::size_t sum = outgoing_.bytes() + asked_.bytes() + owner_.bytes() + answers_.bytes() +
                    output_.bytes() + gradient_.bytes();
  for (Feature const& feature : features_) sum += feature.bytes();
  return sum;
}

template <class Place>
void LookupSteps<Place>::require(Phase least, char const* call, char const* earlier) const {
  if (phase_ < least)
    throw UsageError("`", call, "` has nothing to work on. Call `", earlier, "` first.");
}

template <class Place>
Index LookupSteps<Place>::answers_at(std::size_t f, std::size_t column_block) const {
  Index const stride =
      round_up(features_[f].routed.answers() * layout_of(f).block_width, block_size);
  return features_[f].at + static_cast<Index>(column_block) * stride;
}

template <class Place>
void LookupSteps<Place>::write_requests(KeyedJagged const& input) {
  answer_floats_ = 0;
  for (std::size_t f = 0; f < features_.size(); ++f) {
    Pooling const pooling = tables().all()[tables().features()[f].table].pooling;
    router_.route(layout_of(f), pooling, bags_.offsets_of(f), input, features_[f].routed);
    features_[f].at = answer_floats_;
    answer_floats_ = answers_at(f, layout_of(f).column_blocks());
  }
  Index words = 0;
  for_each_request([&](int /*peer*/, auto const& /*route*/, Segments const& request) {
    words = RequestInMessage::of(request, words).end();
  });
  fit(outgoing_.host, words);
  send_counts_.host.assign(static_cast<std::size_t>(group_.size()), 0);
  asked_.parcels.clear();
  parcel_places_.clear();
  words = 0;
  for_each_request([&](int peer, Route const& route, Segments const& request) {
    auto const placed = RequestInMessage::of(request, words);
    placed.write(request, outgoing_.host.data());
    send_counts_.host[static_cast<std::size_t>(peer)] += placed.end() - words;
    words = placed.end();
    TableLayout const& layout = *route.layout;
    asked_.parcels.push_back(parcel_of(route, group_.rank(), peer, placed.segments));
    parcel_places_.push_back(
        answers_at(route.feature, layout.column_block_of(route.block)) +
        features_[route.feature].routed.first_answer[layout.row_block_of(route.block)] *
            asked_.parcels.back().width);
  });
}

template <class Place>
void LookupSteps<Place>::exchange_counts(std::exception_ptr const& fault) {
  auto const ranks = static_cast<std::size_t>(group_.size());
  if (fault) send_counts_.host.assign(ranks, -1);
  receive_counts_.host.resize(ranks);
  std::span const out{send_counts_.upload(group_, side_), ranks};
  group_.all_to_all(out, std::span{receive_counts_.reserve(group_, side_), ranks}, side_);
  receive_counts_.download(group_, side_);
  if (std::ranges::min(receive_counts_.host) >= 0) return;
  group_.host().together("the ids of a lookup", [&] {
    if (fault) std::rethrow_exception(fault);
  });
}

template <class Place>
void LookupSteps<Place>::sum_answers(std::size_t f) {
  auto const [at, rows, width, pitch] = layout_.features[f];
  RowSums sums = features_[f].placed.upload(features_[f].routed.outputs, group_, side_);
  for (std::size_t block = 0; rows > 0 && block < layout_of(f).column_blocks(); ++block) {
    Range const columns = layout_of(f).columns(block);
    sums.source = answers_.data() + answers_at(f, block);
    sums.width = sums.pitch = columns.size();
    Loops<Place>::for_each_row(side_, rows,
                               WriteRowSums{sums, output_.data() + at + columns.begin, pitch});
  }
}

template <class Place>
void LookupSteps<Place>::spread_gradients(std::size_t f) {
  Feature& feature = features_[f];
  transpose(feature.routed, feature.transposed);
  RowSums sums = feature.placed.upload(feature.transposed, group_, side_);
  Index const rows = feature.routed.answers();
  for (std::size_t block = 0; rows > 0 && block < layout_of(f).column_blocks(); ++block) {
    Range const columns = layout_of(f).columns(block);
    sums.source = gradient_.data() + layout_.features[f].at + columns.begin;
    sums.width = columns.size();
    sums.pitch = layout_.features[f].pitch;
    Loops<Place>::for_each_row(
        side_, rows, WriteRowSums{sums, answers_.data() + answers_at(f, block), sums.width});
  }
}

template <class Place>
void LookupSteps<Place>::send_gradients() {
  RowCodec const codec = tables_.plan_.backward;
  asked_.lay_out(group_, codec, false, side_);
  owner_.wire().lay_out(group_, codec, false, side_);
  for (std::size_t i = 0; i < asked_.parcels.size(); ++i) {
    Parcel const& parcel = asked_.parcels[i];
    encode_rows(codec, answers_.data() + parcel_places_[i], asked_.data_of(parcel), parcel.rows,
                parcel.width, side_);
  }
  asked_.send_to(owner_.wire(), group_, side_);
}

}  // namespace shardlib::detail
