#pragma once

#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>

#include <optional>

namespace shardlib::detail {

/// Finds the scales of block-scaled tensors, and checks that they fit. It reads the config.json
/// beside the files only when it is first asked, so no other load depends on that file.
class ScaleFinder {
 public:
  struct Scales {
    /// It is of a floating dtype, or else its bytes are E8M0 exponents.
    StoredTensor const* stored;
    Shape tile;
  };

  /// `tile` applies if the config states none. Without either, it is 128 by 128.
  ScaleFinder(TensorIndex const& index, std::optional<Shape> const& tile)
      : index_{&index}, default_tile_{tile.value_or(usual_tile())} {}

  /// @pre The codes are E4M3.
  /// @throws FileError, which names `wanted`, unless they have scales that are understood.
  [[nodiscard]] Scales scales_of(StoredTensor const& codes, DType wanted);

 private:
  [[nodiscard]] ScalingConfig const& config();
  [[nodiscard]] Path config_path() const;

  TensorIndex const* index_;
  Shape default_tile_;
  std::optional<ScalingConfig> config_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/scale_finder.ipp>
#endif
