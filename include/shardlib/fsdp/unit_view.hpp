#pragma once

#include <shardlib/core/access.hpp>
#include <shardlib/fsdp/lent_unit.hpp>

#include <optional>
#include <span>
#include <type_traits>

namespace shardlib {

/// A unit's whole tensors, by id: its weights if `T` is const, and otherwise its gradients. On a
/// mesh they are this rank's local tensors. It borrows flat buffers, and is cheap to copy.
template <class T>
class UnitView {
  static constexpr bool has_frozen = std::is_const_v<T>;

 public:
  /// An untyped address, which is const if `T` is.
  using Address = std::conditional_t<has_frozen, void const*, void*>;

  /// A tensor in its original shape, or on a mesh its local one, valid as long as the buffers are.
  /// @throws UsageError unless the view `has` the tensor, with elements of this type.
  /// @{
  TensorView<T> operator[](TensorId id) const { return view_of<T>(id); }
  template <class Own>
  TensorView<Own const> operator[](FrozenId<Own> id) const {
    return view_of<Own const>(id);
  }
  /// @}

  /// One of this rank's grains of a tensor, counted from 0. Unless the model is cut into grains, a
  /// rank has one, which is its local tensor.
  [[nodiscard]] TensorView<T> grain(TensorId id, Index own_grain) const {
    return view_of<T>(id, {.grain = own_grain});
  }

  /// One of this rank's experts, counted from 0, of a tensor that stacks them on dimension 0. The
  /// view lacks that dimension. If the model is cut into grains, a gradient must name the `source`
  /// of its tokens: a rank of the expert axis.
  [[nodiscard]] TensorView<T> expert(TensorId id, Index own_expert, Index own_grain = 0,
                                     std::optional<int> source = {}) const {
    return view_of<T>(id, {own_grain, own_expert, source});
  }

  /// Whether the tensor is in this view. It lacks those of other ranks' stages. A view of gradients
  /// also lacks those that the model froze, and those that the pass's stage does not use.
  [[nodiscard]] bool has(TensorId id) const { return lent_.has(id, has_frozen); }

  /// A tensor's first element and its dtype, for an engine that learns dtypes at run time.
  /// @throws UsageError unless the view `has` the tensor.
  /// @{
  [[nodiscard]] Address address_of(TensorId id) const {
    return const_cast<void*>(lent_.locate(id, {}, has_frozen).data);
  }
  [[nodiscard]] DType dtype_of(TensorId id) const {
    return lent_.entry_of(id, has_frozen).own_dtype.value_or(lent_.layout->param_dtype);
  }
  /// @}

  /// Where the view's elements of a tensor, or of one of its grains, lie in the whole one.
  /// @throws UsageError unless the view `has` the tensor.
  [[nodiscard]] LocalTensor const& local(TensorId id, Index own_grain = 0) const {
    FlatLayout::Entry const& entry = lent_.entry_of(id, has_frozen);
    return entry.grains[detail::checked_grain(entry.info, own_grain, entry.grains.size())];
  }

  /// Where the trained tensors lie in `flat()`.
  /// @throws UsageError if some are experts on several ranks, which have a buffer of their own.
  [[nodiscard]] FlatLayout const& layout() const {
    lent_.require_flat();
    return lent_.layout->trained;
  }

  /// The whole buffer of the trained tensors. What its padding holds never matters.
  /// @throws UsageError as `layout` does.
  [[nodiscard]] std::span<T> flat() const {
    lent_.require_live(has_frozen);
    return {const_cast<T*>(static_cast<T const*>(lent_.buffers.trained)),
            static_cast<std::size_t>(layout().size())};
  }

 private:
  friend struct detail::Access;

  explicit UnitView(detail::LentUnit const& lent) : lent_{lent} {}

  template <class U>
  [[nodiscard]] TensorView<U> view_of(TensorId id, detail::Portion const& portion = {}) const {
    auto const [data, shape, dtype, entry] = lent_.locate(id, portion, has_frozen);
    if (dtype == shardlib::dtype_of<U>) return {const_cast<U*>(static_cast<U const*>(data)), shape};
    throw UsageError(detail::quote(entry->info.name), " holds ", dtype, ", not ",
                     shardlib::dtype_of<U>,
                     ". Index with a FrozenId of its type, such as `add_frozen` returns.");
  }

  detail::LentUnit lent_;
};

}  // namespace shardlib
