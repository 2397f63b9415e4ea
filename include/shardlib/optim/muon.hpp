#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/newton_schulz.hpp>
#include <shardlib/optim/whole_matrices.hpp>

#include <array>
#include <cmath>
#include <memory>
#include <string>
#include <vector>

namespace shardlib {

/// The defaults are PyTorch's.
struct MuonOptions {
  double lr = 1e-3;           ///< The base rate, which a schedule scales.
  double momentum = 0.95;     ///< 0 or more, and below 1.
  double weight_decay = 0.1;  ///< Decoupled, as in AdamW.
  bool nesterov = true;       ///< Look ahead along the momentum.
  int iterations = 5;  ///< Of Newton and Schulz, from 1 to 99. Each is three matrix products.
  /// Multiply a matrix's rate by 0.2 sqrt(max(rows, columns)), so that AdamW's rate suits it. Off,
  /// the factor is sqrt(max(1, rows / columns)).
  bool matches_adamw = false;
  /// Matrices with a rate or a decay of their own.
  std::vector<ParameterGroup> groups{};
  /// Picks the hidden layers' matrices. Give the other tensors to an AdamW, and step the two
  /// together.
  Selector only{};
  /// Of the momentum: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

namespace detail {

struct MuonRule {
  using Formula = MuonFormula;
  static constexpr char const* name = "muon";
  static constexpr bool uses_counts = false;
  static constexpr bool gives_directions = true;
  static constexpr std::array state_names{"momentum_buffer"};

  double momentum;
  bool nesterov;
  int iterations;
  bool matches_adamw;

  [[nodiscard]] static bool uses_state() { return true; }
  [[nodiscard]] std::string describe() const {
    return concat("Muon with momentum ", momentum, nesterov ? ", Nesterov's, " : ", ", iterations,
                  " iterations", matches_adamw ? " and AdamW's rates" : "");
  }
  void validate() const {
    require_in_range("momentum", momentum, true);
    if (iterations < 1 || iterations > 99)
      throw UsageError("iterations is ", iterations, ". Use 1 to 99.");
  }

  [[nodiscard]] SHARDLIB_HOST_DEVICE Formula::Coefficients coefficients(GroupRates rates,
                                                                        Index /*t*/) const {
    return {static_cast<float>(momentum), static_cast<float>(1 - momentum), nesterov,
            static_cast<float>(rates.lr), static_cast<float>(1 - rates.lr * rates.weight_decay)};
  }

  [[nodiscard]] float rate_factor(Shape const& shape) const {
    auto const rows = static_cast<double>(shape[0]);
    auto const columns = static_cast<double>(std::max<Index>(shape[1], 1));
    return static_cast<float>(matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                            : std::sqrt(std::max(1.0, rows / columns)));
  }
};

inline void require_runs_of_matrices(std::span<Shard const> shards) {
  for (TensorInfo const* last = nullptr; Shard const& shard : shards) {
    TensorInfo const& tensor = *shard.tensor;
    if (tensor.shape.ndim() != 2) {
      throw UsageError("Muon updates matrices, but ", quote(tensor.name), " has the shape ",
                       tensor.shape, ". Leave it to another optimizer, with `only`.");
    }
    bool const is_run =
        shard.part.empty() || run_length(shard.box, tensor.shape) == shard.box.numel();
    if (!is_run || std::exchange(last, &tensor) == &tensor) {
      throw UsageError("Muon needs a rank's part of ", quote(tensor.name),
                       " in one run. Cut it by rows.");
    }
  }
}

}  // namespace detail

/// `torch.optim.Muon`, with its iterations in fp32. The momentum is sharded like the masters. Each
/// matrix is made whole on one rank for the iterations, and ranks share the matrices by cost. See
/// `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class Muon : public detail::DenseOptimizer<detail::MuonRule, Place, Schedule> {
 public:
  /// Collective. The source, and all that `multiply` refers to, must outlive the optimizer.
  /// @throws UsageError if it is given a tensor that is not a matrix.
  Muon(detail::ParameterRef<Place> const& source, Multiplier<Place> multiply,
       MuonOptions const& options = {}, Schedule const& schedule = {})
      : Muon::DenseOptimizer{
            source,
            options,
            {options.momentum, options.nesterov, options.iterations, options.matches_adamw},
            schedule} {
    Group<Place> const& group = this->group();
    group.host().together("the set-up of an optimizer", [&] {
      if (!multiply) throw UsageError("Muon has no matrix product. Give it the engine's.");
      detail::require_runs_of_matrices(this->directions());
    });
    work_ = &this->keep_object(
        std::make_shared<Work>(group, this->directions(), std::move(multiply), options.iterations));
    for (std::size_t i = 0; i < this->directions().size(); ++i) {
      Parameter const& parameter = this->parameters()[i];
      work_->descents.add({{parameter.master.data, parameter.master.dtype},
                           {parameter.compute, parameter.compute_dtype},
                           static_cast<float const*>(this->directions()[i].data),
                           this->rule().rate_factor(parameter.master.tensor->shape),
                           this->plans() + i,
                           detail::noise_position(parameter.master),
                           parameter.codes},
                          parameter.master.part.size());
    }
    work_->descents.upload(group.stream(), group.allocator());
    group.synchronize(group.stream());
  }

 private:
  struct Work {
    Work(Group<Place> const& group, std::vector<Shard> const& directions,
         Multiplier<Place> multiply, int iterations)
        : matrices{group, directions},
          orthogonalise{group, matrices.most_elements, matrices.longest_side, std::move(multiply),
                        iterations} {}

    detail::WholeMatrices<Place> matrices;
    detail::NewtonSchulz<Place> orthogonalise;
    detail::TaskTable<detail::Descend, Place> descents;
  };

  /// Only the device knows of a skip, so the products run even then, on the last step's directions.
  void update(StreamRef<Place> stream) override {
    Muon::DenseOptimizer::update(stream);
    work_->matrices.for_each(stream, [&](float* whole, Index rows, Index columns) {
      work_->orthogonalise(whole, rows, columns, stream);
    });
    this->write_masters(work_->descents.list(), stream);
  }

  Work* work_ = nullptr;
};

/// Takes the placement from the source.
template <ParameterSource Source, class Multiply, class Schedule = ConstantRate>
Muon(Source&, Multiply, MuonOptions const& = {}, Schedule const& = {})
    -> Muon<typename Source::Place, Schedule>;

}  // namespace shardlib
