#pragma once

#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/core/dtype.hpp>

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
  };

  virtual ~Architecture() = default;

  /// Such as "GPT-2".
  [[nodiscard]] virtual std::string family() const = 0;
  /// Whether its engine can share a micro-batch between ranks.
  [[nodiscard]] virtual bool splits_tensors() const { return false; }
  virtual std::vector<SizeFlag> size_flags() { return {}; }

  /// @throws sl::UsageError if its own flags do not suit these sizes.
  virtual void make_fresh(Sizes const& sizes) = 0;
  /// Reads a config.json.
  /// @throws sl::FileError if it is unreadable, or asks for what the engine does not compute.
  virtual void read(std::filesystem::path const& file) = 0;
  /// @throws sl::UsageError if it cannot be trained on so many, or needs a --dropout.
  virtual void require_trainable(int /*tensor_ranks*/, bool /*has_dropout_flag*/) const {}

  [[nodiscard]] virtual Sizes const& sizes() const = 0;
  [[nodiscard]] virtual Index parameters() const = 0;
  /// The settings that no tensor's shape shows, but for the heads: this model's, or those of a
  /// config.json.
  [[nodiscard]] virtual std::string arithmetic() const = 0;
  [[nodiscard]] virtual std::string arithmetic_in(std::filesystem::path const& file) const = 0;

  /// The config.json for weights of that dtype. What the model does not know comes from
  /// `original`, if any.
  [[nodiscard]] virtual std::string config_json(double dropout, sl::DType dtype,
                                                std::filesystem::path const& original) const = 0;
  /// What transformers calls a stored tensor today, or nothing if it is no weight.
  [[nodiscard]] virtual std::optional<std::string> weight_name(std::string const& stored) const = 0;
  /// The rules from the held tensors to transformers', or null if they are the same.
  [[nodiscard]] virtual std::function<void(sl::Listing&)> mapping() const { return nullptr; }
};

}  // namespace lm
