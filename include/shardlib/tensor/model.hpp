#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/tensor/init.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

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

/// The id of a frozen tensor whose elements are of type `T`, so that `weights[id]` is a view of
/// that type. `FrozenId<T>{id}` makes one from a plain id, and the view checks it.
template <class T>
struct FrozenId : TensorId {};

/// Writes the row-major elements `range` of a frozen tensor into host memory, as their bytes.
using FrozenReader = std::function<void(Range range, std::span<std::byte> bytes)>;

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

/// Writes the elements `range` of a frozen tensor to host memory, from an init op or a reader.
template <class T, class Values>
void write_values(Values& from, [[maybe_unused]] RandomKey key, Range range, void* host) {
  if constexpr (InitOp<Values>) {
    using Stored = TypeOf<dtype_of<T>>;
    using Wide = std::conditional_t<TrainingFloat<T>, float, Stored>;
    for (Index i = 0; i < range.size(); ++i) {
      static_cast<Stored*>(host)[i] =
          static_cast<Stored>(static_cast<Wide>(from(key, range.begin + i)));
    }
  } else {
    static_assert(std::is_invocable_v<Values&, Range, std::span<T>>,
                  "shardlib: add_frozen<T> needs an init op, or a function `(Range, std::span<T>)` "
                  "that writes those elements");
    from(range, std::span{static_cast<T*>(host), static_cast<std::size_t>(range.size())});
  }
}

}  // namespace detail

