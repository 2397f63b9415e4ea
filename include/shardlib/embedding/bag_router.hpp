#pragma once

#include <shardlib/embedding/batch_shape.hpp>
#include <shardlib/embedding/open/row_holds.hpp>
#include <shardlib/embedding/routing.hpp>
#include <shardlib/tensor/launches.hpp>
#include <shardlib/tensor/segment_sorter.hpp>

#include <algorithm>
#include <exception>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Whether some array of the input is on a GPU.
template <class Place>
bool has_device_arrays([[maybe_unused]] KeyedJagged const& input) {
  if constexpr (Place::memory == Memory::device) {
    auto const is_there = [](auto array) {
      return !array.empty() && Place::is_on_device(array.data());
    };
    return is_there(input.lengths) || is_there(input.ids) || is_there(input.weights) ||
           is_there(input.offsets);
  }
  return false;
}

/// Turns this rank's micro-batch into requests, on the side stream. See Note [Routing].
template <class Place>
class BagRouter {
 public:
  /// `layouts` has an element for each table, and `routes` for each rank. All must outlive it.
  BagRouter(Group<Place> const& group, Tables const& tables, std::span<TableLayout const> layouts,
            std::span<std::vector<Route> const> routes, bool is_evaluation)
      : group_{group}, side_{group.side_stream()}, tables_{tables}, layouts_{layouts} {
    heading_.push_back({RequestToSize::no_feature, is_evaluation ? 1 : 0});
    for (Index feature = 0; Tables::Feature const& each : tables.features()) {
      if (layouts[each.table].is_open) heading_.push_back({feature, RequestToSize::all_blocks});
      ++feature;
    }
    for (std::vector<Route> const& to_one : routes) {
      sent_counts_.push_back((std::ssize(heading_) + std::ssize(to_one)) * size_words);
      requests_.host.insert(requests_.host.end(), heading_.begin(), heading_.end());
      for (Route const& route : to_one) {
        requests_.host.push_back({static_cast<Index>(route.feature),
                                  static_cast<Index>(route.layout->row_block_of(route.block))});
      }
    }
    received_counts_.assign(routes.size(), sent_counts_[static_cast<std::size_t>(group.rank())]);
    sent_words_ = std::ssize(requests_.host) * size_words;
    starts_at_ = sent_words_ + group.size() * received_counts_[0];
    summary_.host.resize(static_cast<std::size_t>(starts_at_) + tables.features().size() + 2);
    summary_.reserve(group_, side_);
    requests_.upload(group_, side_);
  }

  /// Collective. Routes the input, tells each rank the sizes of its requests, and waits for theirs.
  /// A fault travels as a size, so that sound batches pay nothing for all ranks to throw.
  void route(KeyedJagged const& input, Index capacity, std::exception_ptr fault) {
    try {
      if (!fault) queue_kernels(input, capacity);
    } catch (...) {
      fault = std::current_exception();
    }
    Index* const sent = summary_.reserve(group_, side_);
    if (fault) {
      std::ranges::fill(summary_.host, static_cast<Index>(RequestSize::Form::fault));
      summary_.upload(group_, side_);
    }
    group_.all_to_all(std::span{sent, sent + sent_words_}, sent_counts_,
                      std::span{sent + sent_words_, sent + starts_at_}, received_counts_, side_);
    summary_.download(group_, side_);
    auto const has_fault = [&](int peer) {
      return size_at(received_at(peer)).form == RequestSize::Form::fault;
    };
    for (int peer = 0; peer < group_.size(); ++peer) {
      if (!has_fault(peer)) continue;
      group_.host().together("the ids of a lookup", [&] {
        if (fault) std::rethrow_exception(fault);
        if (has_fault(group_.rank())) blame(input);
      });
    }
    for (int peer = 1; peer < group_.size(); ++peer) {
      if (size_at(received_at(peer)).ids.end == size_at(received_at(0)).ids.end) continue;
      throw MismatchError("a lookup is for evaluation on only one of ranks 0 and ", peer,
                          ". Give every rank the same `LookupOptions`.");
    }
  }

