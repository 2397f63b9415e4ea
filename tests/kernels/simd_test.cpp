#include <shardlib/device/task_table.hpp>
#include <shardlib/kernels/cross_entropy.hpp>
#include <shardlib/kernels/fold.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/kernels/scale.hpp>
#include <shardlib/kernels/tree_sum.hpp>
#include <shardlib/kernels/update.hpp>
#include <shardlib/optim/rules.hpp>

#include <bit>
#include <numeric>
#include <vector>

#include "kernels/instruction_sets.hpp"

// Forces each instruction set that this processor has. This file is also built with -ffast-math.

namespace {

using namespace sl::detail;
using namespace test::simd;
using sl::DType;
using sl::Index;

template <class To, class From>
void check_conversion(std::vector<From> from) {
  check_paths_agree([&](CpuStream stream) {
    std::vector<To> to(from.size());
    CpuLoops::for_each_pack(
        stream, std::ssize(to),
        Convert{{from.data(), sl::dtype_of<From>}, {to.data(), sl::dtype_of<To>}});
    return to;
  });
}

template <class Formula, class Compute>
void check_update(typename Formula::Coefficients const& coefficients) {
  check_paths_agree([&](CpuStream stream) {
    std::vector<float> master = noise(1);
    std::vector<float> gradient = noise(2);
    std::vector<float> state(odd_count * state_count<Formula>);
    std::vector<Compute> compute(odd_count);
    UpdatePlan<typename Formula::Coefficients> const plan{false, 0.37F, coefficients};
    Update<Formula> update{
        {{master.data()}, {compute.data(), sl::dtype_of<Compute>}}, {gradient.data()}, &plan};
    for (int k = 0; k < state_count<Formula>; ++k) update.state[k] = state.data() + k * odd_count;
    for (int step = 0; step < 3; ++step) CpuLoops::for_each_pack(stream, odd_count, update);
    master.insert(master.end(), state.begin(), state.end());
    master.insert(master.end(), compute.begin(), compute.end());
    return master;
  });
}

/// Writes one result of each operation that compares.
struct Comparisons {
  float const* a;
  float const* b;
  float* out;

  [[nodiscard]] static bool is_aligned() { return false; }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack const x = Pack::load(a, i);
    Pack const y = Pack::load(b, i);
    for (Index k = 0; Pack const& result : {x.sign(), x.abs(), -x, x.min(y), x.max(y)})
      result.store(out + k++ * odd_count, i);
  }
};

}  // namespace

TEST_CASE("every instruction set finds signs and bounds alike") {
  std::vector<float> a = noise(1);
  std::vector<float> const b = noise(2);
  a[3] = 0;
  a[5] = b[5];
  check_paths_agree([&](CpuStream stream) {
    std::vector<float> out(5 * odd_count);
    CpuLoops::for_each_pack(stream, odd_count, Comparisons{a.data(), b.data(), out.data()});
    Index wrong = 0;
    for (Index i = 0; i < odd_count; ++i) {
      float const sign = a[i] > 0 ? 1.0F : a[i] < 0 ? -1.0F : 0.0F;
      for (Index k = 0; float const expected :
                        {sign, std::abs(a[i]), -a[i], std::min(a[i], b[i]), std::max(a[i], b[i])})
        wrong += out[k++ * odd_count + i] == expected ? 0 : 1;
    }
    CHECK(wrong == 0);
    return out;
  });
}

TEST_CASE("every instruction set rounds stochastically alike, and without bias") {
  std::vector<float> values(odd_count, 1 + 0x1p-9F);  // a quarter of the way to the next bf16
  values[0] = bit_cast<float>(0x7f800001U);
  values[1] = bit_cast<float>(0xff800000U);
  auto const rounded = [&](CpuStream stream) {
    std::vector<sl::bf16> narrow(odd_count);
    CpuLoops::for_each_pack(stream, odd_count,
                            Narrow{values.data(), {narrow.data(), sl::DType::bfloat16}, 7, 1});
    return narrow;
  };
  check_paths_agree(rounded);
  auto const narrow = rounded({});
  CHECK(((narrow[0].bits & 0x7fff) > 0x7f80 && narrow[1].bits == 0xff80));
  auto const up = std::ranges::count(narrow, 0x3f81, &sl::bf16::bits);
  CHECK(up + std::ranges::count(narrow, 0x3f80, &sl::bf16::bits) == odd_count - 2);
  CHECK(std::abs(static_cast<double>(up) - odd_count / 4.0) < 2 * std::sqrt(odd_count));
}

