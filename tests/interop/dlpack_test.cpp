#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/reshard.hpp>

#include "support/foreign_tensor.hpp"

#ifndef DLPACK_MAJOR_VERSION  // Debian 12's header is older than this struct
struct DLManagedTensorVersioned {
  struct {
    std::uint32_t major;
    std::uint32_t minor;
  } version;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};
#endif

TEST_CASE("a shard that is lent through DLPack is not copied, and outlives its tensor") {
  test::once_on_ranks(3, [](test::Group& world) {
    sl::DLPackTensor lent;
    {
      auto const tensor = sl::full<float>(world, sl::ChunkSpec{.dim = 1}, {2, 7}, 5);
      lent = sl::to_dlpack(tensor);
      CHECK(lent->dl_tensor.data == tensor.local_shards()[0].view.data());
      test::check_throws<sl::UsageError>([&] { lent = sl::to_dlpack(tensor, 1); }, {"no shard 1"});
    }
    DLTensor const& seen = lent->dl_tensor;
    sl::Index const columns = world.rank() == 2 ? 1 : 3;
    CHECK((seen.ndim == 2 && seen.shape[0] == 2 && seen.shape[1] == columns));
    CHECK((seen.strides[0] == columns && seen.strides[1] == 1));
    CHECK((seen.dtype.code == kDLFloat && seen.dtype.bits == 32 && seen.dtype.lanes == 1));
    CHECK(test::values_of(world, seen) == std::vector<float>(2 * columns, 5));
  });
}

TEST_CASE("DLPack tensors are given back once, after their last user") {
  test::once_on_ranks(2, [](test::Group& world) {
    auto const own = static_cast<float>(world.rank());
    test::ForeignTensor foreign{world, {1, 2}, {own, own + 10}};
    auto const adopt = [&](sl::Shape const& shape) {
      return sl::from_dlpack<float>(world, sl::ChunkSpec{}, shape, {&foreign.managed});
    };
    test::check_throws<sl::ShapeError>([&] { adopt({3, 2}); }, {"rank 0", "[1, 2]", "[2, 2]"});
    sl::DLPackTensor lent;
    {
      auto const tensor = adopt({2, 2});
      std::vector<float> whole(4);
      sl::fetch(tensor, sl::Box::whole({2, 2}), whole);
      CHECK(whole == std::vector<float>{0, 10, 1, 11});
      lent = sl::to_dlpack(tensor);
    }
    CHECK((lent->dl_tensor.data == foreign.memory.data() && foreign.deletions == 0));
    lent.reset();
    CHECK(foreign.deletions == 1);
  });
}

TEST_CASE("DLPack 1's struct goes out and comes in, unless it is newer, read-only or a copy") {
  auto const values = std::make_shared<std::vector<float>>(6);
  DLManagedTensorVersioned* const lent =
      sl::to_versioned_dlpack(sl::to_dlpack(sl::TensorView<float>{values->data(), {2, 3}}, values));
  CHECK((lent->version.major == 1 && lent->flags == 0 && lent->dl_tensor.shape[1] == 3));

  auto const take = [&] { return sl::from_versioned_dlpack(lent); };
  lent->flags = 1;
  test::check_throws<sl::UsageError>(take, {"read-only"});
  lent->flags = 2;
  test::check_throws<sl::UsageError>(take, {"a copy", "copy=False"});
  lent->flags = 0;
  lent->version = {1, 3};
  sl::DLPackTensor taken = take();
  CHECK((taken->dl_tensor.data == values->data() && values.use_count() == 2));
  taken.reset();
  CHECK(values.use_count() == 1);

  auto* const newer = sl::to_versioned_dlpack(
      sl::to_dlpack(sl::TensorView<float const>{values->data(), {6}}, values));
  CHECK(newer->flags == 1);
  newer->version = {2, 0};
  test::check_throws<sl::UsageError>([&] { return sl::from_versioned_dlpack(newer); },
                                     {"DLPack 2.0"});
  CHECK(values.use_count() == 1);
}

TEST_CASE("an empty tensor is lent with null data") {
  float value = 0;
  CHECK(sl::to_dlpack(sl::TensorView<float>{&value, {0, 3}}, nullptr)->dl_tensor.data == nullptr);
}

TEST_CASE("DLPack's dtypes are ours") {
  auto const is = [](sl::DType dtype, int code, int bits) {
    DLDataType const type = sl::detail::dlpack_type(dtype);
    return type.code == code && type.bits == bits && sl::detail::dtype_from(type, "") == dtype;
  };
  CHECK((is(sl::DType::bfloat16, 4, 16) && is(sl::DType::float16, 2, 16) &&
         is(sl::DType::boolean, 6, 8)));
  CHECK((is(sl::DType::int64, 0, 64) && is(sl::DType::uint16, 1, 16) &&
         is(sl::DType::float64, 2, 64)));
}

TEST_CASE("a DLPack tensor of the wrong dtype, device or strides is an error") {
  test::once_on_ranks(1, [](test::Group& world) {
    test::ForeignTensor const foreign{world, {2, 1, 3}, {0, 1, 2, 3, 4, 5, 6}};
    auto const refused = [&](std::string_view cause, std::function<void(DLTensor&)> const& spoil) {
      DLTensor tensor = foreign.managed.dl_tensor;
      spoil(tensor);
      test::check_throws<sl::Error>([&] { test::values_of(world, tensor); }, {cause});
    };
    std::vector<sl::Index> transposed{1, 1, 2};
    std::vector<sl::Index> negative{2, -1, 3};
    std::vector<sl::Index> huge(3, sl::Index{1} << 40);
    refused("holds int32", [](DLTensor& t) { t.dtype.code = kDLInt; });
    refused("4 lanes", [](DLTensor& t) { t.dtype.lanes = 4; });
    refused("type code 5", [](DLTensor& t) { t.dtype.code = kDLComplex; });
    refused("device type 8", [](DLTensor& t) { t.device.device_type = kDLMetal; });
    refused("Move it to", [](DLTensor& t) { t.device = {kDLCUDA, 99}; });
    refused("strides [1, 1, 2]", [&](DLTensor& t) { t.strides = transposed.data(); });
    refused("negative", [&](DLTensor& t) { t.shape = negative.data(); });
    refused("overflows", [&](DLTensor& t) { t.shape = huge.data(); });
    refused("extents are null", [](DLTensor& t) { t.shape = nullptr; });
    refused("9 dimensions", [](DLTensor& t) { t.ndim = 9; });
    refused("-1 dimensions", [](DLTensor& t) { t.ndim = -1; });
    refused("no data", [](DLTensor& t) { t.data = nullptr; });
    refused("Align it", [](DLTensor& t) { t.byte_offset = 2; });

    // The stride of an extent of one means nothing.
    std::vector<sl::Index> strides{3, 77, 1};
    DLTensor shifted = foreign.managed.dl_tensor;
    shifted.strides = strides.data();
    shifted.byte_offset = sizeof(float);
    CHECK(test::values_of(world, shifted) == std::vector<float>{1, 2, 3, 4, 5, 6});
  });
}