  /// @{
  /// The size of this rank's i-th request, when they are counted rank by rank, and of a peer's.
  [[nodiscard]] RequestSize sent(int peer, std::size_t i) const {
    return size_at(((peer + 1) * std::ssize(heading_) + static_cast<Index>(i)) * size_words);
  }
  [[nodiscard]] RequestSize received(int peer, std::size_t route) const {
    return size_at(received_at(peer) +
                   (std::ssize(heading_) + static_cast<Index>(route)) * size_words);
  }
  /// @}

  /// What all ranks have sent to a table with open ids. Every rank knows the same.
  [[nodiscard]] IdsSent sent_to(Table const& table) const {
    IdsSent sent;
    for (std::size_t i = 1; i < heading_.size(); ++i) {
      auto const feature = static_cast<std::size_t>(heading_[i].feature);
      if (&tables_.all()[tables_.features()[feature].table] != &table) continue;
      for (int peer = 0; peer < group_.size(); ++peer) {
        RequestSize const size = size_at(received_at(peer) + static_cast<Index>(i) * size_words);
        sent = sent + IdsSent{size.answers.end, size.ids.end};
      }
    }
    return sent;
  }

  /// Adds the copies that write a request at `words`. `finish_requests` queues them.
  void write_request(Route const& route, RequestSize const& size, Index* words) {
    RoutedKey const key = key_of(route.feature);
    Index const first = key.ids.begin + size.ids.begin;
    auto const block = static_cast<Index>(route.layout->row_block_of(route.block));
    Index* const ids = words + size.start_words();
    if (size.start_words() > 0)
      index_copies_.add({starts_of(key) + size.answers.begin, words, first}, size.start_words());
    if (size.ids.empty()) return;
    index_copies_.add({at_.asked_ids + first, ids, key.cut.first_id(block)}, size.ids.size());
    if (size.weight_words() > 0) {
      weight_copies_.add(
          {at_.asked_weights + first, reinterpret_cast<float*>(ids + size.ids.size())},
          size.ids.size());
    }
  }

  void finish_requests() {
    index_copies_.run(group_, side_);
    weight_copies_.run(group_, side_);
  }

  [[nodiscard]] bool has_data() const { return shape_.bags() > 0; }

  [[nodiscard]] Index bags(std::size_t feature) const { return shape_.bags_of(feature).size(); }

  /// The rows of a feature's output.
  [[nodiscard]] Index output_rows(std::size_t feature) const {
    RoutedKey const key = key_of(feature);
    return key.pooling == Pooling::none ? key.ids.size() : key.bags.size();
  }

  /// Each of those rows as a sum of the feature's answers, which `source` has.
  [[nodiscard]] RowSums outputs(std::size_t feature, float const* source, Index width) const {
    RoutedKey const key = key_of(feature);
    if (key.is_merged && key.pooling != Pooling::none) {
      return {source,
              DType::float32,
              width,
              width,
              at_.offsets + key.bags.begin,
              at_.answers,
              weights_of(key, at_.answer_weights, 0),
              key.ids.end};
    }
    Index const length = key.is_merged ? 1 : key.cut.blocks;
    return {source,
            DType::float32,
            width,
            width,
            nullptr,
            at_.answers + key.ids.begin,
            weights_of(key, at_.answer_weights, key.ids.begin),
            output_rows(feature) * length,
            length};
  }

  /// The transpose of that: the gradients of some `answers`, as sums of the output's in `source`.
  [[nodiscard]] RowSums gradients(std::size_t feature, Range answers, float const* source,
                                  Index width, Index pitch) const {
    RoutedKey const key = key_of(feature);
    if (key.is_merged) {
      return {source,
              DType::float32,
              width,
              pitch,
              starts_of(key) + answers.begin,
              at_.outputs,
              weights_of(key, at_.output_weights, 0),
              key.ids.end};
    }
    Index const first = key.ids.begin + answers.begin;
    return {source,
            DType::float32,
            width,
            pitch,
            nullptr,
            at_.outputs + first,
            weights_of(key, at_.output_weights, first),
            answers.size()};
  }

