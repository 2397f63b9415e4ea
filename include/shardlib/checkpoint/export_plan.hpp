#pragma once

#include <shardlib/checkpoint/held_tensors.hpp>
#include <shardlib/checkpoint/safetensors_writer.hpp>
#include <shardlib/comm/host_channel.hpp>
#include <shardlib/tensor/shard_io.hpp>

#include <array>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Every rank gives the same options.
struct ExportOptions {
  /// From the model's name to the file's.
  Rename rename{};
  /// Small files to write beside the weights, such as config.json, by name and content.
  std::map<std::string, std::string> files{};
  /// The floating dtype that floating tensors are written in. By default each keeps its own.
  std::optional<DType> dtype{};
  /// Whether a tied tensor is written under all its names. transformers expects only the first.
  bool aliases = false;
  /// The most that one copy or one write moves.
  std::size_t staging_bytes = detail::default_staging_bytes;
};

namespace detail {

/// Says where in the file each tensor of a source goes. It does not depend on the sharding.
class ExportPlan {
 public:
  struct Entry {
    /// With its primary shards only.
    HeldTensor held;
    /// In the file.
    std::vector<std::string> names;
  };

  ExportPlan() = default;

  ExportPlan(std::span<Shard const> shards, ExportOptions const& options) {
    if (options.dtype && !is_floating(*options.dtype)) {
      throw UsageError("cannot export as ", *options.dtype,
                       ". Use float32, bfloat16, float16 or float64.");
    }
    SafetensorsHeader header{.tensors = {}, .metadata = {{"format", "pt"}}};
    for (HeldTensor& held : held_tensors(shards)) {
      std::vector<std::string> names = names_in_file(held, options);
      if (names.empty()) continue;
      DType const dtype = is_floating(held.dtype) ? options.dtype.value_or(held.dtype) : held.dtype;
      for (auto const& name : names)
        header.tensors.push_back(to_store(name, held.info->shape, dtype));
      std::erase_if(held.shards, [](Shard const& shard) { return !shard.primary; });
      entries_.push_back({std::move(held), std::move(names)});
    }
    layout_ = lay_out(std::move(header));
  }

  [[nodiscard]] std::span<Entry const> entries() const { return entries_; }
  [[nodiscard]] SafetensorsLayout const& layout() const { return layout_; }

  /// Writes elements that are in the dtype of the source's tensor.
  void write(File const& file, Entry const& entry, Range range, void const* values,
             std::size_t staging_bytes) const {
    for (std::string const& name : entry.names) {
      write_elements(file, stored(name), range, entry.held.dtype, values, staging_bytes);
    }
  }

  /// What ranks must agree on, a line for each name in the file.
  [[nodiscard]] std::string description() const {
    std::string text;
    for (Entry const& entry : entries_) {
      for (std::string const& name : entry.names) {
        text += concat(entry.held, " as ", quote(name), ' ', stored(name).format_dtype, '\n');
      }
    }
    return text;
  }

  /// Collective. Elements that no rank writes would read as zeros.
  void require_covered(HostChannel const& host) const {
    constexpr std::size_t batch = 128;
    for (std::size_t first = 0; first < entries_.size(); first += batch) {
      auto const some = entries().subspan(first, std::min(batch, entries_.size() - first));
      std::array<Index, batch> own{};
      for (std::size_t i = 0; i < some.size(); ++i) {
        for (Shard const& shard : some[i].held.shards) own[i] += shard.part.size();
      }
      auto const all = host.all_gather("the sizes of the exported shards", own);
      for (std::size_t i = 0; i < some.size(); ++i) {
        Index covered = 0;
        for (auto const& counts : all) covered += counts[i];
        require_covered(*some[i].held.info, covered);
      }
    }
  }

 private:
  static std::vector<std::string> names_in_file(HeldTensor const& held,
                                                ExportOptions const& options) {
    std::vector<std::string> names;
    for (std::string const& name : held.names()) {
      if (auto in_file = renamed(options.rename, name)) names.push_back(std::move(*in_file));
      if (!names.empty() && !options.aliases) break;
    }
    return names;
  }

  static void require_covered(TensorInfo const& tensor, Index covered) {
    if (covered == tensor.shape.numel()) return;
    throw ShapeError("the primary shards of ", quote(tensor.name), " hold ", covered,
                     " elements, but ", tensor.shape, " has ", tensor.shape.numel(),
                     ". Export on the group that holds all of it, with each element "
                     "primary on one rank.");
  }

  [[nodiscard]] StoredTensor const& stored(std::string const& name) const {
    return *std::ranges::lower_bound(layout_.tensors, name, {}, &StoredTensor::name);
  }

  std::vector<Entry> entries_;
  SafetensorsLayout layout_;
};

}  // namespace detail
}  // namespace shardlib
