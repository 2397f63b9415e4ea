#pragma once

#include <shardlib/kernels/row_update.hpp>
#include <shardlib/optim/row_optimizer.hpp>
#include <shardlib/optim/row_rules.hpp>

#include <string>
#include <vector>

namespace shardlib {
namespace detail {

template <class Rule, class Place>
struct RowRuleLaunches {
  Launches<SumRowTerms<Rule>, Place> terms;
  Launches<UpdateRows<Rule>, Place> updates;
};

}  // namespace detail

/// Updates the rows of some tables that a step has touched, each once, from the sum of all its
/// gradients. Step it together with dense optimizers to share their clip and skip. fp16 and bf16
/// rows are rounded stochastically, by a key that does not depend on the plan.
template <class Rule = rows::RowwiseAdagrad, class Place = Cpu>
class SparseOptimizer final : public detail::RowOptimizer<Place> {
  static_assert(detail::check_rule<Rule>());
  static_assert(
      RowRule<Rule>,
      "shardlib: a rule with `descend` needs whole matrices; give it to a MatrixOptimizer");

 public:
  /// Collective. The tables must outlive it, and no other optimizer may have them meanwhile.
  template <class Source, class Schedule = ConstantRate>
  explicit SparseOptimizer(Source& tables, Rule const& rule = {}, SparseOptions const& options = {},
                           Schedule const& schedule = {})
      : detail::RowOptimizer<Place>{tables, detail::RuleInfo{rule}, options,
                                    detail::AnySchedule<Place>{schedule}},
        rule_{rule},
        plans_{
            this->keep(detail::local_buffer<Plan>(tables.group(), this->planning().tensor_count))},
        work_{this->keep_object(std::make_shared<RuleWork>())} {
    for (char const* const role : Rule::element_state) this->add_state(role, false);
    if constexpr (detail::HasRowState<Rule>) this->add_state(Rule::row_state, true);
    tables.group().synchronize(tables.group().stream());
  }

 private:
  using Plan = detail::UpdatePlan<typename Rule::Coefficients>;
  using Held = typename detail::RowOptimizer<Place>::Held;

  using RuleWork = detail::RowRuleLaunches<Rule, Place>;

  detail::TouchedRows<Rule> touched(Held const& each) {
    auto const state = [&](std::size_t k) { return static_cast<float*>(each.arrays[1 + k].data); };
    detail::TouchedRows<Rule> made{each.gradient.sums,
                                   each.gradient.rows,
                                   each.places,
                                   each.gradient.count,
                                   {each.arrays[0].data, each.arrays[0].dtype},
                                   {},
                                   nullptr,
                                   plans_ + each.table_number};
    for (std::size_t k = 0; k != Rule::element_state.size(); ++k) made.state[k] = state(k);
    if constexpr (detail::HasRowState<Rule>) made.row_state = state(Rule::element_state.size());
    return made;
  }

  void update(StreamRef<Place> stream) override;

  Rule rule_;
  /// A plan for each table, in the placement's memory.
  Plan* plans_;
  RuleWork& work_;
};

/// The placement is that of the tables.
template <class Source, class Rule = rows::RowwiseAdagrad, class Schedule = ConstantRate>
SparseOptimizer(Source&, Rule const& = {}, SparseOptions const& = {}, Schedule const& = {})
    -> SparseOptimizer<Rule, typename Source::Place>;

template <class Rule, class Place>
void SparseOptimizer<Rule, Place>::update(StreamRef<Place> stream) {
  this->place_rows(stream);
  detail::Planning const planning = this->planning();
  shardlib::for_each(stream, planning.tensor_count,
                     detail::PlanUpdates<Rule>{rule_, planning, plans_});
  if constexpr (detail::HasRowState<Rule>) {
    auto const write_own = [&] {
      for (Held const& each : this->held()) {
        if (each.is_split()) work_.terms.add({touched(each), each.term_sums}, each.gradient.count);
      }
      work_.terms.run(this->group(), stream);
    };
    this->sum_across_columns(write_own, stream);
  }
  for (Held const& each : this->held()) {
    Shape const& offsets = each.shard.weights.box.offsets;
    work_.updates.add({touched(each), each.term_sums, each.table().shape[1], offsets[0], offsets[1],
                       RandomKey{this->seed(), each.table().name + ".rounding"}, each.shard.ids},
                      each.gradient.count);
  }
  work_.updates.run(this->group(), stream);
}

#ifdef SHARDLIB_COMPILED
extern template class SparseOptimizer<rows::RowwiseAdagrad, Cpu>;
extern template class SparseOptimizer<rows::Adagrad, Cpu>;
extern template class SparseOptimizer<rows::Sgd, Cpu>;
extern template class SparseOptimizer<rows::Adam, Cpu>;
#endif

}  // namespace shardlib
