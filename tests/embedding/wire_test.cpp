#include <shardlib/kernels/code_rows.hpp>
#include <shardlib/tensor/launches.hpp>

#include <cmath>
#include <limits>
#include <random>

#include "support/harness.hpp"

namespace test::wire {
namespace {

using sl::Wire;
using Values = std::vector<float>;

/// What arrives of rows of that width, or of one row.
Values through(Group const& world, sl::RowCodec codec, Values const& values, Index width = 0) {
  if (width == 0) width = std::ssize(values);
  Index const rows = std::ssize(values) / width;
  auto const sent = upload(world, values);
  auto const arrived = upload(world, Values(values.size(), 77));
  sl::Buffer<std::uint8_t, Place> const bytes{rows * sl::detail::encoded_row_bytes(codec, width),
                                              world.stream()};
  sl::detail::Launches<sl::detail::CodeRows, Place> launches;
  for (bool const encodes : {true, false}) {
    float* const plain = (encodes ? sent : arrived).data();
    sl::detail::CodeRows const formula{codec, encodes, plain, bytes.data(), rows, width};
    launches.add(formula, formula.count());
    launches.run(world, world.stream());
  }
  return download(world, arrived);
}

/// E2M1 by a search, in which a tie goes to the even code.
double nearest_fp4(double value) {
  constexpr std::array sizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  double best = 0;
  for (int const code : {2, 4, 6, 1, 3, 5, 7}) {
    if (std::abs(std::abs(value) - sizes[code]) < std::abs(std::abs(value) - best))
      best = sizes[code];
  }
  return std::copysign(best, value);
}

TEST_CASE("codecs round as they are defined, and saturate") {
  once_on_ranks(1, [](Group& world) {
    auto const arrives = [&](sl::RowCodec codec, Values const& row) {
      return through(world, codec, row);
    };
    CHECK(arrives({Wire::fp16}, {1e6, -1e6, 1 + 0x1p-11F}) == Values{65504, -65504, 1});
    CHECK(arrives({Wire::fp16, 1024}, {0x1p-30F, 100}) == Values{0x1p-30F, 65504.0F / 1024});
    CHECK(arrives({Wire::bf16}, {3.4e38F, 1 + 0x3p-8F}) == Values{0x1.fep127F, 1 + 0x1p-6F});
    CHECK(arrives({Wire::fp8}, {5, -0.3F, 0.53125F, 0x3p-18F}) ==
          Values{0.9375F, -0.3125F, 0.5F, 0x1p-16F});
    Values const fitted = arrives({Wire::fp8_rowwise}, {-300, 163});
    CHECK(fitted[0] == -300);
    CHECK(fitted[1] == doctest::Approx(160));
    CHECK(arrives({Wire::int8}, {-1, 254, 99.4F}) == Values{-1, 254, 99});
    CHECK(arrives({Wire::mx4}, {7, -2.5, 0.25, 0.75, 5}) == Values{6, -2, 0, 1, 4});
    CHECK(arrives({Wire::mx4}, {-3.4e38F, 1}) == Values{-0x6p125F, 0});
    CHECK(arrives({Wire::mx4}, {0, 0}) == Values{0, 0});

    Values exact;
    Values near;
    for (int code = 0; code < 0x78; ++code) {
      double const value =
          code < 8 ? std::ldexp(code, -17) : std::ldexp(8 + code % 8, code / 8 - 18);
      exact.push_back(static_cast<float>(value));
      near.push_back(static_cast<float>(value * 1.002));
    }
    CHECK(arrives({Wire::fp8}, near) == exact);
  });
}

TEST_CASE("each 32 values of a row have scales of their own, at any width") {
  once_on_ranks(1, [](Group& world) {
    std::mt19937 random{3};
    for (Index const width : {1, 4, 7, 32, 33, 68, 83}) {
      CAPTURE(width);
      Values values;
      Values in_mx4;
      Values steps;
      for (Index row = 0; row < 9; ++row) {
        for (Index first = 0; first < width; first += 32) {
          // Few bits make many ties.
          Values group(std::min<Index>(32, width - first));
          int const exponent = static_cast<int>(random() % 160) - 80;
          for (float& value : group)
            value = std::ldexp(static_cast<float>(random() % 113) - 56, exponent - int(row % 3));
          auto const [low, high] = std::ranges::minmax(group);
          double scale = 0x1p-126;
          while (std::max(-low, high) > 7 * scale) scale *= 2;
          for (float const value : group) {
            values.push_back(value);
            in_mx4.push_back(static_cast<float>(nearest_fp4(value / scale) * scale));
            steps.push_back((high - low) / 255);
          }
        }
      }
      CHECK(same_bits(through(world, {Wire::mx4}, values, width), in_mx4));
      int misses = 0;
      for (std::size_t i = 0; float const value : through(world, {Wire::int8}, values, width)) {
        misses += std::abs(value - values[i]) > 0.501 * steps[i] ? 1 : 0;
        ++i;
      }
      CHECK(misses == 0);
    }
  });
}

TEST_CASE("no codec hides a value that is not finite, or spreads it to the next row") {
  once_on_ranks(1, [](Group& world) {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    constexpr float nan = std::numeric_limits<float>::quiet_NaN();
    for (std::size_t wire = 1; wire < sl::detail::wire_names.size(); ++wire) {
      CAPTURE(wire);
      for (Index const width : {35, 36}) {
        for (Index const at : {5, 34}) {
          for (float const bad : {infinity, -infinity, nan, -nan}) {
            Values rows(2 * width, 0.5F);
            rows[at] = bad;
            rows = through(world, {static_cast<Wire>(wire)}, rows, width);
            CHECK(!sl::is_finite(rows[at]));
            CHECK(std::count(rows.begin() + width, rows.end(), 0.5F) == width);
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace test::wire
