#include <shardlib/kernels/row_update.hpp>
#include <shardlib/optim/row_rules.hpp>

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "kernels/instruction_sets.hpp"

// Wide instruction sets hold a whole row in registers. The scalar path never does.

namespace {

using namespace sl::detail;
using namespace test::simd;

/// From one pack to the most that registers hold, and one width that they do not.
constexpr std::array held_widths{8, 16, 24, 32, 64, 128};

/// Sums of up to three of `source_rows`. Most have one term, which others share or nearly share.
struct SomeSums {
  static constexpr Index source_rows = 4096 + 9;

  explicit SomeSums(Index segments) {
    std::mt19937 random{7};
    for (Index segment = 0; segment < segments; ++segment) {
      for (Index left = random() % 4 == 0 ? segment % 4 : 1; left > 0; --left) {
        auto const low = static_cast<Index>(random() % 9);
        ids.push_back(random() % 2 == 0 ? low : low + 4096);
        weights.push_back(random() % 3 == 0 ? 0.3F : -1.7F);
      }
      starts.push_back(std::ssize(ids));
    }
  }

  /// The rows overlap, so that few values make many.
  template <class T>
  [[nodiscard]] sl::RowSums of(std::vector<T> const& source, Index width) const {
    return {source.data(), sl::dtype_of<T>, width,          1,
            starts.data(), ids.data(),      weights.data(), std::ssize(ids)};
  }

  std::vector<Index> starts{0};
  std::vector<Index> ids;
  std::vector<float> weights;
};

template <class T>
void check_row_sums() {
  constexpr Index segments = 300;
  SomeSums const sums{segments};
  std::vector const source = noise_of<T>(1, 2 * SomeSums::source_rows);
  for (Index const width : held_widths) {
    CAPTURE(width);
    check_paths_agree([&](CpuStream stream) {
      std::vector<float> out(segments * (width + 1), 1);
      CpuLoops::for_each_row(stream, segments,
                             WriteRowSums{sums.of(source, width), out.data(), width + 1});
      return out;
    });
  }
}

/// With `term_sums`, it is a block of a table's columns.
template <class Rule>
void check_row_update(Rule const& rule, float const* term_sums = nullptr) {
  constexpr Index count = 150;
  SomeSums const sums{count};
  std::vector const source = noise(1, 2 * SomeSums::source_rows);
  std::vector<Index> rows;
  std::vector<Index> places;
  for (Index i = 0; i < count; ++i) {
    rows.push_back(i + 1 < count ? 3 * i : sl::no_row);
    places.push_back(i * 7 % count);
  }
  UpdatePlan<typename Rule::Coefficients> const plan{
      false, 0.37F, rule.coefficients({.lr = 0.1, .weight_decay = 0.2, .update = 3})};
  for (Index const width : held_widths) {
    CAPTURE(width);
    check_paths_agree([&](CpuStream stream) {
      std::vector<float> all = noise(2, 3 * count * width);
      for (Index i = count * width; i < std::ssize(all); ++i) all[i] = std::abs(all[i]);
      TouchedRows<Rule> touched{sums.of(source, width), rows.data(), places.data(),       count,
                                {all.data()},           {},          &all[count * width], &plan};
      for (int k = 0; k < state_count<Rule>; ++k) touched.state[k] = &all[(k + 1) * count * width];
      CpuLoops::for_each_row(stream, count,
                             UpdateRows<Rule>{touched, term_sums, width, 0, 0, {0, "rounding"}});
      return all;
    });
  }
}

}  // namespace

TEST_CASE("rows that registers hold are summed and updated like any others") {
  check_row_sums<float>();
  check_row_sums<sl::bf16>();
  check_row_sums<sl::fp16>();
  sl::rows::RowwiseAdagrad const adagrad{.decay = sl::rows::Decay::l2};
  check_row_update(adagrad);
  check_row_update(adagrad, std::vector(odd_count, 2.5F).data());
  check_row_update(sl::rows::Adam{});
}

TEST_CASE("rows that registers hold are measured like any others, however many they are") {
  std::vector const source = noise(1, 2 * SomeSums::source_rows);
  // With so many, a thread remembers more than the last term's measure.
  for (Index const count : {300, 17'000}) {
    SomeSums const sums{count};
    for (Index const width : held_widths) {
      CAPTURE(width);
      check_paths_agree([&](CpuStream stream) {
        std::vector<float> out(count, -1);
        CpuLoops::for_each_row(stream, count,
                               MeasureRows{sums.of(source, width), sl::Norm::l2, out.data()});
        return out;
      });
    }
  }
}
