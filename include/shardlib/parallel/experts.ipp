#pragma once

#include <shardlib/comm/inner_collectives.hpp>
#include <shardlib/kernels/expert_rows.hpp>
#include <shardlib/parallel/experts.hpp>
#include <shardlib/parallel/router.hpp>
#include <shardlib/tensor/mesh_layout.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <algorithm>
#include <cstdio>

// Note [Reaching the experts' rows]
// All arithmetic is done by the rank that has the token, in kernels that write or read one row for
// each choice. Alone, or over shared memory, those are the very rows that the experts work on.
// Otherwise they are staged in sorted order, and travel as Note [Turns] says.

namespace shardlib {

template <class Place>
class ExpertDispatcher<Place>::State {
 public:
  using Routing = detail::RoutingState<Place>;

  State(Group<Place> const& line, DispatchOptions const& sizes)
      : group{line}, options{sizes}, router{line, sizes} {
    staging_.reserve(line, detail::staging_bytes(sizes, line.size()));
  }

  [[nodiscard]] std::size_t bytes() const { return router.bytes() + staging_.bytes(); }

  /// Calls `queue`, whose work on `stream` then follows all earlier uses of the routing.
  void use(Routing* routing, StreamRef<Place> stream, Callback<void()> queue) const {
    if (routing == nullptr || routing->group != group || routing->options != options) {
      throw UsageError(
          "this routing was moved from, or is of a dispatcher with another group or other options. "
          "Give one from this dispatcher's make_routing.");
    }
    routing->last_use.order(stream);
    Scope const in_use{[routing, &stream] { routing->last_use.try_record(stream); }};
    queue();
  }

  void spread(Routing const& routing, Arrays const& arrays, StreamRef<Place> stream) {
    check(routing, arrays);
    zero_padding(routing.runs, arrays.rows, stream);
    staging_.use(stream, [&](std::byte* staging) {
      if (arrays.weight_gradient)
        find_weight_gradient(routing, arrays, reinterpret_cast<float*>(staging), stream);
      bool const is_dropped = RankStatus::of(group.lineage()).is_serving_only;
      auto const write = [&](detail::ChosenRows const& chosen) {
        launch(routing, detail::SpreadTokens{token_rows(routing, arrays, chosen), is_dropped},
               stream);
      };
      if (reach_in_place(routing, arrays, write)) return;
      write({{staging, arrays.rows.dtype}});
      take_turns(routing, arrays, staging, Way::to_experts, stream);
    });
  }

  void add_up(Routing const& routing, Arrays const& arrays, bool accumulates,
              StreamRef<Place> stream) {
    check(routing, arrays);
    void* const kept = arrays.kept ? arrays.kept->data : nullptr;
    auto const read = [&](detail::ChosenRows const& chosen, void* copy) {
      launch(routing, detail::SumChoices{token_rows(routing, arrays, chosen), accumulates, copy},
             stream);
    };
    if (reach_in_place(routing, arrays, [&](auto const& chosen) { read(chosen, kept); })) return;
    staging_.use(stream, [&](std::byte* staging) {
      void* const sorted = kept != nullptr ? kept : staging;
      take_turns(routing, arrays, sorted, Way::to_tokens, stream);
      read({{sorted, arrays.rows.dtype}}, nullptr);
    });
  }

  Group<Place> group;
  DispatchOptions options;
  detail::ExpertRouter<Place> router;

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  enum class Way : std::uint8_t { to_experts, to_tokens };

  /// Names a call and its routing, which ranks compare.
  using Label = detail::Call::Label;

  static Label label_of(Routing const& routing, Arrays const& arrays) {
    Label label{};
    std::snprintf(label.data(), label.size(), "%s of routing %lld", arrays.call,
                  static_cast<long long>(routing.number));
    return label;
  }

  void check(Routing const& routing, Arrays const& arrays) const {
    if (routing.number == 0)
      throw UsageError(arrays.call, " was given a routing that is not filled. Call route first.");
    detail::require_fit(arrays, options, routing.runs.choices, routing.runs.rows);
  }

  [[nodiscard]] detail::TokenRows token_rows(Routing const& routing, Arrays const& arrays,
                                             detail::ChosenRows const& chosen) const {
    return {.tiles = {options.width, detail::written_tile(on_gpu)},
            .top_k = options.top_k,
            .choices = routing.choices.data(),
            .weights = arrays.weights ? static_cast<float const*>(arrays.weights->data) : nullptr,
            .tokens = detail::as_floats(arrays.tokens),
            .chosen = chosen};
  }

  template <class Kernel>
  void launch(Routing const& routing, Kernel kernel, StreamRef<Place> stream) const {
    Index const choices = routing.runs.choices;
    std::span const owners{kernel.chosen.owners,
                           kernel.chosen.owners ? static_cast<std::size_t>(group.size()) : 0};
    kernel.is_uncached =
        !on_gpu && kernel.is_aligned() &&
        std::ranges::all_of(owners, [](std::byte* rows) { return detail::are_aligned(rows); }) &&
        detail::bytes_of(choices * options.width, kernel.chosen.array.dtype) >=
            detail::uncached_copy_bytes;
    detail::Loops<Place>::for_each_row(stream, routing.tokens() * kernel.tiles.per_row, kernel);
  }

