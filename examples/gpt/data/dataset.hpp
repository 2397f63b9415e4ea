#pragma once

#include <shardlib/core/shape.hpp>

#include <filesystem>
#include <span>

#include "gpt/data/token_file.hpp"

namespace gpt {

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
  Dataset(DataOptions const& options, Index positions, int vocabulary, std::uint64_t seed);

  [[nodiscard]] TokenFile const& file() const { return file_; }
  [[nodiscard]] Index training_samples() const { return training_; }
  [[nodiscard]] Index held_out_samples() const { return held_out_; }

  /// The samples at these places in the endless sequence of epochs, copied into `storage`.
  [[nodiscard]] Batch training(sl::Range places, std::span<Token> storage) const;

  /// The same for held-out samples, numbered from 0.
  [[nodiscard]] Batch held_out(sl::Range samples, std::span<Token> storage) const;

 private:
  template <class SampleAt>
  Batch gather(sl::Range places, std::span<Token> storage, SampleAt sample_at) const;

  TokenFile file_;
  Index positions_;
  Index training_;
  Index held_out_;
  bool shuffles_;
  sl::RandomKey key_;
};

}  // namespace gpt
