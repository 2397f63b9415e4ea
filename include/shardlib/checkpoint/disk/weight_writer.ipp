#pragma once

#include <shardlib/checkpoint/disk/weight_writer.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void WeightWriter::write(Window const& window, std::byte const* buffer) {
  WeightPlan::File const& planned = plan_->files[window.file];
  if (!file_) {
    file_ = std::make_unique<PacedFile>(folder_ / planned.name);
    written_ = 0;
    append(planned.prefix.data(), planned.prefix.size());
  }
  for (Window::Part const& part : window.parts) {
    WeightEntry const& entry = planned.entries[part.tensor];
    void const* const values = buffer + part.offset;
    if (entry.form == WeightEntry::Form::values) {
      append(values, bytes_of(part.elements.size(), entry.streamed.dtype));
    } else if (entry.form == WeightEntry::Form::packed_rows) {
      append_packed(entry, part.elements, static_cast<float const*>(values));
    } else {
      append_scaled(entry, part.elements, static_cast<float const*>(values));
    }
  }
  if (!window.ends_file) return;
  file_->sync();
  file_.reset();
}

SHARDLIB_BODY void WeightWriter::append(void const* data, std::size_t bytes) {
  file_->write(written_, data, bytes);
  written_ += bytes;
}

SHARDLIB_BODY void WeightWriter::append_scaled(WeightEntry const& entry, Range elements,
                                               float const* values) {
  Shape const tile = plan_->tile.value_or(Shape{});
  bool const is_codes = entry.form == WeightEntry::Form::codes;
  std::string_view name = entry.header.name;
  if (!is_codes) name.remove_suffix(scales_suffix.size());
  for (Box const& box : boxes_of_part(Box::whole(entry.streamed.shape), elements)) {
    codes_.resize(static_cast<std::size_t>(box.numel()));
    scales_.resize(static_cast<std::size_t>(scales_box(box, tile).numel()));
    quantize_tiles(name, box, tile, values, codes_.data(), scales_.data());
    values += box.numel();
    if (is_codes) {
      append(codes_.data(), codes_.size());
    } else {
      append(scales_.data(), scales_.size() * sizeof(float));
    }
  }
}

SHARDLIB_BODY void WeightWriter::append_packed(WeightEntry const& entry, Range elements,
                                               float const* values) {
  Index const width = entry.streamed.shape[1];
  PackedRow const row{entry.row_format, width};
  // A narrow row grows when it is packed, so batches keep the codes to a byte for each value.
  Index const batch = width * std::max<Index>(elements.size() / std::max(width, row.bytes()), 1);
  for (Index first = 0; first < elements.size(); first += batch) {
    Index const count = std::min(batch, elements.size() - first);
    codes_.resize(static_cast<std::size_t>(count / width * row.bytes()));
    row.pack(entry.header.name, (elements.begin + first) / width,
             {values + first, static_cast<std::size_t>(count)}, codes_.data());
    append(codes_.data(), codes_.size());
  }
}

}  // namespace shardlib::detail
