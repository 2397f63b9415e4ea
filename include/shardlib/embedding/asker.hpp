#pragma once

#include <shardlib/embedding/bag_router.hpp>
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
        std::span<std::vector<Route> const> routes, bool is_evaluation)
      : group_{group},
        side_{group.side_stream()},
        tables_{tables},
        layouts_{layouts},
        router_{group, tables, layouts, routes, is_evaluation},
        wire_{group} {
    for (int peer = 0; peer < group.size(); ++peer) {
      for (Route const& route : routes[static_cast<std::size_t>(peer)])
        requests_.push_back({peer, &route});
    }
  }

  /// Collective. Routes the input, and sends each rank its requests. It throws on all ranks if any
  /// has a bad input, or a `fault` of its own.
  void send_requests(KeyedJagged const& input, Index capacity, std::exception_ptr const& fault,
                     Owner<Place>& owner) {
    router_.route(input, capacity, fault);
    message_words_.assign(static_cast<std::size_t>(group_.size()), 0);
    answer_counts_.assign(tables_.features().size(), 0);
    wire_.parcels.clear();
    Index total = 0;
    for (std::size_t i = 0; Request & request : requests_) {
      request.size = router_.sent(request.peer, i++);
      message_words_[static_cast<std::size_t>(request.peer)] += request.size.words();
      total += request.size.words();
      Index& answers = answer_counts_[request.route->feature];
      answers = std::max(answers, request.size.answers.end);
      wire_.parcels.push_back(
          parcel_of(*request.route, group_.rank(), request.peer, request.size.answers.size()));
    }
    Index* const message = message_.reserve(group_, total, side_);
    for (Index* next = message; Request const& request : requests_)
      router_.write_request(*request.route, request.size,
                            std::exchange(next, next + request.size.words()));
    router_.finish_requests();
    owner.receive({message, message + total}, message_words_,
                  [&](int peer, std::size_t route) { return router_.received(peer, route); });
  }

  /// Collective. Takes the owners' answers, and decodes them.
  void receive_answers(Owner<Place>& owner, RowCodec codec) {
    wire_.lay_out(codec, true);
    owner.wire().send_to(wire_);
    Index floats = 0;
    first_floats_.clear();
    for (std::size_t f = 0; f < answer_counts_.size(); ++f) {
      first_floats_.push_back(floats);
      if (!stays_on_wire(f))
        floats += matrix_floats(f) * static_cast<Index>(layout_of(f).column_blocks());
    }
    answers_.reserve(group_, floats, side_);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      Parcel const& parcel = wire_.parcels[i];
      if (parcel.is_answered && !stays_on_wire(requests_[i].route->feature))
        wire_.read(parcel, answers_of(i) + requests_[i].size.answers.begin * parcel.width);
    }
    wire_.flush();
  }

  /// Sums the answers into the output, and returns that.
  float const* write_output() {
    arrange_output();
    float* const output = output_.reserve(group_, layout_.size, side_);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      Route const& route = *requests_[i].route;
      auto const [at, rows, width, pitch] = layout_.features[route.feature];
      // One request stands for all the blocks of rows that have its columns.
      if (rows == 0 || !wire_.parcels[i].is_answered || route.layout->row_block_of(route.block) > 0)
        continue;
      Range const columns = columns_of(route);
      outputs_.add({router_.outputs(route.feature, answers_of(i), columns.size()),
                    output + at + columns.begin, pitch},
                   rows);
    }
    outputs_.run(group_, side_);
    return output;
  }

  /// Returns room for the gradient of the output.
  float* reserve_gradient() { return gradient_.reserve(group_, layout_.size, side_); }

  /// Collective. Sends the gradient of each answer to the rank that it asked.
  void send_gradients(Owner<Place>& owner, RowCodec codec) {
    wire_.lay_out(codec, false);
    owner.wire().lay_out(codec, false);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      auto const& [peer, route, size] = requests_[i];
      if (size.answers.empty()) continue;
      OutputLayout::Matrix const& matrix = layout_.features[route->feature];
      Range const columns = columns_of(*route);
      wire_.write(wire_.parcels[i], router_.gradients(route->feature, size.answers,
                                                      gradient_.data() + matrix.at + columns.begin,
                                                      columns.size(), matrix.pitch));
    }
    wire_.flush();
    wire_.send_to(owner.wire());
  }

  [[nodiscard]] IdsSent sent_to(Table const& table) const { return router_.sent_to(table); }
  [[nodiscard]] bool has_data() const { return router_.has_data(); }
  [[nodiscard]] OutputLayout const& output_layout() const { return layout_; }
  [[nodiscard]] std::size_t bytes() const {
    return router_.bytes() + message_.bytes() + wire_.bytes() + answers_.bytes() + output_.bytes() +
           gradient_.bytes();
  }

 private:
  struct Request {
    int peer;
    Route const* route;
    RequestSize size{};
  };

  [[nodiscard]] Table const& table_of(std::size_t f) const {
    return tables_.all()[tables_.features()[f].table];
  }
  [[nodiscard]] TableLayout const& layout_of(std::size_t f) const {
    return layouts_[tables_.features()[f].table];
  }

  /// Plain answers that come from one block of rows are summed where they arrive.
  [[nodiscard]] bool stays_on_wire(std::size_t f) const {
    return wire_.is_plain() && layout_of(f).row_blocks() == 1;
  }

  /// Any other feature's answers are decoded into a matrix for each block of columns.
  [[nodiscard]] Index matrix_floats(std::size_t f) const {
    return round_up(answer_counts_[f] * layout_of(f).block_width, block_size);
  }

  /// All answers of a request's feature, in that request's columns.
  [[nodiscard]] float* answers_of(std::size_t request) const {
    Route const& route = *requests_[request].route;
    if (stays_on_wire(route.feature)) return wire_.floats_of(wire_.parcels[request]);
    auto const column_block = static_cast<Index>(route.layout->column_block_of(route.block));
    return answers_.data() + first_floats_[route.feature] +
           column_block * matrix_floats(route.feature);
  }

  /// Finds where each feature of this micro-batch lies in the output.
  void arrange_output() {
    auto& [matrices, samples, pooled_width, size, is_uneven] = layout_;
    matrices.resize(answer_counts_.size());
    samples = pooled_width = 0;
    is_uneven = false;
    for (std::size_t f = 0; f < matrices.size(); ++f) {
      Index const width = table_of(f).width;
      matrices[f] = {pooled_width, router_.output_rows(f), width, width};
      if (f == 0) samples = router_.bags(f);
      if (table_of(f).pooling == Pooling::none) continue;
      is_uneven |= pooled_width > 0 && matrices[f].rows != samples;
      samples = matrices[f].rows;
      pooled_width += width;
    }
    size = is_uneven ? 0 : samples * pooled_width;
    for (std::size_t f = 0; f < matrices.size(); ++f) {
      if (!is_uneven && table_of(f).pooling != Pooling::none) {
        matrices[f].pitch = pooled_width;
      } else {
        matrices[f].at = round_up(size, block_size);
        size = matrices[f].at + matrices[f].rows * matrices[f].width;
      }
    }
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  Tables const& tables_;
  std::span<TableLayout const> layouts_;
  BagRouter<Place> router_;
  /// Request i is answered by parcel i of `wire_`.
  std::vector<Request> requests_;
  WireBuffer<Place> wire_;
  /// The requests, and their words for each rank.
  Scratch<Index, Place> message_;
  std::vector<Index> message_words_;
  /// For each feature, its number of answers and where they start in `answers_`.
  std::vector<Index> answer_counts_;
  std::vector<Index> first_floats_;
  Scratch<float, Place> answers_;
  OutputLayout layout_;
  Launches<WriteRowSums, Place> outputs_;
  Scratch<float, Place> output_;
  Scratch<float, Place> gradient_;
};

}  // namespace shardlib::detail