  [[nodiscard]] std::size_t bytes() const {
    return summary_.bytes() + offsets_.bytes() + given_ids_.bytes() + given_weights_.bytes() +
           indices_.bytes() + weights_.bytes() + sorter_.bytes();
  }

 private:
  static constexpr Index size_words = sizeof(RequestSize) / sizeof(Index);

  [[nodiscard]] Index received_at(int peer) const {
    return sent_words_ + peer * received_counts_[0];
  }

  [[nodiscard]] RequestSize size_at(Index word) const {
    Index const* const words = summary_.host.data() + word;
    return {static_cast<RequestSize::Form>(words[0]), {words[1], words[2]}, {words[3], words[4]}};
  }

  /// As kernels see it, from the host's copies.
  [[nodiscard]] RoutedKey key_of(std::size_t feature) const {
    return RoutedKey::of(keys_.host.data(), summary_.host.data() + starts_at_,
                         key_of_feature_.host[feature]);
  }

  [[nodiscard]] Index const* starts_of(RoutedKey const& key) const {
    return at_.answer_starts + key.ids.begin + key.number;
  }

  [[nodiscard]] float const* weights_of(RoutedKey const& key, float const* weights,
                                        Index first) const {
    bool const has_any = key.pooling == Pooling::mean || (key.is_merged && at_.weights != nullptr);
    return has_any && !key.ids.empty() ? weights + first : nullptr;
  }

  void queue_kernels(KeyedJagged const& input, Index capacity) {
    shape_.read(tables_, input, capacity);
    int const most_bits = describe_keys();
    lay_out(input);
    Ragged const keys{at_.key_starts, at_.key_count, at_.id_count};
    at_.sort = sorter_.prepare(group_, keys, at_.sort_bits, side_);
    Place::zero(at_.key_starts, bytes_of(at_.key_count + 2, DType::int64), side_);
    shardlib::for_each(side_, at_.bag_count + 1, CheckOffsets{at_});
    shardlib::for_each(side_, at_.key_count, OpenKeys{at_});
    for_each_in(side_, keys, ReadIds{at_});
    for_each_in(side_, {at_.offsets, at_.bag_count, at_.id_count}, NoteBags{at_});
    sorter_.sort(group_, at_.sort, most_bits, side_);
    for_each_in(side_, keys, FileIds{at_});
    for_each_in(side_, keys, FileBags{at_});
    auto* const sizes = reinterpret_cast<RequestSize*>(summary_.reserve(group_, side_));
    shardlib::for_each(
        side_, std::ssize(requests_.host),
        SizeRequests{at_, requests_.data(), key_of_feature_.upload(group_, side_), sizes});
  }

  /// Returns the most bits that a key's sort may need.
  int describe_keys() {
    std::size_t const count = tables_.features().size();
    keys_.host.resize(count);
    key_of_feature_.host.resize(count);
    int most_bits = 1;
    for (std::size_t f = 0; f < count; ++f) {
      std::size_t const table = tables_.features()[f].table;
      KeyToRoute const key{shape_.bags_of(f), layouts_[table].row_cut(),
                           tables_.all()[table].pooling};
      keys_.host[shape_.key_of(f)] = key;
      key_of_feature_.host[f] = static_cast<Index>(shape_.key_of(f));
      most_bits = std::max<int>(most_bits, key.cut.sort_bits());
    }
    return most_bits;
  }