  [[nodiscard]] detail::Argument rows_in(detail::Argument const& array, Range rows) const {
    return array.part(rows.begin * options.width, rows.size() * options.width);
  }

  void zero_padding(detail::RowRuns const& runs, detail::Argument const& array,
                    StreamRef<Place> stream) const {
    if (options.alignment == 1) return;
    auto const zero = [&](Range rows) {
      detail::Argument const part = rows_in(array, rows);
      Place::zero(part.data, part.bytes(), stream);
    };
    if (on_gpu) return zero({0, runs.rows});  // one launch, and not one for each run
    for (Range const run : runs.arrived)
      zero({run.end, detail::round_up(run.end, options.alignment)});
  }

  void find_weight_gradient(Routing const& routing, Arrays const& arrays, float* products,
                            StreamRef<Place> stream) const {
    detail::MultiplyChoices multiply{
        token_rows(routing, arrays, {detail::as_floats(arrays.kept.value_or(detail::Argument{}))}),
        products};
    multiply.tiles = {options.width, detail::reduced_tile};
    Index const per_row = multiply.tiles.per_row;
    detail::Loops<Place>::for_each_row(stream, routing.runs.choices * per_row, multiply);
    void* const gradient = arrays.weight_gradient.value_or(detail::Argument{}).data;
    shardlib::for_each(stream, routing.runs.choices,
                       detail::AddChoiceProducts{routing.choices.data(), per_row, products,
                                                 static_cast<float*>(gradient)});
  }

  /// Calls `work` with the rows where their experts have them, unless it cannot.
  bool reach_in_place(Routing const& routing, Arrays const& arrays,
                      Callback<void(detail::ChosenRows const&)> work) {
    if (group.size() == 1) {
      work({detail::as_floats(arrays.rows), true});
      return true;
    }
    return detail::visit_in_place(group, label_of(routing, arrays).data(),
                                  rows_in(arrays.rows, {0, routing.runs.rows}),
                                  [&](std::span<std::byte* const> owners) {
                                    work({{nullptr, arrays.rows.dtype}, true, owners.data()});
                                  });
  }

  void take_turns(Routing const& routing, Arrays const& arrays, void* sorted, Way way,
                  StreamRef<Place> stream) {
    detail::RowRuns const& runs = routing.runs;
    DType const dtype = arrays.rows.dtype;
    detail::Argument const staged{sorted, runs.choices * options.width, dtype};
    group.imply(label_of(routing, arrays).data());
    for (Index turn = 0; turn < runs.keys.turns; ++turn) {
      auto const pieces = [&](int peer, Outgoing& out, Incoming& in) {
        Index const key = runs.keys.of(turn, peer);
        detail::Argument const of_tokens = rows_in(staged, runs.sent[key]);
        detail::Argument const of_experts = rows_in(arrays.rows, runs.arrived[key]);
        out = way == Way::to_experts ? of_tokens : of_experts;
        in = way == Way::to_experts ? of_experts : of_tokens;
      };
      detail::all_to_all_pieces(group, dtype, pieces, stream);
    }
  }

  detail::Workspace<Place> staging_;
};

template <class Place>
ExpertDispatcher<Place>::ExpertDispatcher(Group<Place> const& group,
                                          DispatchOptions const& options) {
  detail::agree_on(group.host(), options);
  group.require_memory("an ExpertDispatcher", dispatcher_bytes(options, group.size()));
  state_ = std::make_unique<State>(group, options);
}

template <class Place>
ExpertDispatcher<Place>::ExpertDispatcher(ExpertDispatcher&& other) noexcept = default;
template <class Place>
ExpertDispatcher<Place>& ExpertDispatcher<Place>::operator=(ExpertDispatcher&& other) noexcept =
    default;
template <class Place>
ExpertDispatcher<Place>::~ExpertDispatcher() = default;

template <class Place>
Range ExpertDispatcher<Place>::experts() const {
  return even_share(state_->options.experts, state_->group.rank(), state_->group.size());
}

template <class Place>
std::size_t ExpertDispatcher<Place>::bytes() const {
  return state_->bytes();
}

template <class Place>
ExpertRouting<Place> ExpertDispatcher<Place>::make_routing() const {
  return {state_->group, state_->options};
}

template <class Place>
void ExpertDispatcher<Place>::route_ids(ExpertRouting<Place>& routing, detail::Argument const& ids,
                                        StreamRef<Place> stream) {
  state_->use(routing.state_.get(), stream,
              [&] { state_->router.route(*routing.state_, ids, stream); });
}

template <class Place>
void ExpertDispatcher<Place>::spread(ExpertRouting<Place> const& routing, Arrays const& arrays,
                                     StreamRef<Place> stream) {
  state_->use(routing.state_.get(), stream,
              [&] { state_->spread(*routing.state_, arrays, stream); });
}

template <class Place>
void ExpertDispatcher<Place>::add_up(ExpertRouting<Place> const& routing, Arrays const& arrays,
                                     TokenSumOptions const& options, StreamRef<Place> stream) {
  state_->use(routing.state_.get(), stream,
              [&] { state_->add_up(*routing.state_, arrays, options.accumulate, stream); });
}

}  // namespace shardlib
