#pragma once

#include <shardlib/optim/matrix_optimizer.hpp>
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
  /// The dtype of the momentum: float32, or bfloat16 with stochastic rounding.
  DType state_dtype = DType::float32;
};

namespace rules {

/// Muon (Jordan and others, 2024), which is a `MatrixRule`: it orthogonalises the momentum.
struct Muon {
  /// What checkpoints call the rule and its momentum.
  /// @{
  static constexpr char const* name = "muon";
  static constexpr std::array element_state{"momentum_buffer"};
  /// @}
  /// No coefficient depends on the count of updates.
  static constexpr bool ignores_update = true;
  /// `transform` needs the engine's matrix product.
  static constexpr bool uses_products = true;

  /// These mean what they do in `MuonOptions`.
  /// @{
  double momentum = 0.95;
  bool nesterov = true;
  int iterations = 5;
  bool matches_adamw = false;
  /// @}

  /// The numbers of one update, in fp32.
  struct Coefficients {
    /// The rule's settings, and the scheduled rate.
    /// @{
    float momentum;
    float one_minus_momentum;
    bool nesterov;
    float rate;
    /// @}
    float decay;  ///< 1 - rate * weight decay
  };

  /// The settings, for ranks to compare.
  [[nodiscard]] std::string describe() const {
    return detail::concat("Muon with momentum ", momentum, nesterov ? ", Nesterov's, " : ", ",
                          iterations, " iterations", matches_adamw ? " and AdamW's rates" : "");
  }

  /// Throws `UsageError` if a setting is out of range.
  void validate(double /*weight_decay*/) const {
    detail::require_in_range("momentum", momentum, true);
    if (iterations < 1 || iterations > 99)
      throw UsageError("iterations is ", iterations, ". Use 1 to 99.");
  }

  /// Runs on the device, once for each matrix in each update.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Coefficients coefficients(UpdateRates rates) const {
    return {static_cast<float>(momentum), static_cast<float>(1 - momentum), nesterov,
            static_cast<float>(rates.lr), static_cast<float>(1 - rates.lr * rates.weight_decay)};
  }

  /// Advances the momentum of some elements, and writes their direction.
  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& direction, Pack const& gradient, Pack* state,
                                      Coefficients const& c) {
    Pack const fresh = gradient * c.one_minus_momentum;
    state[0] = state[0] * c.momentum + fresh;
    direction = c.nesterov ? state[0] * c.momentum + fresh : state[0];
  }

  /// The floats that `transform` needs.
  [[nodiscard]] static Index scratch(Shape const& shape) {
    return detail::newton_schulz_scratch(shape);
  }

  /// Orthogonalises a direction.
  template <class Place>
  void transform(WholeMatrix<Place> const& direction) const {
    detail::orthogonalise(direction, iterations);
  }

  /// Suits the rate to a matrix's shape.
  [[nodiscard]] float scale(Shape const& shape) const {
    auto const rows = static_cast<double>(shape[0]);
    auto const columns = static_cast<double>(std::max<Index>(shape[1], 1));
    return static_cast<float>(matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                            : std::sqrt(std::max(1.0, rows / columns)));
  }

  /// Moves some weights along their direction.
  template <class Pack>
  SHARDLIB_INLINE static void descend(Pack& weight, Pack const& direction, Coefficients const& c) {
    weight = weight * c.decay - direction * c.rate;
  }
};

}  // namespace rules

#ifdef SHARDLIB_COMPILED
extern template detail::RuleKernels<Cpu>* detail::new_matrix_kernels<rules::Muon, Cpu>(
    rules::Muon const&, void const*);
extern template detail::RuleKernels<Cuda>* detail::new_matrix_kernels<rules::Muon, Cuda>(
    rules::Muon const&, void const*);
#endif

/// `torch.optim.Muon`, with its iterations in fp32. The momentum is sharded like the masters. Each
/// matrix is made whole on one rank for the iterations, and ranks share the matrices by cost. See
/// `step`.
template <class Place = Cpu, class Schedule = ConstantRate>
class Muon : public MatrixOptimizer<Place> {
 public:
  /// Collective. The source, and all that `multiply` refers to, must outlive the optimizer.
  /// @throws UsageError if it is given a tensor that is not a matrix.
  Muon(ParameterRef<Place> const& source, Multiplier<Place> const& multiply,
       MuonOptions const& options = {}, Schedule const& schedule = {})
      : MatrixOptimizer<Place>{source,
                               rules::Muon{options.momentum, options.nesterov, options.iterations,
                                           options.matches_adamw},
                               multiply, detail::dense_options(options), schedule} {}
};

/// Takes the placement from the source.
template <class Source, class Multiply, class Schedule = ConstantRate>
Muon(Source&, Multiply, MuonOptions const& = {}, Schedule const& = {})
    -> Muon<PlaceOfSource<Source>, Schedule>;

}  // namespace shardlib
