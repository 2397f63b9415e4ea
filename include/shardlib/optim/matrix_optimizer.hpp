#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/whole_matrices.hpp>

#include <functional>
#include <memory>

namespace shardlib {

/// c = a b, of dense row-major fp32 matrices in the placement's memory. `c` overlaps neither.
struct MatrixProduct {
  /// @{
  /// `c` is `rows` by `columns`, and each of its elements sums `depth` products.
  Index rows;
  Index columns;
  Index depth;
  /// @}
  float const* a;        ///< `rows` by `depth`, unless it is stored transposed.
  bool a_is_transposed;  ///< Then it is `depth` by `rows` in memory.
  float const* b;        ///< `depth` by `columns`, unless it is stored transposed.
  bool b_is_transposed;  ///< Then it is `columns` by `depth` in memory.
  float* c;              ///< It is overwritten.
};

/// The engine's matrix product, which it queues on the stream: cuBLAS or oneDNN, say.
template <class Place>
using Multiplier = std::function<void(MatrixProduct const&, StreamRef<Place>)>;

/// One matrix's direction, which is whole on this rank while a rule transforms it in place.
template <class Place>
struct WholeMatrix {
  /// Row-major, in the placement's memory.
  float* data;
  /// @{
  /// Neither is 0.
  Index rows;
  Index columns;
  /// @}
  /// As many floats as the rule's `scratch` asks for, in the placement's memory and in any state.
  float* scratch;
  /// The engine's matrix product.
  Multiplier<Place> const& multiply;
  /// All work on the matrix is queued on this.
  StreamRef<Place> stream;
};

/// A rule that needs whole matrices, as `MatrixOptimizer` takes. Its `advance` writes a direction
/// in place of the weight, which it is given as zero. It also has:
///
///     transform(WholeMatrix<Place> const&) const   queues any change of the whole direction
///     static descend(Pack& weight, Pack const& direction, Coefficients const&)
///
/// Optional: `Index scratch(Shape) const`, the floats that `transform` needs for such a matrix;
/// `float scale(Shape) const`, which multiplies its direction before `descend`; and a static
/// `uses_products`, which has an optimizer without the engine's product refused when it is made.
template <class R, class Place = Cpu>
concept MatrixRule =
    OptimizerRule<R> && detail::HasDescent<R> && !detail::HasRowState<R> &&
    requires(R const& rule, WholeMatrix<Place> const& matrix) { rule.transform(matrix); };

namespace detail {

template <class Rule, class Place>
class MatrixKernels final : public ElementKernels<Rule, Place> {
 public:
  MatrixKernels(Rule const& rule, Multiplier<Place> multiply)
      : ElementKernels<Rule, Place>{rule}, multiply_{std::move(multiply)} {}

  void prepare(Group<Place> const& group, ShardsToUpdate const& shards) override {
    std::vector<Shard> const directions = shards.make_scratch();
    group.host().together("the set-up of an optimizer", [&] {
      if constexpr (requires { Rule::uses_products; }) {
        if (Rule::uses_products && !multiply_)
          throw UsageError(quote(Rule::name), " has no matrix product. Give it the engine's.");
      }
      require_matrices(Rule::name, directions);
    });
    this->list_tasks(group, shards, directions);

    Rule const& rule = this->rule_;
    descents_ = {stage_of<Place>(shards.status), most_weight_arrays};
    for (ParameterRun const& run : shards.runs.tasks) {
      Shard const& master = shards.parameters[run.parameter].master;
      float scale = 1;
      if constexpr (requires { rule.scale(Shape{}); }) scale = rule.scale(master.tensor->shape);
      descents_.add(run.count, [&](OffloadPlan::Section& section) {
        return Descend<Rule>{section_of(run.weights, master.memory, section),
                             static_cast<float const*>(run.in(directions)) + section.first, scale,
                             this->plans_.data() + run.tensor};
      });
    }
    descents_.upload(group);

    matrices_ = std::make_unique<WholeMatrices>(group, directions);
    group_ = std::make_unique<Group<Place>>(group);
    Index floats = 0;
    if constexpr (requires { rule.scratch(Shape{}); }) {
      for (std::size_t round = 0; round < matrices_->rounds(); ++round) {
        Shape const& shape = matrices_->own_shape(round);
        if (shape.numel() > 0) floats = std::max<Index>(floats, rule.scratch(shape));
      }
    }
    scratch_ = local_buffer<float>(group, floats);
  }

