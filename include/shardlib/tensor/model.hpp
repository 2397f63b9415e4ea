#pragma once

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
  std::size_t index = ~std::size_t{0};
  bool operator==(TensorId const&) const = default;
  auto operator<=>(TensorId const&) const = default;
};

enum class TensorRole : std::uint8_t {
  trained,
  /// Sharded and gathered, but with no master, gradient or optimizer state.
  frozen,
  /// Whole on every rank, and written by the engine.
  buffer,
  /// A buffer that each step averages over the ranks that had data: a running mean, say.
  averaged_buffer,
};

constexpr std::string_view to_string(TensorRole role) {
  constexpr std::array names{"trained", "frozen", "buffer", "averaged buffer"};
  return names.at(static_cast<std::size_t>(role));
}

struct BufferOptions {
  bool averaged = false;
};

/// A model's names and shapes. It has no storage.
class ModelInfo {
 public:
  /// A module: the tensors whose names are `prefix`, or start with it and a dot.
  struct Mark {
    std::string prefix;
    std::string kind;
  };

  /// Gives a tensor another name. It stays one tensor, with one gradient and one update.
  TensorId tie(std::string alias, TensorId tensor) {
    static_cast<void>((*this)[tensor]);
    claim(alias, tensor);
    tensors_[tensor.index].aliases.push_back(std::move(alias));
    return tensor;
  }

  /// Says what kind of module lies under `prefix`, for wrap policies. Mark modules in the order in
  /// which their forward passes start.
  void mark(std::string prefix, std::string kind) {
    marks_.push_back({std::move(prefix), std::move(kind)});
  }

  /// Freezes a tensor for good, so that only its compute copy is kept. To freeze one for a while,
  /// and keep its optimizer state, use `FullySharded::set_frozen`.
  void freeze(TensorId tensor) {
    if (is_buffer(tensor)) {
      throw UsageError(detail::quote((*this)[tensor].name),
                       " is a buffer, which is never trained.");
    }
    roles_[tensor.index] = TensorRole::frozen;
  }

  [[nodiscard]] TensorRole role_of(TensorId tensor) const {
    static_cast<void>((*this)[tensor]);
    return roles_[tensor.index];
  }
  [[nodiscard]] bool is_buffer(TensorId tensor) const {
    return role_of(tensor) >= TensorRole::buffer;
  }

  [[nodiscard]] std::span<TensorInfo const> tensors() const { return tensors_; }
  [[nodiscard]] std::span<Mark const> marks() const { return marks_; }

  TensorInfo const& operator[](TensorId tensor) const {
    if (tensor.index >= tensors_.size()) {
      throw UsageError("this TensorId is not from this model. Use one that its `add` returned.");
    }
    return tensors_[tensor.index];
  }

  /// By name or alias.
  [[nodiscard]] std::optional<TensorId> find(std::string_view name) const {
    auto const found = ids_.find(name);
    return found == ids_.end() ? std::nullopt : std::optional{found->second};
  }

  /// Elements in all, counting a tied tensor once.
  [[nodiscard]] Index numel() const { return numel_; }

 protected:
  TensorId declare(std::string name, Shape const& shape, TensorRole role) {
    if (shape.numel() > Shape::max_elements - numel_) {
      throw ShapeError("with ", detail::quote(name), " the model has more than 2^59 elements.");
    }
    TensorId const id{tensors_.size()};
    claim(name, id);
    tensors_.push_back({std::move(name), shape});
    roles_.push_back(role);
    numel_ += shape.numel();
    return id;
  }

 private:
  void claim(std::string const& name, TensorId tensor) {
    if (name.empty()) throw UsageError("a tensor's name is empty. Give it one.");
    if (!ids_.emplace(name, tensor).second) {
      throw UsageError("the model already has a tensor called ", detail::quote(name),
                       ". Give each its own name, and use `tie` for a shared one.");
    }
  }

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
  using Init = std::variant<init::Empty, init::Zeros, init::Ones, init::Full, init::Uniform,
                            init::Normal, UserInits...>;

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

  [[nodiscard]] Init const& init_of(TensorId tensor) const { return inits_.at(tensor.index); }

 private:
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
