#pragma once

#include <shardlib/core/shape.hpp>

#include <cstddef>
#include <span>
#include <type_traits>

namespace shardlib {

/// Where bytes live.
enum class Memory : std::uint8_t { host, pinned, device };

constexpr char const* to_string(Memory memory) {
  return memory == Memory::host ? "host" : memory == Memory::pinned ? "pinned" : "device";
}

/// A contiguous, row-major tensor that something else owns. The memory may be a GPU's.
template <class T>
class TensorView {
 public:
  TensorView() = default;
  TensorView(T* data, Shape const& shape) : data_{data}, size_{shape.numel()}, shape_{shape} {}

  template <class U>
    requires std::is_same_v<U const, T>
  TensorView(TensorView<U> const& other) : TensorView{other.data(), other.shape()} {}

  [[nodiscard]] SHARDLIB_HOST_DEVICE T* data() const { return data_; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE Shape const& shape() const { return shape_; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE Index size() const { return size_; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE T* begin() const { return data_; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE T* end() const { return data_ + size_; }
  SHARDLIB_HOST_DEVICE T& operator[](Index i) const { return data_[i]; }
  [[nodiscard]] std::span<T> span() const { return {data_, static_cast<std::size_t>(size_)}; }

 private:
  T* data_ = nullptr;
  Index size_ = 0;
  Shape shape_;
};

}  // namespace shardlib
