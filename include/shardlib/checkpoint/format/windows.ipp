#pragma once

#include <shardlib/checkpoint/format/windows.hpp>

#include <algorithm>

namespace shardlib::detail {

/// The last place where a tensor may be cut, up to `element`.
inline Index cut_before(StreamedTensor const& tensor, Index element) {
  return element - element % tensor.period % tensor.grain;
}

/// The place where a tensor may be cut that follows the one at `element`.
inline Index cut_after(StreamedTensor const& tensor, Index element) {
  return element + std::min(tensor.grain, tensor.period - element % tensor.period);
}

SHARDLIB_BODY Window WindowCutter::next() {
  // A part takes about a kilobyte to plan, which would dwarf a window of scalars.
  constexpr std::size_t most_parts = 256;
  Window window{file_};
  for (StreamedFile const& file = files_[file_]; tensor_ < file.size(); ++tensor_, element_ = 0) {
    StreamedTensor const& tensor = file[tensor_];
    Index const count = tensor.shape.numel();
    if (count == 0) continue;
    if (window.parts.size() == most_parts) return window;
    std::size_t const offset = round_up<std::size_t>(window.bytes, size_of(tensor.dtype));
    std::size_t const room = (bytes_ - std::min(bytes_, offset)) / size_of(tensor.dtype);
    Index end = room >= static_cast<std::size_t>(count - element_)
                    ? count
                    : cut_before(tensor, element_ + static_cast<Index>(room));
    if (end == element_ && !window.parts.empty()) return window;
    if (end == element_) end = std::min(cut_after(tensor, element_), count);
    window.parts.push_back({tensor_, {element_, end}, offset});
    window.bytes = offset + bytes_of(end - element_, tensor.dtype);
    element_ = end;
    if (end < count) return window;
  }
  window.ends_file = true;
  tensor_ = 0;
  ++file_;
  return window;
}

SHARDLIB_BODY std::size_t WindowCutter::most_bytes() const {
  std::size_t most = 0;
  for (WindowCutter rest = *this; !rest.is_done();) most = std::max(most, rest.next().bytes);
  return most;
}

}  // namespace shardlib::detail