TEST_CASE_TEMPLATE("every instruction set converts alike", Half, sl::bf16, sl::fp16) {
  std::vector<Half> halves(1 << 16);
  std::vector<float> floats;
  for (std::uint32_t bits = 0; bits < halves.size(); ++bits) {
    halves[bits].bits = static_cast<std::uint16_t>(bits);
    for (std::uint32_t const low : {0x0U, 0xfffU, 0x1000U, 0x3000U, 0x7fffU, 0x8000U, 0x8001U}) {
      floats.push_back(std::bit_cast<float>(bits << 16 | low));
    }
  }
  check_conversion<float>(halves);
  check_conversion<Half>(floats);
}

TEST_CASE_TEMPLATE("every instruction set folds alike", In, float, sl::bf16, sl::fp16) {
  std::vector const inputs{noise_of<In>(1), noise_of<In>(2), noise_of<In>(3)};
  std::vector<void const*> const sources{inputs[0].data(), inputs[1].data(), inputs[2].data()};
  std::vector const weights{0.3F, 0.0F, 7.1F};
  check_paths_agree([&](CpuStream stream) {
    std::vector<float> out = noise(4);
    CpuLoops::for_each_pack(
        stream, odd_count,
        FoldSum<sl::dtype_of<In>, DType::float32>{
            {.count = 3, .listed = sources.data()}, out.data(), weights.data(), true});
    return out;
  });
}

TEST_CASE_TEMPLATE("every instruction set measures alike", T, float, sl::bf16, sl::fp16) {
  std::vector<T> values = noise_of<T>(5);
  std::array<double, 3> expected{};
  for (float const value : values) {
    double const size = std::abs(value);
    expected = {expected[0] + size, expected[1] + size * size, std::max(expected[2], size)};
  }
  check_paths_agree([&](CpuStream stream) {
    std::vector<double> found;
    for (sl::Norm const norm : {sl::Norm::l1, sl::Norm::l2, sl::Norm::max}) {
      TaskTable<NormBlocks, sl::Cpu> table;
      table.add({{values.data(), sl::dtype_of<T>}, norm}, odd_count);
      table.upload(stream, sl::Cpu::default_allocator());
      ExactSum sum{};
      CpuLoops::sum_blocks(stream, table.list(), &sum);
      found.push_back(norm == sl::Norm::max
                          ? std::bit_cast<float>(static_cast<std::uint32_t>(sum.largest))
                          : sum.value());
      CHECK(found.back() == doctest::Approx(expected[found.size() - 1]).epsilon(1e-6));
    }
    return found;
  });
}

TEST_CASE("every instruction set updates alike") {
  check_update<sl::rules::AdamW, sl::bf16>({0.999F, 0.9F, 0.1F, 0.99F, 0.01F, 0.03F, 3.1F, 1e-8F});
  check_update<sl::rules::Sgd, sl::fp16>({0.1F, 0.01F, 0.9F, true});
}

