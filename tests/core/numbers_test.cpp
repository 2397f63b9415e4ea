#include <shardlib/core/exact_sum.hpp>
#include <shardlib/core/random.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "support/checks.hpp"

using sl::detail::ExactSum;

TEST_CASE("Philox gives the answers published with Random123") {
  auto const zeros = sl::detail::philox({0, 0}, 0);
  CHECK(zeros.low == 0xe169c58d'6627e8d5U);
  CHECK(zeros.high == 0x9b00dbd8'bc57ac4cU);
  auto const pi =
      sl::detail::philox({0x85a308d3'243f6a88U, 0x03707344'13198a2eU}, 0x299f31d0'a4093822U);
  CHECK(pi.low == 0x94fdcceb'd16cfe09U);
  CHECK(pi.high == 0x24126ea1'5001e420U);
}

TEST_CASE("random values have the right moments, and keys are independent") {
  sl::RandomKey const key{7, "a"};
  constexpr int count = 200'000;
  double uniform = 0;
  double mean = 0;
  double square = 0;
  double fourth = 0;
  double product = 0;
  for (int i = 0; i < count; ++i) {
    double const x = key.normal(i);
    uniform += key.uniform(i) / double{count};
    mean += x / count;
    square += x * x / count;
    fourth += x * x * x * x / count;
    product += x * key.fork(0).normal(i) / count;
  }
  CHECK(std::abs(uniform - 0.5) < 0.003);
  CHECK(std::abs(mean) < 0.01);
  CHECK(std::abs(square - 1) < 0.015);
  CHECK(std::abs(fourth - 3) < 0.1);
  CHECK(std::abs(product) < 0.01);
  CHECK(key.bits(0) != sl::RandomKey{7, "b"}.bits(0));
  CHECK(key.bits(0) != sl::RandomKey{8, "a"}.bits(0));
  CHECK(key.bits(1) != key.bits((sl::Index{1} << 32) + 1));
}

TEST_CASE("an exact sum holds every float, and loses nothing beside a huge one") {
  for (float const value : {0.0F, std::numeric_limits<float>::denorm_min(), 1e-38F, 0.1F, 3.0F,
                            std::numeric_limits<float>::max()}) {
    CHECK(ExactSum::of(value).value() == value);
  }
  ExactSum sum = ExactSum::of(0x1p40F);
  for (int i = 0; i < 1000; ++i) sum.add(0.25F);
  CHECK(sum.value() == 0x1p40 + 250);
  CHECK(std::isinf((sum + ExactSum::of(std::numeric_limits<float>::infinity())).value()));
  CHECK(std::isnan((sum + ExactSum::of(-std::numeric_limits<float>::quiet_NaN())).value()));
}

TEST_CASE("an exact sum ignores order and grouping") {
  std::mt19937 random{1};
  std::vector<float> terms(999);
  for (float& term : terms) {
    term = std::ldexp(static_cast<float>(random() % 9973), static_cast<int>(random() % 80) - 40);
  }
  ExactSum whole{};
  long double expected = 0;
  for (float const term : terms) {
    whole.add(term);
    expected += term;
  }
  std::ranges::shuffle(terms, random);
  ExactSum parts[3]{};
  for (float const term : terms) {
    ExactSum& part = parts[random() % 3];
    part = part + ExactSum::of(term);
  }
  CHECK((parts[2] + parts[0] + parts[1]).value() == whole.value());
  CHECK(whole.value() == doctest::Approx(static_cast<double>(expected)).epsilon(1e-15));
}
