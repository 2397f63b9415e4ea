#pragma once

#include <shardlib/core/shape.hpp>

#include <filesystem>
#include <span>

#include "lm/data/token_file.hpp"

namespace lm {

struct DataOptions {
  std::filesystem::path path{};
  TokenFormat format = TokenFormat::text;
  double held_out_fraction = 0.1;
  bool shuffles = true;
};

/// Cuts a file into samples. Sample i is tokens i * positions to (i + 1) * positions, both
/// included. The last samples are held out. It has no state, so any rank can read any step's data.
class Dataset {
 public:
  /// @throws sl::FileError if the file is too short, or has a token outside the vocabulary.
  Dataset(DataOptions const& options, Index positions, int vocabulary);

  [[nodiscard]] TokenFile const& file() const { return file_; }
  [[nodiscard]] Index training_samples() const { return training_; }
  [[nodiscard]] Index held_out_samples() const { return held_out_; }

  /// These samples, counted from `first`, copied into `storage`.
  [[nodiscard]] Batch read(std::span<Index const> samples, Index first,
                           std::span<Token> storage) const;

 private:
  TokenFile file_;
  Index positions_;
  Index training_;
  Index held_out_;
};

}  // namespace lm
