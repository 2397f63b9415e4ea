#pragma once

#include <shardlib/parallel/redistribute.hpp>

#include <span>

#include "llama/model/activations.hpp"
#include "lm/engine/device.hpp"

namespace lm::llama {

/// All that joins the ranks that share a micro-batch.
///
/// Each has its grains of every matrix. A branch takes in every row, and each grain gives out an
/// addend of every row. Between branches a rank works on its own rows: all of them, or under
/// sequence parallelism a share. So both passes call `sum_into_own_rows` after a branch, and
/// `gather_rows` before one.
template <class Place>
class TensorLine {
 public:
  /// Collective. The sizes must outlive it.
  TensorLine(sl::Group<Place> const& ranks, Config const& config, Extents const& sizes,
             PassShape const& shape, sl::StreamRef<Place> stream)
      : sizes_{sizes},
        has_grains_{shape.grains > 0},
        stream_{stream},
        addends_{ranks.template allocate<float>(sizes.addend_values)},
        redistribute_{ranks, shape.grains} {
    redistribute_.reserve(redistribution_bytes(config, sizes, shape));
  }

  /// For the micro-batch whose pass begins.
  void set_rows(Index rows) { rows_ = rows; }

  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] sl::Range own_rows() const { return sizes_.token_grains.share(rows_); }
  [[nodiscard]] bool splits_rows() const {
    return sizes_.residual_layout != sl::layout::replicated;
  }

  auto all_rows(auto* data) const { return array(data, rows_ * sizes_.width); }
  auto* own_part(auto* all) const { return all + own_rows().begin * sizes_.width; }

  /// Where the rank's k-th grain leaves its addend.
  [[nodiscard]] float* addend(int k) { return addends_.data() + k * sizes_.addend_pitch; }
  /// So many rows of each.
  [[nodiscard]] auto addends(Index rows) {
    return [this, rows](int k) { return array(addend(k), rows * sizes_.width); };
  }

  /// Sums the addends into the first, and returns this rank's rows.
  float* sum_into_own_rows() {
    float* const own = own_part(addend(0));
    redistribute_(addends(rows_), array(own, own_rows().size() * sizes_.width),
                  {{rows_, sizes_.width}, sl::layout::partial, sizes_.residual_layout}, stream_);
    return own;
  }

  /// Sums so many rows of the addends, and gives every rank all of them.
  template <class U>
  void sum_rows(Index rows, U* sums) {
    redistribute_(addends(rows), array(sums, rows * sizes_.width),
                  {{rows, sizes_.width}, sl::layout::partial, sl::layout::replicated}, stream_);
  }

  /// Fills in the other ranks' rows.
  template <class U>
  void gather_rows(U* all) {
    if (!splits_rows()) return;
    redistribute_(array(own_part(all), own_rows().size() * sizes_.width), all_rows(all),
                  {{rows_, sizes_.width}, sl::layout::split(0), sl::layout::replicated}, stream_);
  }

  /// Fills in the other ranks' part of one token's logits.
  void gather_words(float* all) {
    Index const words = sizes_.vocabulary.size;
    sl::Range const own = redistribute_.grains().share(words);
    redistribute_(array(all + own.begin, own.size()), array(all, words),
                  {{words}, sl::layout::split(0), sl::layout::replicated}, stream_);
  }

  /// Writes a replicated weight's gradient from the grains' addends, of which other ranks may have
  /// some. Without grains the weight then has a `PartialGradient`, and shardlib adds theirs.
  template <class U>
  void sum_gradient(std::span<float* const> addends, bool others_have_some,
                    sl::TensorView<U> const& gradient) {
    auto const of_grain = [&](int k) { return array(addends[k], gradient.size()); };
    if (!has_grains_ || !others_have_some)
      return redistribute_.sum_locally(of_grain, gradient, stream_);
    redistribute_(of_grain, gradient,
                  {gradient.shape(), sl::layout::partial, sl::layout::replicated}, stream_);
  }

 private:
  Extents const& sizes_;
  bool has_grains_;
  sl::StreamRef<Place> stream_;
  /// The group's own memory, which it sums without a copy.
  sl::Buffer<float, Place> addends_;
  sl::Redistributor<Place> redistribute_;
  Index rows_ = 0;
};

}  // namespace lm::llama