/// The options of `Model::add_buffer`.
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

  /// Says how a tensor lies along one axis of a mesh. Call it once for each axis that concerns it,
  /// or with `At` once for each stage that uses it.
  /// @throws UsageError if that cannot work on any mesh, or would split a buffer.
  void place(TensorId tensor, AxisLayout const& layout);
  /// The same for each tensor so far whose name or alias is `prefix`, or starts with it and a dot.
  void place(std::string_view prefix, AxisLayout const& layout);

  /// What `place` has said of a tensor.
  [[nodiscard]] std::span<AxisLayout const> layouts_of(TensorId tensor) const;

  /// Asks for the same bits on any mesh. Tensors that are split along `axis` are cut into `count`
  /// grains whatever its size, each of them what one rank of an axis of `count` would hold. A rank
  /// has an `even_share` of the grains, and sees each as an array of its own.
  /// @throws UsageError if a tensor has fewer groups than that, or a `PartialGradient`.
  void cut_into_grains(std::string axis, int count);
  /// What that call was given. Without it they are 0 and empty.
  /// @{
  [[nodiscard]] int grains() const { return grains_.count; }
  [[nodiscard]] std::string const& grain_axis() const { return grains_.axis; }
  /// @}

  /// One more than the last stage that a tensor is placed `At`, and their axis. Without any they
  /// are 1 and empty.
  /// @{
  [[nodiscard]] int stages() const { return stages_; }
  [[nodiscard]] std::string const& stage_axis() const { return stage_axis_; }
  /// @}

  /// What the engine on one rank of a mesh sees of a tensor, or of one of the rank's grains of it,
  /// counted from 0. It needs no ranks.
  /// @throws UsageError if the tensor's layouts cannot work on that mesh.
  [[nodiscard]] LocalTensor local(TensorId tensor, MeshShape const& mesh, int rank,
                                  Index grain = 0) const;

  /// The role that the tensor was added with, unless it has been frozen since.
  [[nodiscard]] TensorRole role_of(TensorId tensor) const;
  /// Whether the tensor is a buffer, averaged or not.
  [[nodiscard]] bool is_buffer(TensorId tensor) const { return detail::is_buffer(role_of(tensor)); }

  /// The dtype that `add_frozen` gave the tensor. Others have none until the model is sharded.
  [[nodiscard]] std::optional<DType> own_dtype_of(TensorId tensor) const;
  /// Writes the first values of the elements `range` of a tensor from `add_frozen`.
  /// @pre `bytes` is zeroed host memory of that size.
  void make_frozen_values(TensorId tensor, Range range, std::uint64_t seed,
                          std::span<std::byte> bytes) const;

  /// The tensors, in the order of their ids. A tied tensor comes once.
  [[nodiscard]] std::span<TensorInfo const> tensors() const { return tensors_; }
  /// The modules, in the order in which they were marked.
  [[nodiscard]] std::span<Mark const> marks() const { return marks_; }

  /// A tensor's name, shape and aliases.
  TensorInfo const& operator[](TensorId tensor) const;

  /// Finds a tensor by its name or an alias.
  [[nodiscard]] std::optional<TensorId> find(std::string_view name) const;

  /// The elements of all tensors, counting a tied tensor once.
  [[nodiscard]] Index numel() const { return numel_; }

 protected:
  /// What a model knows of a tensor beyond its `TensorInfo`.
  struct Declaration {
    TensorRole role;  ///< See `role_of`.
    /// Only `add_frozen` sets these.
    /// @{
    std::optional<DType> dtype{};
    std::function<void(RandomKey, Range, std::span<std::byte>)> make_values{};
    /// @}
    std::vector<AxisLayout> layouts{};  ///< See `layouts_of`.
  };

  /// Adds a tensor for `Model`, which keeps its init op.
  TensorId declare(std::string name, Shape const& shape, Declaration declaration);

 private:
  void place_all(std::span<TensorId const> tensors, AxisLayout const& layout);
  void claim(std::string const& name, TensorId tensor);
  [[nodiscard]] std::size_t checked(TensorId tensor) const;

  std::vector<TensorInfo> tensors_;
  std::vector<Declaration> declarations_;
  std::vector<Mark> marks_;
  std::map<std::string, TensorId, std::less<>> ids_;
  Index numel_ = 0;
  detail::Grains grains_;
  int stages_ = 1;
  std::string stage_axis_;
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
    return add_as({TensorRole::trained}, std::move(name), shape, op);
  }

  /// Declares state that has no gradient. It is replicated, in the buffer dtype, and saved with the
  /// model.
  template <class Op>
  TensorId add_buffer(std::string name, Shape const& shape, Op const& op,
                      BufferOptions const& options = {}) {
    return add_as({options.averaged ? TensorRole::averaged_buffer : TensorRole::buffer},
                  std::move(name), shape, op);
  }

  /// Declares a frozen tensor that keeps the type `T` whatever the model's precision, such as the
  /// codes or the scales of a quantised matrix. Use `std::byte` for a format of your own.
  /// `values` is an init op, or a function `(Range, std::span<T>)` that writes those row-major
  /// elements. Either runs on the host, and each rank asks only for what it holds.
  template <class T, class Values = init::Zeros>
  FrozenId<T> add_frozen(std::string name, Shape const& shape, Values values = {}) {
    static_assert(Element<T>,
                  "shardlib: a frozen tensor's type needs a dtype; declare blocks of your own as "
                  "add_frozen<std::byte>, with their bytes as the last dimension");
    auto make = [from = std::move(values)](RandomKey key, Range range,
                                           std::span<std::byte> bytes) mutable {
      detail::write_values<T>(from, key, range, bytes.data());
    };
    return {add_as({TensorRole::frozen, dtype_of<T>, std::move(make)}, std::move(name), shape,
                   init::Empty{})};
  }

  /// The same for a dtype that is known only at run time. With no reader, the values start at zero.
  TensorId add_frozen(std::string name, Shape const& shape, DType dtype, FrozenReader reader = {}) {
    auto make = [read = std::move(reader)](RandomKey /*key*/, Range range,
                                           std::span<std::byte> bytes) {
      if (read) read(range, bytes);
    };
    return add_as({TensorRole::frozen, dtype, std::move(make)}, std::move(name), shape,
                  init::Empty{});
  }

  /// Runs a tensor's init op on `stream`, over an fp32 shard of it in that placement's memory.
  template <class Stream>
  void initialise(TensorId tensor, Shard const& shard, std::uint64_t seed,
                  Stream const& stream) const {
    std::visit([&](auto const& op) { detail::initialise<float>(shard, op, seed, stream); },
               inits_.at(tensor.index));
  }

 private:
  using Init = std::variant<init::Empty, init::Zeros, init::Ones, init::Full, init::Uniform,
                            init::Normal, UserInits...>;

  template <class Op>
  TensorId add_as(Declaration declaration, std::string name, Shape const& shape, Op const& op) {
    static_assert(std::is_constructible_v<Init, Op>,
                  "shardlib: this model does not know that init op; declare it as Model<YourOp>");
    TensorId const id = declare(std::move(name), shape, std::move(declaration));
    inits_.emplace_back(op);
    return id;
  }

  std::vector<Init> inits_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/model.ipp>
#endif
