#pragma once

#include <shardlib/optim/adamw.hpp>

#include <functional>
#include <initializer_list>
#include <memory>
#include <type_traits>
#include <vector>

namespace shardlib {

/// Where a `Trainer` gets its optimizers from. It converts from each thing that a trainer takes, so
/// a program need not name it.
template <class Place = Cpu>
class OptimizerChoice {
 public:
  /// The optimizers that are made for one part of the model.
  using Made = std::vector<std::unique_ptr<Optimizer<Place>>>;

  /// Ready optimizers, which step together and must outlive the trainer. With none, it makes AdamW.
  /// @{
  OptimizerChoice(Optimizer<Place>& one) : ready_{&one} {}
  OptimizerChoice(std::initializer_list<Optimizer<Place>*> several) : ready_{several} {}
  OptimizerChoice(std::vector<Optimizer<Place>*> several) : ready_{std::move(several)} {}
  /// @}

  /// What the trainer makes an optimizer of for each part of the model, with its options' `lr`,
  /// `weight_decay` and `state_dtype`. It is an `ElementRule`, or else a function of
  /// `(ParameterRef<Place> const&, DenseOptions const&)` that returns a `std::unique_ptr` to any
  /// optimizer, or several as `Made`.
  template <class Recipe>
    requires(!std::is_base_of_v<Optimizer<Place>, Recipe>)
  OptimizerChoice(Recipe const& recipe)
      : make_{[recipe](ParameterRef<Place> const& part, DenseOptions const& options) {
          Made made;
          if constexpr (!std::is_invocable_v<Recipe const&, decltype(part), decltype(options)>) {
            made.push_back(std::make_unique<DenseOptimizer<Place>>(part, recipe, options));
          } else if constexpr (std::is_same_v<decltype(recipe(part, options)), Made>) {
            made = recipe(part, options);
          } else {
            made.push_back(recipe(part, options));
          }
          return made;
        }} {}

  /// The ready ones, if any.
  [[nodiscard]] std::vector<Optimizer<Place>*> const& ready() const { return ready_; }

  /// Collective. Makes the optimizers of one part.
  [[nodiscard]] Made make(ParameterRef<Place> const& part, DenseOptions const& options) const {
    return make_ ? make_(part, options) : OptimizerChoice{rules::AdamW{}}.make_(part, options);
  }

 private:
  std::vector<Optimizer<Place>*> ready_;
  std::function<Made(ParameterRef<Place> const&, DenseOptions const&)> make_;
};

}  // namespace shardlib
