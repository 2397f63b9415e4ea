#pragma once

#include <shardlib/embedding/lookup_output.hpp>
#include <shardlib/embedding/owner.hpp>

#include <algorithm>
#include <exception>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The half of a lookup that serves this rank's micro-batch: it sends requests, sums their answers
/// into the output, and returns the gradients. See Note [Routing].
template <class Place>
class Asker {
 public:
  /// `layouts` has an element for each table, and `routes` for each rank. All must outlive it.
  Asker(Group<Place> const& group, Tables const& tables, std::span<TableLayout const> layouts,
        std::span<std::vector<Route> const> routes)
      : group_{group},
        side_{group.side_stream()},
        tables_{tables},
        layouts_{layouts},
        routes_{routes},
        features_(tables.features().size()) {}

  /// Checks and routes the input, and writes each rank's message. It throws on this rank alone.
  void write_requests(KeyedJagged const& input, Index capacity) {
    bags_.read(tables_, input, capacity);
    answer_floats_ = 0;
    for (std::size_t f = 0; f < features_.size(); ++f) {
      route_feature(layout_of(f), table_of(f).pooling, bags_.offsets_of(f), input, scratch_,
                    features_[f].routed);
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

  /// Collective. Sends each rank the length of its message, and then the message. A rank with a
  /// fault sends -1, so that sound batches pay nothing for the check, and all ranks then throw.
  void send_requests(Owner<Place>& owner, std::exception_ptr const& fault) {
    auto const ranks = static_cast<std::size_t>(group_.size());
    if (fault) send_counts_.host.assign(ranks, -1);
    receive_counts_.host.resize(ranks);
    std::span const out{send_counts_.upload(group_, side_), ranks};
    group_.all_to_all(out, std::span{receive_counts_.reserve(group_, side_), ranks}, side_);
    receive_counts_.download(group_, side_);
    if (std::ranges::min(receive_counts_.host) < 0) {
      group_.host().together("the ids of a lookup", [&] {
        if (fault) std::rethrow_exception(fault);
      });
    }
    owner.receive(outgoing_, send_counts_.host, receive_counts_.host);
  }

  /// Collective. Takes the owners' answers, and decodes them.
  void receive_answers(Owner<Place>& owner, RowCodec codec) {
    asked_.lay_out(group_, codec, true, side_);
    owner.wire().send_to(asked_, group_, side_);
    answers_.reserve(group_, answer_floats_, side_);
    for (std::size_t i = 0; i < asked_.parcels.size(); ++i) {
      Parcel const& parcel = asked_.parcels[i];
      if (!parcel.is_answered) continue;
      decode_rows(codec, asked_.data_of(parcel), answers_.data() + parcel_places_[i], parcel.rows,
                  parcel.width, side_);
    }
  }

  /// Sums the answers into the output, and returns that.
  float const* write_output() {
    arrange_output();
    output_.reserve(group_, layout_.size, side_);
    for (std::size_t f = 0; f < features_.size(); ++f) sum_answers(f);
    return output_.data();
  }

  /// Returns room for the gradient of the output.
  float* reserve_gradient() { return gradient_.reserve(group_, layout_.size, side_); }

  /// Collective. Sends the gradient of each answer to the rank that it asked.
  void send_gradients(Owner<Place>& owner, RowCodec codec) {
    for (std::size_t f = 0; f < features_.size(); ++f) spread_gradients(f);
    asked_.lay_out(group_, codec, false, side_);
    owner.wire().lay_out(group_, codec, false, side_);
    for (std::size_t i = 0; i < asked_.parcels.size(); ++i) {
      Parcel const& parcel = asked_.parcels[i];
      encode_rows(codec, answers_.data() + parcel_places_[i], asked_.data_of(parcel), parcel.rows,
                  parcel.width, side_);
    }
    asked_.send_to(owner.wire(), group_, side_);
  }

  [[nodiscard]] bool has_data() const { return bags_.samples() > 0; }
  [[nodiscard]] OutputLayout const& output_layout() const { return layout_; }
  [[nodiscard]] std::size_t bytes() const {
    std::size_t sum =
        outgoing_.bytes() + asked_.bytes() + answers_.bytes() + output_.bytes() + gradient_.bytes();
    for (Feature const& feature : features_) sum += feature.bytes();
    return sum;
  }

 private:
  struct Feature {
    RoutedFeature routed;
    Segments transposed;
    PlacedSegments<Place> placed;
    /// Where its answers start in `answers_`. They have a matrix for each block of columns.
    Index at = 0;

    [[nodiscard]] std::size_t bytes() const {
      if (Place::memory == Memory::device) return placed.bytes();
      std::size_t sum = routed.outputs.bytes() + transposed.bytes();
      for (Segments const& request : routed.requests) sum += request.bytes();
      return sum;
    }
  };

  [[nodiscard]] Table const& table_of(std::size_t f) const {
    return tables_.all()[tables_.features()[f].table];
  }
  [[nodiscard]] TableLayout const& layout_of(std::size_t f) const {
    return layouts_[tables_.features()[f].table];
  }

  /// Where the matrix for a block of feature `f`'s columns starts in `answers_`.
  [[nodiscard]] Index answers_at(std::size_t f, std::size_t column_block) const {
    Index const stride =
        round_up(features_[f].routed.answers() * layout_of(f).block_width, block_size);
    return features_[f].at + static_cast<Index>(column_block) * stride;
  }

  template <class Visit>
  void for_each_request(Visit visit) const {
    for (int peer = 0; peer < group_.size(); ++peer) {
      for (Route const& route : routes_[static_cast<std::size_t>(peer)]) {
        visit(peer, route,
              features_[route.feature].routed.requests[route.layout->row_block_of(route.block)]);
      }
    }
  }

  /// Finds where each feature of this micro-batch lies in the output.
  void arrange_output() {
    auto& [matrices, samples, pooled_width, size] = layout_;
    samples = bags_.samples();
    pooled_width = 0;
    for (Table const& table : tables_.all())
      pooled_width += table.pooling == Pooling::none ? 0 : table.width * std::ssize(table.features);
    size = samples * pooled_width;
    matrices.resize(features_.size());
    Index column = 0;
    for (std::size_t f = 0; f < features_.size(); ++f) {
      Index const width = table_of(f).width;
      if (table_of(f).pooling == Pooling::none) {
        matrices[f] = {round_up(size, block_size), features_[f].routed.outputs.count(), width,
                       width};
        size = matrices[f].at + matrices[f].rows * width;
      } else {
        matrices[f] = {std::exchange(column, column + width), samples, width, pooled_width};
      }
    }
  }

  /// Sums feature `f`'s answers into its rows of the output.
  void sum_answers(std::size_t f) {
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

  /// The transpose of `sum_answers`: it turns the output's gradient into that of the answers.
  void spread_gradients(std::size_t f) {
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

  Group<Place> group_;
  StreamRef<Place> side_;
  Tables const& tables_;
  std::span<TableLayout const> layouts_;
  std::span<std::vector<Route> const> routes_;
  CheckedBags bags_;
  RoutingScratch scratch_;
  std::vector<Feature> features_;
  Mirror<Index, Place> send_counts_;
  Mirror<Index, Place> receive_counts_;
  Mirror<Index, Place> outgoing_;
  WireBuffer<Place> asked_;
  /// Where the rows of each parcel of `asked_` start in `answers_`.
  std::vector<Index> parcel_places_;
  /// The decoded answers, and in backward their gradients.
  Scratch<float, Place> answers_;
  Index answer_floats_ = 0;
  OutputLayout layout_;
  Scratch<float, Place> output_;
  Scratch<float, Place> gradient_;
};

}  // namespace shardlib::detail
