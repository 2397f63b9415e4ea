#pragma once

#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/core/error.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lm/model/sizes.hpp"

namespace lm {

/// What the flags and the run know of a model. The command line settles it, by calling `make_fresh`
/// or `read`, and it is constant from then on.
class Architecture {
 public:
  /// A size of a fresh model that only this family has. It stays 0 unless the flag is given.
  struct SizeFlag {
    char const* name;
    int* size;
    int limit;
    char const* help;
    /// What someone who gives it beside --init may have meant.
    char const* instead = nullptr;
  };

  /// The rules from the held tensors to stored ones, or null if they are the same.
  using Mapping = std::function<void(sl::Listing&)>;

  virtual ~Architecture() = default;

  /// Such as "GPT-2".
  [[nodiscard]] virtual std::string family() const = 0;
  /// Whether its engine can share a micro-batch between ranks, by tensors and by stages.
  [[nodiscard]] virtual bool splits_tensors() const { return false; }
  virtual std::vector<SizeFlag> size_flags() { return {}; }

  /// @throws sl::UsageError if its own flags do not suit these sizes.
  virtual void make_fresh(Sizes const& sizes) = 0;
  /// Reads a config.json.
  /// @throws sl::FileError if it is unreadable, or asks for what the engine does not compute.
  virtual void read(std::filesystem::path const& file) = 0;
  /// @throws sl::UsageError if it needs a --dropout.
  virtual void require_trainable(bool /*has_dropout_flag*/) const {}
  /// @throws sl::UsageError if its layers cannot be split among so many ranks, or grains.
  virtual void require_divisible(int /*tensor_ranks*/, int /*grains*/) const {}

  [[nodiscard]] virtual Sizes const& sizes() const = 0;
  /// In each block, or 0.
  [[nodiscard]] virtual int experts() const { return 0; }
  [[nodiscard]] virtual Index parameters() const = 0;
  /// This model's, or that of a config.json.
  [[nodiscard]] virtual Arithmetic arithmetic() const = 0;
  [[nodiscard]] virtual Arithmetic arithmetic_in(std::filesystem::path const& file) const = 0;

  /// What neither the model nor the run knows comes from `original`, if any.
  [[nodiscard]] virtual std::string config_json(RunFacts const& run,
                                                std::filesystem::path const& original) const = 0;
  /// What a stored tensor is published as today, or nothing if it is no weight.
  [[nodiscard]] virtual std::optional<std::string> weight_name(std::string const& stored) const = 0;
  /// To the tensors as they are published.
  [[nodiscard]] virtual Mapping mapping() const { return nullptr; }
  /// To the tensors as these files have them, once `weight_name` has renamed them.
  [[nodiscard]] virtual Mapping mapping_to(sl::TensorFiles const& /*files*/) const {
    return mapping();
  }

 protected:
  static void require_whole_heads(Sizes const& fresh, char const* reason) {
    if (fresh.width % fresh.heads == 0) return;
    throw sl::UsageError("--heads ", fresh.heads, " does not divide --width ", fresh.width, reason,
                         ". Make the width a multiple of the heads.");
  }
};

}  // namespace lm
