#include "common.hpp"

namespace pin {
namespace {

struct Celsius {
  float degrees;
};

}  // namespace
}  // namespace pin

template <>
struct shardlib::DTypeTraits<pin::Celsius> {
  static constexpr DType dtype = DType::float32;
};

namespace pin {
namespace {

static_assert(SHARDLIB_VERSION >= 1000);
static_assert(SHARDLIB_VERSION / 1000000 == SHARDLIB_VERSION_MAJOR);
static_assert(SHARDLIB_VERSION / 1000 % 1000 == SHARDLIB_VERSION_MINOR);
static_assert(SHARDLIB_VERSION % 1000 == SHARDLIB_VERSION_PATCH);
static_assert(std::is_same_v<shardlib::Index, std::int64_t>);

template <class Thrown, sl::ErrorKind Kind>
constexpr bool is_error = std::is_same_v<Thrown, sl::ErrorOf<Kind>>;

TEST_CASE("errors") {
  using enum sl::ErrorKind;
  static_assert(are_first(usage, shape, out_of_memory, file, system, device, mismatch, timeout,
                          rank_failed, transport, numeric));
  static_assert(is_error<sl::UsageError, usage> && is_error<sl::ShapeError, shape> &&
                is_error<sl::OutOfMemoryError, out_of_memory> && is_error<sl::FileError, file> &&
                is_error<sl::SystemError, system> && is_error<sl::DeviceError, device> &&
                is_error<sl::MismatchError, mismatch> && is_error<sl::TimeoutError, timeout> &&
                is_error<sl::RankError, rank_failed> && is_error<sl::TransportError, transport> &&
                is_error<sl::NumericError, numeric>);
  static_assert(std::is_base_of_v<std::runtime_error, sl::Error>);

  sl::FileError const thrown{"step ", 7, " in ", sl::DType::int8};
  sl::Error const& error = thrown;
  CHECK(error.kind() == file);
  CHECK(error.message() == "step 7 in int8");
  CHECK(sl::printable("a\n") == "a\\x0a");
  CHECK(sl::printable("a\n", "\n") == "a\n");
}

TEST_CASE("dtypes") {
  using enum sl::DType;
  static_assert(are_first(float32, bfloat16, float16, float64, int8, uint8, int16, uint16, int32,
                          uint32, int64, uint64, boolean));
  static_assert(sl::Element<Celsius> && sl::Element<bool> && sl::Element<std::byte>);
  static_assert(!sl::Element<std::string>);
  static_assert(sl::TrainingFloat<sl::bf16> && !sl::TrainingFloat<int>);
  static_assert(sl::dtype_of<sl::fp16 const> == float16 && sl::dtype_of<double> == float64);
  static_assert(sl::DTypeTraits<std::uint16_t>::dtype == uint16);
  static_assert(sl::is_training_dtype(bfloat16) && sl::size_of(int64) == 8);
  static_assert(sl::to_string(bfloat16) == "bfloat16");
  CHECK(sl::parse_dtype("uint32") == uint32);
  CHECK_THROWS_AS(static_cast<void>(sl::parse_dtype("no dtype")), sl::UsageError);

  CHECK(sl::bf16{1.5F}.bits == 0x3fc0);
  CHECK(sl::fp16{1.5F}.bits == 0x3e00);
  float const sum = sl::bf16{257.0F} + sl::fp16{0.25F};
  CHECK(sum == 256.25F);
  CHECK(sl::is_finite(1e300));
  CHECK(!sl::is_finite(static_cast<float>(sl::fp16{1e6F})));
}

TEST_CASE("shapes, boxes and views") {
  static_assert(sl::Shape::max_dimensions >= 8 && sl::Shape::max_elements >= sl::Index{1} << 59);
  sl::Shape shape{4, 1};
  shape[1] = 5;
  Indices const extents{shape.begin(), shape.end()};
  CHECK(sl::Shape{std::span{extents}} == sl::Shape{4, 5});
  CHECK(shape.ndim() == 2);
  CHECK(shape.numel() == 20);
  CHECK(std::as_const(shape)[0] == 4);
  CHECK(sl::Shape{}.numel() == 1);
  CHECK(to_string(shape) == "[4, 5]");

  sl::Range const range{.begin = 2, .end = 6};
  CHECK(range == sl::Range{2, 6});
  CHECK(range.size() == 4);
  CHECK(!range.empty());
  CHECK(to_string(range) == "[2, 6)");

  sl::Box const box{.offsets = {1, 2}, .sizes = {2, 3}};
  CHECK(sl::Box::whole(shape) == sl::Box{sl::Shape::origin(2), shape});
  CHECK(box.numel() == 6);
  CHECK(box.fits_in(shape));
  CHECK(box.global_index(shape, 4) == 13);
  CHECK(to_string(box) == "[2, 3] at [1, 2]");

  static_assert(are_first(sl::Memory::host, sl::Memory::pinned, sl::Memory::device));
  static_assert(sl::to_string(sl::Memory::pinned) == "pinned");
  Floats values{1, 2, 3, 4};
  sl::TensorView<float> const view{values.data(), {2, 2}};
  view[3] = 9;
  sl::TensorView<float const> const reading = view;
  CHECK(Floats(reading.begin(), reading.end()) == Floats{1, 2, 3, 9});
  CHECK(reading.data() == reading.span().data());
  CHECK(reading.shape() == sl::Shape{2, 2});
  CHECK(reading.size() == 4);
  CHECK(sl::TensorView<float>{}.size() == 0);
}

// Saved runs go on with these sequences, so the numbers are those of version 0.1.
TEST_CASE("random keys") {
  sl::RandomKey key;
  key = {7, "weight"};
  CHECK(key.bits(3) == 0xc10317601e1e298d);
  CHECK(key.fork(2).bits(3) == 0x8900bb1ed7087544);
  CHECK(key.uniform(3) == about(0.7539534));
  CHECK(key.normal(3) == about(1.2375802));
}

TEST_CASE("a scope ends once") {
  int ends = 0;
  {
    sl::Scope first{[&] { ++ends; }};
    sl::Scope const second{std::move(first)};
  }
  CHECK(ends == 1);
}

struct CountingAllocator : sl::Allocator {
  void* allocate(std::size_t bytes, sl::NativeStream stream) override {
    held += bytes;
    return sl::Cpu::default_allocator()->allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, sl::NativeStream stream) noexcept override {
    held -= bytes;
    sl::Cpu::default_allocator()->deallocate(data, bytes, stream);
  }
  std::size_t held = 0;
};

struct Square {
  float* values;
  SHARDLIB_INLINE void operator()(sl::Index i) const { values[i] = static_cast<float>(i * i); }
};

TEST_CASE("the CPU's streams and buffers") {
  static_assert(sl::Placement<sl::Cpu> && !sl::Placement<int>);
  static_assert(sl::Cpu::memory == sl::Memory::host);
  static_assert(std::is_same_v<sl::StreamRef<sl::Cpu>, sl::Cpu::StreamRef>);
  static_assert(std::is_same_v<sl::Cpu::StreamRef::Place, sl::Cpu>);
  static_assert(are_first(sl::Simd::scalar, sl::Simd::portable, sl::Simd::avx2, sl::Simd::avx512));

  sl::Cpu::Stream const urgent = sl::Cpu::urgent_stream();
  sl::Cpu::StreamRef const stream{sl::Simd::scalar};
  sl::Cpu::Event event;
  event.record(urgent);
  stream.wait(event);
  stream.synchronize();
  CHECK(stream.simd() == sl::Simd::scalar);
  CHECK(urgent.simd() == sl::best_simd());
  CHECK(stream.native() == nullptr);
  CHECK(sl::Cpu::free_memory() > 0);

  auto const allocator = std::make_shared<CountingAllocator>();
  {
    sl::Buffer<float> buffer;
    buffer = sl::Buffer<float, sl::Cpu>{4, stream, allocator};
    CHECK(allocator->held >= 16);
    CHECK(buffer.size() == 4);
    CHECK(buffer.bytes() == 16);
    sl::Cpu::require_accessible(buffer.data(), "a buffer");
    sl::for_each(stream, 4, Square{buffer.data()});
    sl::Buffer<float> const alias{buffer.share(), 3};
    CHECK(Floats(alias.begin(), alias.end()) == Floats{0, 1, 4});

    sl::Buffer<float> const copy{4, stream};
    sl::Cpu::zero(copy.data(), 16, stream);
    sl::Cpu::copy(copy.data() + 3, buffer.data() + 2, 4, stream);
    sl::Cpu::copy_rows(sl::RowCopy{.to = copy.data(),
                                   .to_pitch = 4,
                                   .from = buffer.data() + 1,
                                   .from_pitch = 8,
                                   .row_bytes = 4,
                                   .rows = 2},
                       stream);
    CHECK(Floats(copy.begin(), copy.end()) == Floats{1, 9, 0, 4});
  }
  CHECK(allocator->held == 0);
}

}  // namespace
}  // namespace pin
