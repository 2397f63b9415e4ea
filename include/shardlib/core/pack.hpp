#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/lanes.hpp>

namespace shardlib::detail {

/// Memory of a training dtype that is known at run time. Branching on it is free in a loop that
/// waits for memory, and it lets one kernel serve every mix of precisions.
struct FloatArray {
  void* data = nullptr;
  DType dtype = DType::float32;

  [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const { return dtype != DType::float32; }
};

/// A few consecutive elements, widened to float. An element formula is a template on its pack, and
/// so is written once for scalars, SIMD registers and GPU threads.
template <class Lanes>
class Pack {
 public:
  static constexpr int width = Lanes::width;

  Pack() = default;
  /// With a copy of its own, a pack is passed through memory to a function that is not inlined. In
  /// a register, the caller and that function could disagree on the instruction set.
  SHARDLIB_INLINE Pack(Pack const& other) : vector_{other.vector_} {}
  Pack& operator=(Pack const&) = default;
  SHARDLIB_INLINE Pack(float value) { Lanes::broadcast(vector_, value); }

  template <DType Type>
  SHARDLIB_INLINE static Pack load(void const* data, Index i) {
    Pack pack;
    Lanes::load(pack.vector_, static_cast<Stored<Type> const*>(data) + i);
    return pack;
  }
  template <TrainingFloat T>
  SHARDLIB_INLINE static Pack load(T const* data, Index i) {
    return load<dtype_of<T>>(data, i);
  }
  SHARDLIB_INLINE static Pack load(FloatArray array, Index i) {
    if (array.dtype == DType::float32) return load<DType::float32>(array.data, i);
    if (array.dtype == DType::bfloat16) return load<DType::bfloat16>(array.data, i);
    return load<DType::float16>(array.data, i);
  }

  /// Rounds to the nearest value of the dtype, ties to even.
  template <DType Type>
  SHARDLIB_INLINE void store(void* data, Index i) const {
    Lanes::store(static_cast<Stored<Type>*>(data) + i, vector_);
  }
  template <TrainingFloat T>
  SHARDLIB_INLINE void store(T* data, Index i) const {
    store<dtype_of<T>>(data, i);
  }
  SHARDLIB_INLINE void store(FloatArray array, Index i) const {
    if (array.dtype == DType::float32) return store<DType::float32>(array.data, i);
    if (array.dtype == DType::bfloat16) return store<DType::bfloat16>(array.data, i);
    store<DType::float16>(array.data, i);
  }

  /// The same, but to bf16 it rounds stochastically, so that small changes add up. Element 0 of the
  /// array has `position` in a sequence of noise, which `key` chooses.
  SHARDLIB_INLINE void store_unbiased(FloatArray array, Index i, std::uint32_t position,
                                      std::uint32_t key) const {
    Pack rounded = *this;
    if (array.dtype == DType::bfloat16)
      Lanes::dither(rounded.vector_, 0xffffU, position + static_cast<std::uint32_t>(i), key);
    rounded.store(array, i);
  }

  /// That for fp16. Only weights need it, and in every store it would cost a GPU its registers.
  SHARDLIB_INLINE void store_unbiased(fp16* data, Index i, std::uint32_t position,
                                      std::uint32_t key) const {
    // Subnormals have the step of the least normals, so they are rounded among those.
    Pack const offset = with_bits<LeastNormalFp16>();
    Pack rounded = *this + offset;
    Lanes::dither(rounded.vector_, 0x1fffU, position + static_cast<std::uint32_t>(i), key);
    (rounded - offset).store(data, i);
  }

  /// The sum of the lanes, by adding the upper half to the lower until one is left.
  [[nodiscard]] SHARDLIB_INLINE float sum() const { return Lanes::sum(vector_); }

  SHARDLIB_INLINE friend Pack operator+(Pack const& a, Pack const& b) {
    Pack result = a;
    Lanes::add(result.vector_, b.vector_);
    return result;
  }
  SHARDLIB_INLINE friend Pack operator-(Pack const& a, Pack const& b) {
    Pack result = a;
    Lanes::subtract(result.vector_, b.vector_);
    return result;
  }
  SHARDLIB_INLINE friend Pack operator*(Pack const& a, Pack const& b) {
    Pack result = a;
    Lanes::multiply(result.vector_, b.vector_);
    return result;
  }
  SHARDLIB_INLINE friend Pack operator/(Pack const& a, Pack const& b) {
    Pack result = a;
    Lanes::divide(result.vector_, b.vector_);
    return result;
  }
  SHARDLIB_INLINE Pack operator-() const { return *this * -1; }

  [[nodiscard]] SHARDLIB_INLINE Pack abs() const { return larger_magnitude(0); }
  /// -1, 0 or 1.
  [[nodiscard]] SHARDLIB_INLINE Pack sign() const { return with_bits<KeepSign>(); }
  /// These compare bits, so that the compiler's flags change nothing. -0 is below 0.
  /// @{
  [[nodiscard]] SHARDLIB_INLINE Pack max(Pack const& other) const {
    Pack result = *this;
    Lanes::keep_larger(result.vector_, other.vector_);
    return result;
  }
  [[nodiscard]] SHARDLIB_INLINE Pack min(Pack const& other) const { return -(-*this).max(-other); }
  /// @}

  /// max(|this|, |other|). It compares bits, so a NaN wins whatever the compiler's flags.
  [[nodiscard]] SHARDLIB_INLINE Pack larger_magnitude(Pack const& other) const {
    Pack result = *this;
    Lanes::keep_larger_magnitude(result.vector_, other.vector_);
    return result;
  }
  /// This, but with `a` in the lanes where `a` and `b` have the same bits.
  [[nodiscard]] SHARDLIB_INLINE Pack unless_same(Pack const& a, Pack const& b) const {
    Pack result = *this;
    Lanes::take_where_same(result.vector_, a.vector_, b.vector_);
    return result;
  }

  [[nodiscard]] SHARDLIB_INLINE Pack sqrt() const {
    Pack result = *this;
    Lanes::sqrt(result.vector_);
    return result;
  }

  /// This, after `Bits::edit(words)` has changed its bits. `words` is one word, or a vector of
  /// them.
  template <class Bits>
  [[nodiscard]] SHARDLIB_INLINE Pack with_bits() const {
    Pack result = *this;
    Lanes::template edit_bits<Bits>(result.vector_);
    return result;
  }

 private:
  template <DType Type>
  using Stored = std::conditional_t<Type == DType::float32, float,
                                    std::conditional_t<Type == DType::bfloat16, bf16, fp16>>;

  typename Lanes::Vector vector_;
};

using ScalarPack = Pack<ScalarLanes<1>>;

/// Tensors and slices start on multiples of this many elements, and a norm sums such blocks.
inline constexpr Index block_size = 64;

}  // namespace shardlib::detail
