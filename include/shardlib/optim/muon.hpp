#pragma once

#include <shardlib/optim/dense_optimizer.hpp>
#include <shardlib/optim/newton_schulz.hpp>

#include <array>
#include <cmath>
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

/// All of `Muon` that does not depend on the schedule.
template <class Place>
class MuonOptimizer : public DenseOptimizer<MuonRule, Place> {
 protected:
  MuonOptimizer(ParameterRef<Place> const& source, Multiplier<Place> multiply,
                MuonOptions const& options, AnySchedule<Place> const& schedule);

 private:
  struct Work;

  /// Only the device knows of a skip, so the products run even then, on the last step's directions.
  void update(StreamRef<Place> stream) override;

  Work* work_ = nullptr;
};

}  // namespace detail

/// `torch.optim.Muon`, with its iterations in fp32. The momentum is sharded like the masters. Each
/// matrix is made whole on one rank for the iterations, and ranks share the matrices by cost. See
/// `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class Muon : public detail::MuonOptimizer<Place> {
 public:
  /// Collective. The source, and all that `multiply` refers to, must outlive the optimizer.
  /// @throws UsageError if it is given a tensor that is not a matrix.
  Muon(ParameterRef<Place> const& source, Multiplier<Place> multiply,
       MuonOptions const& options = {}, Schedule const& schedule = {})
      : Muon::MuonOptimizer{source, std::move(multiply), options,
                            detail::AnySchedule<Place>{schedule}} {}
};

/// Takes the placement from the source.
template <ParameterSource Source, class Multiply, class Schedule = ConstantRate>
Muon(Source&, Multiply, MuonOptions const& = {}, Schedule const& = {})
    -> Muon<typename Source::Place, Schedule>;

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/muon.ipp>
#endif