TEST_CASE("an update writes the codes of its result, alike on every instruction set") {
  constexpr Index padded = 3 * 1024;  // the loop works in chunks of 1,024
  constexpr Index count = padded - 11;
  for (auto const& [codec, steps] : {std::pair{sl::BlockCodec::int8, 127.F},
                                     {sl::BlockCodec::fp8, 15.F},
                                     {sl::BlockCodec::int4, 7.F}}) {
    check_paths_agree([codec, steps](CpuStream stream) {
      std::vector<float> master(padded);
      std::vector<float> gradient(padded);
      std::vector<float> const values = noise(1);
      for (Index i = 0; i < count; ++i)
        gradient[i] = std::ldexp(values[i % odd_count], -static_cast<int>(i % 17));
      std::vector<std::byte> memory(CodedRuns{nullptr, padded, codec}.run_bytes());
      CodedRuns const runs{memory.data(), padded, codec};
      UpdatePlan<sl::rules::Sgd::Coefficients> const plan{false, 1, {1, 0, 0, false}};
      Task<Update<sl::rules::Sgd>> task{{{{master.data()}}, {gradient.data()}, &plan}, count, 0};
      task.formula.weights.codes = runs[0];
      CpuLoops::for_each_pack_then_block(
          stream, TaskList<Update<sl::rules::Sgd>>{&task, 1, padded / 64, nullptr});
      std::vector<float> decoded(padded);
      CpuLoops::for_each_pack(stream, padded, DecodeSlices{{}, runs, 1, 1, {decoded.data()}});
      Index wrong = 0;  // no value is over 1, so the widest gap between codes is 1 / steps
      for (Index i = 0; i < padded; ++i)
        wrong += std::abs(decoded[i] + gradient[i]) > 0.501 / steps ? 1 : 0;
      CHECK(wrong == 0);
      return decoded;
    });
  }
}

TEST_CASE("no multiply-add is fused") {
  // The product rounds to 1 + 2^-11, so a fused sum would keep 2^-24.
  std::vector<float> const factor(odd_count, 1 + 0x1p-12F);
  void const* const source = factor.data();
  std::vector<float> out(odd_count, -(1 + 0x1p-11F));
  CpuLoops::for_each_pack(CpuStream{}, odd_count,
                          FoldSum<DType::float32, DType::float32>{
                              {.count = 1, .listed = &source}, out.data(), factor.data(), true});
  CHECK(out == std::vector<float>(odd_count, 0));
}

TEST_CASE("non-finite values are told by their bits") {
  std::uint32_t const volatile infinity = 0x7f800000;
  CHECK(!sl::is_finite(std::bit_cast<float>(std::uint32_t{infinity})));
  CHECK(!sl::is_finite(ExactSum::of(std::bit_cast<float>(infinity + 1)).value()));
  CHECK(sl::is_finite(std::bit_cast<float>(infinity - 1)));
}

TEST_CASE("exponentials are accurate, and every instruction set sums them alike") {
  double worst = 0;
  for (int step = 0; step <= 60000; ++step) {
    float const x = static_cast<float>(step) / -1000;
    if (x < -60) continue;
    worst = std::max(worst, std::abs(exponential(ScalarPack{x}).sum() / std::exp(double{x}) - 1));
  }
  CHECK(worst < 3e-7);
  CHECK(exponential(ScalarPack{-61}).sum() == 0);

  std::vector<float> logits = noise(1);
  for (float& logit : logits) logit *= 40;
  check_paths_agree([&](CpuStream stream) {
    std::vector<Exponentials> sums(2);
    CpuLoops::for_each_row(
        stream, 2, SumTiles{{logits.data()}, odd_count, {odd_count, reduced_tile}, sums.data()});
    return sums;
  });
}

TEST_CASE("every instruction set keeps to a sum's tree, and to the sign of a zero") {
  std::vector<std::vector<float>> terms{noise(1), noise(2), noise(3), noise(4)};
  std::vector<float> expected(odd_count);
  for (auto& term : terms) term[7] = std::bit_cast<float>(0x80000000U);
  for (Index i = 0; i < odd_count; ++i) {
    expected[i] =
        ieee::add(ieee::add(terms[0][i], terms[1][i]), ieee::add(terms[2][i], terms[3][i]));
  }
  check_paths_agree([&](CpuStream stream) {
    std::vector<float> out(odd_count);
    TreeSum sum{{out.data()}};
    for (auto const& term : terms) {
      sum.push(term.data());
      for (int size = sum.count; size % 2 == 0; size /= 2) sum.add_last_two();
    }
    CpuLoops::for_each_pack(stream, odd_count, sum);
    CHECK(test::same_bits(out, expected));
    CHECK(std::bit_cast<std::uint32_t>(out[7]) == 0x80000000U);
    return out;
  });
}
