#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/scale_finder.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/tensor/cast.hpp>

namespace shardlib::detail {

/// Says why a tensor has no scales that we read. Other conventions differ in what a scale covers,
/// and in whether it multiplies or divides.
inline std::string describe_missing_scales(TensorIndex const& index, std::string const& name) {
  std::string const owner = name.substr(0, name.rfind('.') + 1);
  for (std::string const& other : {name + "_scale", owner + "scale", owner + "scale_weight"}) {
    if (find_by_name(index.tensors(), other) != nullptr)
      return concat("its scales ", quote(other), " follow another convention than ", scales_suffix);
  }
  return concat("its scales ", quote(concat(name, scales_suffix)),
                " are not there, though they may be in another file of the model's folder");
}

SHARDLIB_BODY ScaleFinder::Scales ScaleFinder::scales_of(StoredTensor const& codes, DType wanted) {
  auto const refusal = [&](std::string const& cause) {
    return FileError(quote(codes.name), " in ", quote_path(index_->path()), " is stored as ",
                     codes_dtype, ", which cannot be read as ", wanted, ": ", cause,
                     ". To get its bits, read it as uint8.");
  };
  require_within_limits(codes, quote_path(index_->path()));
  StoredTensor const* const scales =
      find_by_name(index_->tensors(), concat(codes.name, scales_suffix));
  if (scales == nullptr) throw refusal(describe_missing_scales(*index_, codes.name));
  if (codes.shape.ndim() < 2)
    throw refusal(concat("it has the shape ", codes.shape, ", and only matrices have tiles"));

  ScalingConfig const& stated = config();
  if (!is_floating(scales->dtype) && scales->format_dtype != "F8_E8M0" &&
      !(scales->format_dtype == "U8" && stated.has_exponent_scales)) {
    throw refusal(concat("its scales ", quote(scales->name), " are ", scales->format_dtype,
                         ", and not floats, F8_E8M0, or U8 under the scale_fmt \"ue8m0\""));
  }
  Shape const tile = stated.tile.value_or(default_tile_);
  Shape const expected = scales_box(Box::whole(codes.shape), tile).sizes;
  if (scales->shape == expected) return {scales, tile};
  throw refusal(concat("its shape ", codes.shape, " in tiles of ", tile, " needs ", expected,
                       " scales, but ", quote(scales->name), " has ", scales->shape,
                       ". State the right tile in ", quote_path(config_path()),
                       ", as quantization_config.weight_block_size"));
}

SHARDLIB_BODY ScalingConfig const& ScaleFinder::config() {
  if (config_) return *config_;
  Path const path = config_path();
  if (!is_present(path)) return config_.emplace();
  std::string const subject = quote_path(path);
  return config_.emplace(parse_scaling_config(read_json_text(File::open(path), subject), subject));
}

SHARDLIB_BODY Path ScaleFinder::config_path() const {
  std::error_code ignored;
  Path const& path = index_->path();
  return (is_directory(path, ignored) ? path : path.parent_path()) / config_name;
}

}  // namespace shardlib::detail
