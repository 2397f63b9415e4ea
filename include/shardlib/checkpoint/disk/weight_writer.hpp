#pragma once

#include <shardlib/checkpoint/format/weight_plan.hpp>
#include <shardlib/storage/file.hpp>

#include <memory>
#include <vector>

namespace shardlib::detail {

/// Creates weight files, writes each front to back, and flushes it. It never seeks, so a mount that
/// can only append will do.
class WeightWriter {
 public:
  /// The plan must outlive it.
  WeightWriter(WeightPlan const& plan, Path folder) : plan_{&plan}, folder_{std::move(folder)} {}

  /// @pre Windows come as a `WindowCutter` cuts the plan's streamed files.
  void write(Window const& window, std::byte const* buffer);

 private:
  void append(void const* data, std::size_t bytes);
  void append_scaled(WeightEntry const& entry, Range elements, float const* values);
  void append_packed(WeightEntry const& entry, Range elements, float const* values);

  WeightPlan const* plan_;
  Path folder_;
  std::unique_ptr<PacedFile> file_;
  std::uint64_t written_ = 0;
  std::vector<std::uint8_t> codes_;
  std::vector<float> scales_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/weight_writer.ipp>
#endif
