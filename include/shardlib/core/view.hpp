#pragma once

#include <shardlib/core/shape.hpp>

#include <cstddef>
#include <span>
#include <string_view>
#include <type_traits>

namespace shardlib {

/// Where bytes live.
enum class Memory : std::uint8_t { host, pinned, device };

/// The enumerator's name.
constexpr std::string_view to_string(Memory memory) {
  return memory == Memory::host ? "host" : memory == Memory::pinned ? "pinned" : "device";
}

/// A contiguous, row-major tensor that something else owns. The memory may be a GPU's.
template <class T>
class TensorView {
 public:
  TensorView() = default;
  /// `data` holds `shape.numel()` elements, and must outlive every use of the view.
  TensorView(T* data, Shape const& shape) : data_{data}, size_{shape.numel()}, shape_{shape} {}

  /// A read-only view of the same memory.
  template <class U>
    requires std::is_same_v<U const, T>
  TensorView(TensorView<U> const& other) : TensorView{other.data(), other.shape()} {}

  /// The first element, or null in a default view.
  [[nodiscard]] SHARDLIB_HOST_DEVICE T* data() const { return data_; }
  /// A reference into this view, and not into the tensor's owner.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Shape const& shape() const { return shape_; }
  /// In elements. It is 0 in a default view, although that has a scalar's shape.
  [[nodiscard]] SHARDLIB_HOST_DEVICE Index size() const { return size_; }
  /// @{
  /// The elements in row-major order, unchecked. Only code that can reach the memory may read them,
  /// and nothing here waits for a stream.
  [[nodiscard]] SHARDLIB_HOST_DEVICE T* begin() const { return data_; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE T* end() const { return data_ + size_; }
  SHARDLIB_HOST_DEVICE T& operator[](Index i) const { return data_[i]; }
  [[nodiscard]] std::span<T> span() const { return {data_, static_cast<std::size_t>(size_)}; }
  /// @}

 private:
  T* data_ = nullptr;
  Index size_ = 0;
  Shape shape_;
};

}  // namespace shardlib
