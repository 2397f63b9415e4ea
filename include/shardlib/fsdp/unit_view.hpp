#pragma once

#include <shardlib/core/access.hpp>
#include <shardlib/fsdp/unit_layout.hpp>

#include <span>
#include <type_traits>

namespace shardlib {
namespace detail {

/// What a `UnitView` borrows. The layout and the buffers must outlive the view.
struct LentUnit {
  UnitLayout const* layout;
  Gathered buffers;
  /// If set, the lender counts here how often it has freed the buffers, so a stale view can tell.
  Index const* frees = nullptr;
  Index frees_when_lent = 0;
};

}  // namespace detail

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

  /// Whether the tensor is in this view. A view of gradients lacks those that the model froze.
  [[nodiscard]] bool has(TensorId id) const {
    return layout().find(id) != nullptr ||
           (has_frozen &&
            (lent_.layout->frozen.find(id) != nullptr || lent_.layout->typed.find(id) != nullptr));
  }

  /// A tensor's first element and its dtype, for an engine that learns dtypes at run time.
  /// @throws UsageError unless the view `has` the tensor.
  /// @{
  [[nodiscard]] Address address_of(TensorId id) const { return const_cast<void*>(locate(id).data); }
  [[nodiscard]] DType dtype_of(TensorId id) const { return locate(id).dtype; }
  /// @}

  /// Where the view's elements of a tensor lie in the whole one.
  /// @throws UsageError unless the view `has` the tensor.
  [[nodiscard]] LocalTensor const& local(TensorId id) const { return locate(id).entry->local; }

  /// Where the trained tensors lie in `flat()`.
  [[nodiscard]] FlatLayout const& layout() const { return lent_.layout->trained; }

  /// The whole buffer of the trained tensors. What its padding holds never matters.
  [[nodiscard]] std::span<T> flat() const {
    return {const_cast<T*>(static_cast<T const*>(buffers().trained)),
            static_cast<std::size_t>(layout().size())};
  }

 private:
  friend struct detail::Access;

  explicit UnitView(detail::LentUnit const& lent) : lent_{lent} {}

  [[nodiscard]] detail::Gathered const& buffers() const {
    if (lent_.frees == nullptr || *lent_.frees == lent_.frees_when_lent) return lent_.buffers;
    throw UsageError("this view of ", detail::quote(layout().name()), " ended with the call of ",
                     has_frozen ? "`free`. Use the one that the next `gather` returns."
                                : "`reduce`. Use the one that `gradients` returns next.");
  }

  [[nodiscard]] detail::UnitLayout::Located locate(TensorId id) const {
    return lent_.layout->locate(buffers(), id, has_frozen);
  }

  template <class U>
  [[nodiscard]] TensorView<U> view_of(TensorId id) const {
    auto const [data, entry, dtype] = locate(id);
    if (dtype == shardlib::dtype_of<U>)
      return {const_cast<U*>(static_cast<U const*>(data)), entry->local.shape};
    throw UsageError(detail::quote(entry->info.name), " holds ", dtype, ", not ",
                     shardlib::dtype_of<U>,
                     ". Index with a FrozenId of its type, such as `add_frozen` returns.");
  }

  detail::LentUnit lent_;
};

}  // namespace shardlib