  /// Only the device knows of a skip, so the transforms run even then, on the last directions.
  void update(Planning const& planning, StreamRef<Place> stream) override {
    ElementKernels<Rule, Place>::update(planning, stream);
    auto const move = [&](auto direction, std::size_t round) {
      TraceSpan const span =
          group_->trace(Activity::communication, "transfer", "whole matrices", stream);
      group_->imply("the moving of whole matrices");
      std::invoke(direction, *matrices_, round, stream.native());
    };
    for (std::size_t round = 0; round < matrices_->rounds(); ++round) {
      move(&WholeMatrices::collect, round);
      if (Shape const& shape = matrices_->own_shape(round); shape.numel() > 0) {
        this->rule_.transform(WholeMatrix<Place>{matrices_->whole(), shape[0], shape[1],
                                                 scratch_.data(), multiply_, stream});
      }
      move(&WholeMatrices::give_back, round);
    }
    this->write_masters(descents_, stream);
  }

 private:
  Multiplier<Place> multiply_;
  StreamedTasks<Descend<Rule>, Place> descents_;
  std::unique_ptr<Group<Place>> group_;
  std::unique_ptr<WholeMatrices> matrices_;
  Buffer<float, Place> scratch_;
};

/// See `new_element_kernels`. `multiply` points at a `Multiplier<Place>`, which cannot be named
/// before the placement is defined.
template <class Rule, class Place>
RuleKernels<Place>* new_matrix_kernels(Rule const& rule, void const* multiply) {
  return new MatrixKernels<Rule, Place>{rule, *static_cast<Multiplier<Place> const*>(multiply)};
}

}  // namespace detail

/// Updates matrices by a `MatrixRule`. Its state is sharded like the masters. Each matrix's
/// direction is made whole on one rank for the rule to transform, and ranks share the matrices by
/// cost.
template <class Place = Cpu>
class MatrixOptimizer : public DenseOptimizer<Place> {
 public:
  /// Collective. The source, and all that `multiply` refers to, must outlive the optimizer.
  /// @throws UsageError if it is given a tensor that is not a matrix.
  template <class Rule, class Schedule = ConstantRate>
  MatrixOptimizer(ParameterRef<Place> const& source, Rule const& rule,
                  Multiplier<Place> const& multiply, DenseOptions const& options = {},
                  Schedule const& schedule = {})
      : DenseOptimizer<Place>{source} {
    static_assert(detail::check_rule<Rule>());
    static_assert(
        MatrixRule<Rule, Place>,
        "shardlib: a matrix rule also needs `transform(WholeMatrix<Place> const&) const` and a "
        "static `descend(Pack& weight, Pack const& direction, Coefficients const&)`; see "
        "rules::Muon for a model");
    static_assert((!requires(Rule other) { other.scale(Shape{}); } || requires { rule.scale(Shape{}); }) &&
                  (!requires(Rule other) { other.scratch(Shape{}); } || requires { rule.scratch(Shape{}); }),
                  "shardlib: a matrix rule's `scale(Shape)` and `scratch(Shape)` must be const");
    if constexpr (MatrixRule<Rule, Place>)
      this->set_up(detail::RuleInfo{rule}, detail::new_matrix_kernels<Rule, Place>(rule, &multiply),
                   options, detail::AnySchedule<Place>{schedule});
  }
};

/// The placement is the source's.
template <class Source, class Rule, class Multiply, class Schedule = ConstantRate>
MatrixOptimizer(Source&, Rule const&, Multiply, DenseOptions const& = {}, Schedule const& = {})
    -> MatrixOptimizer<PlaceOfSource<Source>>;

}  // namespace shardlib
