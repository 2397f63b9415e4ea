#pragma once

#include <shardlib/parallel/experts.hpp>

#include <optional>
#include <span>
#include <string>

#include "llama/engine/perceptron.hpp"
#include "llama/engine/router.hpp"

// Every rank of a tensor line routes all the micro-batch's tokens, alike, and sends them along its
// own expert line. The grains' addends are summed where the experts are, so what comes back is
// whole, and so is the router's gradient.

namespace lm::llama {

/// What joins the ranks that share out the experts. All blocks use it in turn.
template <class Place, class T>
struct ExpertLine {
  /// Collective.
  ExpertLine(sl::Group<Place> const& ranks, Extents const& sizes, PassShape const& shape)
      : dispatcher{ranks, dispatch_options(sizes, sl::dtype_of<T>)},
        rows{ranks.template allocate<T>(sizes.expert_rows * sizes.width)},
        sources{shape.grains > 0 ? ranks.size() : 1},
        may_overflow{shape.expert_capacity > 0} {}

  /// The ranks of other lines cannot know of an overflow, and a run that they do not follow could
  /// not be saved. So the pass goes on with no tokens routed, and its results must not be used.
  void route(sl::ExpertRouting<Place>& routing, std::span<Token> ids, sl::StreamRef<Place> stream) {
    try {
      dispatcher.route(routing, ids, stream);
    } catch (sl::ShapeError const& error) {
      if (!may_overflow) throw;
      if (overflow.empty()) overflow = error.message();
      dispatcher.route(routing, ids.first(0), stream);
    }
  }

  sl::ExpertDispatcher<Place> dispatcher;
  /// The group's own memory, from which rows travel without a copy.
  sl::Buffer<T, Place> rows;
  /// Under grains an expert takes each rank's tokens apart, as it would if that rank held it.
  int sources;
  bool may_overflow;
  /// The error of the first routing that went past the capacity.
  std::string overflow;
};

/// The second branch of a block that has experts. Both passes return the rank's own rows of their
/// result.
template <class Device, class T>
class ExpertBranch {
 public:
  using Place = typename Device::Place;

  ExpertBranch(Context<Device, T>& context, ExpertLine<Place, T>& experts,
               sl::ExpertRouting<Place>& routing, Block const& block,
               BlockActivations<T> const& kept, Weights<T> weights)
      : context_{context},
        device_{context.device},
        line_{context.line},
        experts_{experts},
        routing_{routing},
        block_{block},
        kept_{kept},
        weights_{weights} {}

  [[nodiscard]] float* forward() const {
    float* const scores = context_.memory.scratch.product;
    linear(device_, router(weights_), input(), line_.rows(), scores);
    device_.map(line_.rows(), 1, Choose{scores, choices()});
    experts_.route(routing_, array(kept_.experts.ids, line_.rows() * top_k()), stream());
    experts_.dispatcher.dispatch(routing_, routed(input()), arrived(kept_.experts.inputs),
                                 stream());

    for_each_perceptron([&](Part const& part, Perceptron<Device, T> const& perceptron) {
      perceptron.forward(line_.addend(part.grain) + part.offset);
    });
    line_.sum_rows(routing_.rows(), experts_.rows.data());

    float* const output = line_.addend(0);
    experts_.dispatcher.combine_and_keep(routing_, arrived(experts_.rows.data()),
                                         per_choice(kept_.experts.weights), routed(output),
                                         returned(), {}, stream());
    return line_.own_part(output);
  }

  [[nodiscard]] float* backward(T const* output_gradient, Gradients<T> gradients) const {
    T* const rows = experts_.rows.data();
    float* const choice_gradient = context_.memory.choice_gradient;
    experts_.dispatcher.combine_backward(routing_, routed(output_gradient),
                                         per_choice(kept_.experts.weights), returned(),
                                         arrived(rows), per_choice(choice_gradient), stream());

    for_each_perceptron([&](Part const& part, Perceptron<Device, T> const& perceptron) {
      perceptron.backward(rows + part.offset, layers(gradients, part, part.source),
                          line_.addend(part.grain) + part.offset);
    });
    line_.sum_rows(routing_.rows(), rows);

    T* const score_gradient = context_.memory.scratch.operand;
    float* const input_gradient = line_.addend(0);
    device_.map(line_.rows(), context_.config.experts,
                ChooseBackward<T>{choices(), choice_gradient, score_gradient});
    linear_backward(device_, router(weights_), router(gradients), input(), line_.rows(),
                    score_gradient, input_gradient);
    experts_.dispatcher.dispatch_backward(routing_, arrived(rows), routed(input_gradient),
                                          {.accumulate = true}, stream());
    return line_.own_part(input_gradient);
  }

 private:
  /// One grain of one of the rank's experts, on the rows from one source.
  struct Part {
    Index expert;
    int grain;
    int source;
    /// Of its first element, among all the rows that have arrived.
    Index offset;
  };

  [[nodiscard]] auto stream() const { return device_.stream(); }
  [[nodiscard]] Index width() const { return context_.config.width; }
  [[nodiscard]] int top_k() const { return context_.config.experts_per_token; }
  [[nodiscard]] T const* input() const { return kept_.perceptron_norm.output; }

  [[nodiscard]] Choices choices() const {
    return {kept_.experts.ids, kept_.experts.weights, top_k(), context_.config.experts};
  }

  auto routed(auto* rows) const { return array(rows, routing_.tokens() * width()); }
  auto per_choice(auto* values) const { return array(values, routing_.tokens() * top_k()); }
  auto arrived(T* rows) const { return array(rows, routing_.rows() * width()); }
  [[nodiscard]] auto returned() const {
    return array(kept_.experts.results, routing_.tokens() * top_k() * width());
  }

  template <class U>
  [[nodiscard]] Linear<U> router(sl::UnitView<U> const& tensors) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a block with experts has one
    return {tensors[block_.router.value()]};
  }

  template <class U>
  [[nodiscard]] PerceptronLayers<U> layers(sl::UnitView<U> const& tensors, Part const& part,
                                           std::optional<int> source) const {
    return {{tensors.expert(block_.perceptron_in.weight, part.expert, part.grain, source)},
            {tensors.expert(block_.perceptron_out.weight, part.expert, part.grain, source)}};
  }

  /// The padding is zeros, which add nothing to a gradient.
  [[nodiscard]] sl::Range padded_rows(Index expert, int source) const {
    sl::Range const rows =
        experts_.sources > 1 ? routing_.rows(expert, source) : routing_.rows(expert);
    return {rows.begin, round_up(rows.end, context_.memory.sizes.dispatch.alignment)};
  }

  /// One with no rows is visited too, since its gradient must be written.
  template <class Visit>
  void for_each_perceptron(Visit const& visit) const {
    for (Index expert = 0; expert < experts_.dispatcher.experts().size(); ++expert) {
      for (int k = 0; k < context_.grains(); ++k) {
        for (int source = 0; source < experts_.sources; ++source) {
          sl::Range const rows = padded_rows(expert, source);
          Part const part{expert, k, source, rows.begin * width()};
          visit(part, {device_, context_.memory.scratch, layers(weights_, part, std::nullopt),
                       kept_.experts.inputs + part.offset, rows.size(),
                       kept_.perceptron[k].from(rows.begin)});
        }
      }
    }
  }

  Context<Device, T>& context_;
  Device& device_;
  TensorLine<Place>& line_;
  ExpertLine<Place, T>& experts_;
  sl::ExpertRouting<Place>& routing_;
  Block const& block_;
  BlockActivations<T> const& kept_;
  Weights<T> weights_;
};

}  // namespace lm::llama
