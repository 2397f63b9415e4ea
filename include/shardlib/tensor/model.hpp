#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/tensor/init.hpp>
#include <shardlib/tensor/shard.hpp>

#include <array>
#include <compare>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace shardlib {

/// A tensor's number in its model.
struct TensorId {
  std::size_t index = ~std::size_t{0};  ///< Into `ModelInfo::tensors`. The default is no tensor's.
  /// @{
  /// By the order in which tensors were added. Ids do not know their model.
  bool operator==(TensorId const&) const = default;
  auto operator<=>(TensorId const&) const = default;
  /// @}
};

/// What training does with a tensor.
enum class TensorRole : std::uint8_t {
  trained,
  /// Sharded and gathered, but with no master, gradient or optimizer state.
  frozen,
  /// Whole on every rank, and written by the engine.
  buffer,
  /// A buffer that each step averages over the ranks that had data: a running mean, say.
  averaged_buffer,
};

/// In words, for messages.
constexpr std::string_view to_string(TensorRole role) {
  constexpr std::array names{"trained", "frozen", "buffer", "averaged buffer"};
  return names.at(static_cast<std::size_t>(role));
}

namespace detail {

constexpr bool is_buffer(TensorRole role) {
  return role == TensorRole::buffer || role == TensorRole::averaged_buffer;
}

/// Runs a tensor's init op with a seed.
using InitRunner = Callback<void(TensorId, Shard const&, std::uint64_t)>;

template <class Place, class... Inits>
struct InitsOf;

}  // namespace detail

/// For `Model::add_buffer`.
struct BufferOptions {
  bool averaged = false;  ///< See `TensorRole::averaged_buffer`.
};

/// A model's names and shapes. It has no storage.
///
/// No call communicates, so build the same model on every rank. Spans and references last until the
/// model next changes. An id past the last tensor is a `UsageError`.
class ModelInfo {
 public:
  /// A module: the tensors whose names are `prefix`, or start with it and a dot.
  struct Mark {
    std::string prefix;  ///< Such as "h.0", with no dot at its end.
    std::string kind;    ///< Such as "Block": what wrap policies match.
  };

  /// Gives a tensor another name. It stays one tensor, with one gradient and one update.
  /// @returns `tensor`.
  /// @throws UsageError if the name is empty or taken.
  TensorId tie(std::string alias, TensorId tensor);

  /// Says what kind of module lies under `prefix`, for wrap policies. Mark modules in the order in
  /// which their forward passes start.
  void mark(std::string prefix, std::string kind);

  /// Freezes a tensor for good, so that only its compute copy is kept. To freeze one for a while,
  /// and keep its optimizer state, use `FullySharded::set_frozen`.
  void freeze(TensorId tensor);

  /// As it was added, unless it has been frozen since.
  [[nodiscard]] TensorRole role_of(TensorId tensor) const;
  /// Averaged or not.
  [[nodiscard]] bool is_buffer(TensorId tensor) const { return detail::is_buffer(role_of(tensor)); }

  /// In the order of their ids. A tied tensor comes once.
  [[nodiscard]] std::span<TensorInfo const> tensors() const { return tensors_; }
  /// In the order in which they were marked.
  [[nodiscard]] std::span<Mark const> marks() const { return marks_; }

  /// Its name, shape and aliases.
  TensorInfo const& operator[](TensorId tensor) const;

  /// By name or alias.
  [[nodiscard]] std::optional<TensorId> find(std::string_view name) const;

  /// Elements in all, counting a tied tensor once.
  [[nodiscard]] Index numel() const { return numel_; }

 protected:
  /// Not public: use `Model::add`.
  TensorId declare(std::string name, Shape const& shape, TensorRole role);

 private:
  void claim(std::string const& name, TensorId tensor);

  std::vector<TensorInfo> tensors_;
  std::vector<TensorRole> roles_;
  std::vector<Mark> marks_;
  std::map<std::string, TensorId, std::less<>> ids_;
  Index numel_ = 0;
};

/// An array of named tensors, each with its init op. List your own init ops as `UserInits`.
template <class... UserInits>
class Model : public ModelInfo {
  static_assert((detail::check_init_op<UserInits>() && ...));

 public:
  /// Declares a trained tensor, and keeps a copy of `op`. Nothing is initialised yet.
  /// @throws UsageError if the name is empty or taken.
  template <class Op>
  TensorId add(std::string name, Shape const& shape, Op const& op) {
    return add_as(TensorRole::trained, std::move(name), shape, op);
  }

  /// State that has no gradient. It is replicated, in the buffer dtype, and saved with the model.
  template <class Op>
  TensorId add_buffer(std::string name, Shape const& shape, Op const& op,
                      BufferOptions const& options = {}) {
    return add_as(options.averaged ? TensorRole::averaged_buffer : TensorRole::buffer,
                  std::move(name), shape, op);
  }

 private:
  template <class, class...>
  friend struct detail::InitsOf;

  using Init = std::variant<init::Empty, init::Zeros, init::Ones, init::Full, init::Uniform,
                            init::Normal, UserInits...>;

  [[nodiscard]] Init const& init_of(TensorId tensor) const { return inits_[tensor.index]; }

  template <class Op>
  TensorId add_as(TensorRole role, std::string name, Shape const& shape, Op const& op) {
    static_assert(std::is_constructible_v<Init, Op>,
                  "shardlib: this model does not know that init op; declare it as Model<YourOp>");
    TensorId const id = declare(std::move(name), shape, role);
    inits_.emplace_back(op);
    return id;
  }

  std::vector<Init> inits_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/model.ipp>
#endif
