#include "interop/c_support.hpp"

// tests/parallel checks the values at length. These check that every argument arrives.

namespace {

using test::fails;
using test::Owned;
using test::succeeds;

/// A flat DLPack tensor, which converts to the pointer that C takes.
template <class T>
class Flat {
 public:
  Flat(test::Group const& group, std::vector<T> const& values)
      : group_{group}, memory_{test::upload(group, values)}, count_{memory_.size()} {
    auto const code = static_cast<std::uint8_t>(std::is_integral_v<T> ? kDLInt : kDLFloat);
    tensor_.data = memory_.data();
    tensor_.device = sl::detail::dlpack_device<test::Place>();
    tensor_.ndim = 1;
    tensor_.dtype = {code, 8 * sizeof(T), 1};
    tensor_.shape = &count_;
  }

  operator DLTensor const*() const { return &tensor_; }
  [[nodiscard]] T* data() const { return memory_.data(); }
  [[nodiscard]] std::vector<T> values() const { return test::download(group_, memory_); }

 private:
  test::Group group_;
  sl::Buffer<T, test::Place> memory_;
  std::int64_t count_;
  DLTensor tensor_{};
};

using FloatList = std::vector<float>;

}  // namespace

TEST_CASE("in C, activations change their layout, and their random values follow their place") {
  test::once_on_ranks(2, [](test::Group& world) {
    bool const is_first = world.rank() == 0;
    Owned<shardlib_group> const group{sl::to_c(world)};
    Owned<shardlib_redistributor> mover;
    succeeds(shardlib_redistributor_create(group, &mover));
    std::array<std::int64_t, 2> const shape{2, 3};
    shardlib_redistribution move{};
    move.shape = shape.data();
    move.ndim = 2;
    Flat const addends{world, std::vector<sl::fp16>(6, sl::fp16{is_first ? 1.F : 2.F})};
    Flat const share{world, is_first ? FloatList{0, 10, 30, 40} : FloatList{20, 50}};
    Flat const whole{world, FloatList(6)};
    fails(shardlib_redistribute(mover, addends, whole, &move, nullptr), SHARDLIB_ERROR_USAGE,
          {"Set both"});
    move = {shape.data(), 2, SHARDLIB_ACTIVATION_PARTIAL, 0, SHARDLIB_ACTIVATION_SPLIT, 1, 1, {}};
    succeeds(shardlib_redistribute(mover, addends, share, &move, nullptr));
    move = {
        shape.data(), 2, SHARDLIB_ACTIVATION_SPLIT, 1, SHARDLIB_ACTIVATION_REPLICATED, 0, 0, {}};
    succeeds(shardlib_redistribute(mover, share, whole, &move, nullptr));
    CHECK(whole.values() == FloatList{3, 13, 23, 33, 43, 53});
    fails(shardlib_redistribute(mover, share, Flat{world, std::vector<int>(6)}, &move, nullptr),
          SHARDLIB_ERROR_USAGE, {"int32"});

    std::array<std::int64_t, 2> const forks{4, 1};
    shardlib_random_key const key{7, "dropout", forks.data(), 2, {}};
    succeeds(shardlib_activation_uniform(group, &key, 2, shape.data(), 1, is_first ? 0 : 2,
                                         is_first ? 2 : 1, share, nullptr));
    CHECK(share.values().back() ==
          sl::RandomKey{7, "dropout"}.fork(4).fork(1).uniform(is_first ? 4 : 5));
    fails(shardlib_activation_uniform(group, &key, 2, shape.data(), 1, 0, 3, share, nullptr),
          SHARDLIB_ERROR_SHAPE, {"needs 6"});
  });
}

TEST_CASE("in C, a split vocabulary gives lookups, a cross-entropy and draws") {
  test::once_on_ranks(2, [](test::Group& world) {
    bool const is_first = world.rank() == 0;
    Owned<shardlib_group> const group{sl::to_c(world)};
    std::array<std::int64_t, 2> const share{is_first ? 0 : 3, 3};
    shardlib_vocabulary const vocabulary{4, 3, share.data(), {}};
    std::int64_t const left_out = 1;
    Flat const ids{world, std::vector<std::int64_t>{3, 1, 3}};

    Owned<shardlib_split_lookup> lookup;
    fails(
        shardlib_split_lookup_create(group, is_first ? nullptr : &vocabulary, 1, nullptr, &lookup),
        SHARDLIB_ERROR_USAGE, {"`vocabulary` is null"});
    succeeds(shardlib_split_lookup_create(group, &vocabulary, 1, &left_out, &lookup));
    Flat const table{world, FloatList{5, 6, 7}};
    Flat const rows{world, FloatList(3)};
    succeeds(shardlib_split_lookup_forward(lookup, table, ids, rows, nullptr));
    CHECK(rows.values() == (is_first ? FloatList{0, 6, 0} : FloatList{5, 0, 5}));
    succeeds(shardlib_split_lookup_backward(lookup, ids, rows, table, 1, nullptr));
    CHECK(table.values() == FloatList{is_first ? 5.F : 15.F, 6, 7});
    fails(shardlib_split_lookup_forward(lookup, table, rows, rows, nullptr), SHARDLIB_ERROR_USAGE,
          {"`ids` is float32", "int32, int64"});

    Owned<shardlib_cross_entropy> loss;
    succeeds(shardlib_cross_entropy_create(group, &vocabulary, 4, &left_out, &loss));
    Flat const logits{world, FloatList(12, 9)};
    Flat const mean{world, FloatList{0}};
    Flat const scale{world, FloatList{4}};
    succeeds(shardlib_cross_entropy_forward(loss, logits, ids, mean.data(), rows, nullptr));
    CHECK(mean.values()[0] == doctest::Approx(std::log(4)));
    CHECK(rows.values() == FloatList{mean.values()[0], 0, mean.values()[0]});
    Flat const weights{world, FloatList{1, 1, -2}};
    succeeds(shardlib_cross_entropy_backward(loss, logits, logits, scale.data(), weights, nullptr));
    CHECK(logits.values() == (is_first ? FloatList{1, 1, 1, 0, 0, 0, 0, 0, -2, -2, -2, 0}
                                       : FloatList{-3, 0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 0}));

    Owned<shardlib_split_sampler> sampler;
    succeeds(shardlib_split_sampler_create(group, &vocabulary, &sampler));
    succeeds(shardlib_split_sampler_draw(sampler, logits, 4, ids, 0, nullptr, nullptr));
    CHECK(ids.values() == std::vector<std::int64_t>{0, 0, 3});
    shardlib_random_key const key{7, "draw", nullptr, 0, {}};
    succeeds(shardlib_split_sampler_draw(sampler, logits, 4, ids, 50, &key, nullptr));
    Flat const in_cpp{world, std::vector<std::int64_t>(3)};
    sl::SplitSampler{world, {4, 3, sl::Range{share[0], share[0] + 3}}}.draw(
        std::span{logits.data(), 12}, std::span{in_cpp.data(), 3}, {50, {7, "draw"}, 4},
        world.stream());
    CHECK(ids.values() == in_cpp.values());
  });
}