  /// Makes room for the batch, and brings the input where kernels can read it.
  void lay_out(KeyedJagged const& input) {
    Index const keys = std::ssize(keys_.host);
    Index const ids = std::ssize(input.ids);
    bool const has_means = std::ranges::count(keys_.host, Pooling::mean, &KeyToRoute::pooling) > 0;
    Index const weighted = has_means || !input.weights.empty() ? ids : 0;
    Index* const indices = indices_.reserve(group_, 5 * ids + keys, side_);
    float* const weights = weighted == 0 ? nullptr : weights_.reserve(group_, 3 * weighted, side_);
    Index* const key_starts = summary_.reserve(group_, side_) + starts_at_;
    at_ = {.keys = keys_.upload(group_, side_),
           .key_count = keys,
           .bag_count = shape_.bags(),
           .id_count = ids,
           .offsets = copy_offsets(input),
           .ids = placed(input.ids, given_ids_, "a lookup's ids"),
           .weights = placed(input.weights, given_weights_, "a lookup's weights"),
           .has_fault = key_starts + keys + 1,
           .key_starts = key_starts,
           .sort_bits = sort_bits_.reserve(group_, keys, side_),
           .sort = {},
           .bags = indices,
           .asked_ids = indices + ids,
           .asked_weights = weights,
           .answer_starts = indices + 4 * ids,
           .answers = indices + 2 * ids,
           .answer_weights = weights + weighted,
           .outputs = indices + 3 * ids,
           .output_weights = weights + 2 * weighted};
  }

  template <class T>
  T const* placed(std::span<T const> array, Scratch<T, Place>& copy, std::string_view what) {
    if (array.empty()) return nullptr;
    if constexpr (Place::memory == Memory::device) {
      if (!Place::is_on_device(array.data())) return copy.upload(group_, array, side_);
    }
    Place::require_accessible(array.data(), what);
    return array.data();
  }

  /// The outputs are summed by these, long after the input has gone.
  Index const* copy_offsets(KeyedJagged const& input) {
    Index* const offsets = offsets_.reserve(group_, shape_.bags() + 1, side_);
    bool const has_offsets = !input.offsets.empty();
    std::span const given = has_offsets ? input.offsets : input.lengths;
    Place::zero(offsets, sizeof(Index), side_);
    Place::copy(offsets + (has_offsets ? 0 : 1), placed(given, given_bags_, "a lookup's bags"),
                given.size_bytes(), side_);
    if (!has_offsets)
      sorter_.inclusive_sum(group_, reinterpret_cast<std::uint64_t*>(offsets + 1), shape_.bags(),
                            side_);
    return offsets;
  }

  [[noreturn]] void blame(KeyedJagged input) const {
    std::vector<Index> copies[3];
    for (auto* copy = copies; auto* const array : {&input.lengths, &input.offsets, &input.ids}) {
      copy->resize(array->size());
      read_back(group_, copy->data(), array->data(), array->size_bytes(), side_);
      *array = *copy++;
    }
    shape_.blame(tables_, input);
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  Tables const& tables_;
  std::span<TableLayout const> layouts_;
  /// What every rank is told before the sizes of its own requests.
  std::vector<RequestToSize> heading_;
  Mirror<RequestToSize, Place> requests_;
  /// All that the host reads back: the sizes that it sends, those that it gets, and from
  /// `starts_at_` on the keys' starts and the fault.
  Mirror<Index, Place> summary_;
  Index sent_words_ = 0;
  Index starts_at_ = 0;
  /// The words of `summary_` for each rank.
  std::vector<Index> sent_counts_;
  std::vector<Index> received_counts_;

  BatchShape shape_;
  Routing at_{};
  // The memory of `at_`.
  Mirror<KeyToRoute, Place> keys_;
  Mirror<Index, Place> key_of_feature_;
  Scratch<Index, Place> given_bags_;
  Scratch<Index, Place> given_ids_;
  Scratch<float, Place> given_weights_;
  Scratch<Index, Place> offsets_;
  Scratch<std::uint8_t, Place> sort_bits_;
  Scratch<Index, Place> indices_;
  Scratch<float, Place> weights_;
  SegmentSorter<Place> sorter_;
  Launches<CopyIndices, Place> index_copies_;
  Launches<CopyWeights, Place> weight_copies_;
};

}  // namespace shardlib::detail
