#pragma once

#include <shardlib/parallel/expert_routing.hpp>
#include <shardlib/parallel/vocabulary.hpp>

#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>

namespace shardlib {

/// For the calls that add up each token's rows.
struct TokenSumOptions {
  /// Add the sum to what the output holds, such as a residual, instead of overwriting it.
  bool accumulate = false;
};

/// Takes each token to its top k experts, which the ranks of a group share out, and brings their
/// results back. No token is dropped, and nothing is scaled by the number of ranks.
///
/// Every call but `make_routing` is collective, is ordered on its stream, and allocates nothing.
/// Ranks may have different numbers of tokens, or none. One dispatcher serves all layers of one
/// size. Move-only, and for one thread at a time.
///
/// Arrays are dense, apart from each other, and in the placement's memory. Each may have its own
/// training dtype, but weights and their gradients are floats. Those on the tokens' side have a row
/// for each token. Those on the experts' side have at least `routing.rows()`, and the same dtype on
/// every rank. Over shared memory, rows move only once if these come from the group's `allocate`.
template <class Place = Cpu>
class ExpertDispatcher {
 public:
  /// Collective. The host waits.
  ExpertDispatcher(Group<Place> const& group, DispatchOptions const& options);
  /// @{
  /// Routings stay valid when their dispatcher moves.
  ExpertDispatcher(ExpertDispatcher&& other) noexcept;
  ExpertDispatcher& operator=(ExpertDispatcher&& other) noexcept;
  ~ExpertDispatcher();
  /// @}

  /// The ids of this rank's experts.
  [[nodiscard]] Range experts() const;
  /// What it holds, as `dispatcher_bytes` says.
  [[nodiscard]] std::size_t bytes() const;

  /// Not collective. It allocates, so call it at set-up.
  [[nodiscard]] ExpertRouting<Place> make_routing() const;

  /// Fills `routing` from `ids`, which has `top_k` experts for each token, in any order, as
  /// integers of 32 or 64 bits. This is the one call in which the host waits.
  ///
  /// It throws on every rank, and leaves `routing` as it was, if any rank would get more rows than
  /// the capacity, has too many tokens, or names an expert that does not exist.
  template <Elements Ids>
  void route(ExpertRouting<Place>& routing, Ids const& ids, StreamRef<Place> stream = {}) {
    route_ids(routing, detail::integers<Place>(ids, "a routing's ids"), stream);
  }

  /// Copies each of `tokens` into the `rows` of its experts, and zeroes the padding. A layer that
  /// is recomputed may dispatch again with the same routing.
  template <Elements Tokens, WritableElements Rows>
  void dispatch(ExpertRouting<Place> const& routing, Tokens const& tokens, Rows&& rows,
                StreamRef<Place> stream = {}) {
    spread(routing,
           {.call = "dispatch",
            .tokens = detail::floats<Place>(tokens, "dispatch's tokens"),
            .rows = detail::floats<Place>(rows, "dispatch's rows")},
           stream);
  }

  /// Each token's `output` is the sum of its experts' `results`, each times its weight. `weights`
  /// lie as the ids did. The products are added in order of expert, in fp32 and with no fused
  /// multiply-add, so the bits are the same on any number of ranks.
  template <Elements Results, Elements Weights, WritableElements Out>
  void combine(ExpertRouting<Place> const& routing, Results const& results, Weights const& weights,
               Out&& output, TokenSumOptions const& options = {}, StreamRef<Place> stream = {}) {
    add_up(routing, combination(results, weights, output), options, stream);
  }

  /// The same for training. `kept` gets the results of this rank's tokens, `top_k` rows for each,
  /// in the dtype of `results` and in an order that only `combine_backward` knows.
  template <Elements Results, Elements Weights, WritableElements Out, WritableElements Kept>
  void combine_and_keep(ExpertRouting<Place> const& routing, Results const& results,
                        Weights const& weights, Out&& output, Kept&& kept,
                        TokenSumOptions const& options = {}, StreamRef<Place> stream = {}) {
    static_assert(detail::check_same_dtype<Results const, Kept>());
    Arrays arrays = combination(results, weights, output);
    arrays.kept = detail::floats<Place>(kept, "what combine keeps");
    add_up(routing, arrays, options, stream);
  }

  /// Finds the gradients of combine's results and of its weights from that of its output. The
  /// padding of `result_gradient` gets zeros, as do this rank's tokens' rows in a backward pass to
  /// which it has given a weight of 0.
  template <Elements Gradient, Elements Weights, Elements Kept, WritableElements ResultGradient,
            WritableElements WeightGradient>
  void combine_backward(ExpertRouting<Place> const& routing, Gradient const& output_gradient,
                        Weights const& weights, Kept const& kept, ResultGradient&& result_gradient,
                        WeightGradient&& weight_gradient, StreamRef<Place> stream = {}) {
    spread(routing,
           {.call = "combine_backward",
            .tokens = detail::floats<Place>(output_gradient, "the gradient of combine's output"),
            .rows = detail::floats<Place>(result_gradient, "the gradient of combine's results"),
            .weights = weighing(weights, "combine's weights"),
            .kept = detail::floats<Place>(kept, "what combine kept"),
            .weight_gradient = weighing(weight_gradient, "the gradient of combine's weights")},
           stream);
  }

  /// Each token's gradient is the sum of its rows', added as `combine` adds.
  template <Elements RowGradient, WritableElements TokenGradient>
  void dispatch_backward(ExpertRouting<Place> const& routing, RowGradient const& row_gradient,
                         TokenGradient&& token_gradient, TokenSumOptions const& options = {},
                         StreamRef<Place> stream = {}) {
    add_up(routing,
           {.call = "dispatch_backward",
            .tokens = detail::floats<Place>(token_gradient, "the gradient of dispatch's tokens"),
            .rows = detail::floats<Place>(row_gradient, "the gradient of dispatch's rows")},
           options, stream);
  }

 private:
  using Arrays = detail::ExpertArrays;
  class State;

  template <class Array>
  static detail::Argument weighing(Array& array, std::string_view what) {
    static_assert(std::is_same_v<std::remove_const_t<detail::ElementOf<Array>>, float>,
                  "shardlib: routing weights and their gradients are floats");
    return detail::argument<Place>(array, what);
  }

  template <class Results, class Weights, class Out>
  static Arrays combination(Results const& results, Weights const& weights, Out& output) {
    return {.call = "combine",
            .tokens = detail::floats<Place>(output, "combine's output"),
            .rows = detail::floats<Place>(results, "combine's results"),
            .weights = weighing(weights, "combine's weights")};
  }

  void route_ids(ExpertRouting<Place>& routing, detail::Argument const& ids,
                 StreamRef<Place> stream);
  void spread(ExpertRouting<Place> const& routing, Arrays const& arrays, StreamRef<Place> stream);
  void add_up(ExpertRouting<Place> const& routing, Arrays const& arrays,
              TokenSumOptions const& options, StreamRef<Place> stream);

  std::unique_ptr<State> state_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/experts.ipp>
#endif
