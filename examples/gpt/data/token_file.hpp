#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "gpt/engine/batch.hpp"

namespace gpt {

enum class TokenFormat : std::uint8_t {
  /// Each byte is a token.
  text,
  /// Little-endian uint16 ids, bare or after llm.c's header.
  ids,
};

/// A file of tokens. It is mapped, so ranks share one copy and it may be larger than memory.
class TokenFile {
 public:
  /// @throws sl::FileError if it is unreadable, empty or cut.
  TokenFile(std::filesystem::path const& path, TokenFormat format);

  /// The path, as plain text.
  [[nodiscard]] std::string const& name() const { return name_; }
  [[nodiscard]] std::span<std::uint8_t const> bytes() const { return bytes_; }
  [[nodiscard]] Index size() const { return std::ssize(bytes_) / (is_text_ ? 1 : 2); }

  Token operator[](Index i) const {
    return is_text_ ? bytes_[i] : bytes_[2 * i] | bytes_[2 * i + 1] << 8;
  }

  /// @throws sl::FileError with the first token that is not.
  void require_in_vocabulary(int vocabulary) const;

 private:
  void map(std::filesystem::path const& path);
  /// Returns whether there was one.
  bool skip_header();
  /// Bare ids have no mark, so only their values can show that they are something else.
  void require_16_bit_ids() const;

  std::string name_;
  bool is_text_;
  std::shared_ptr<void> mapping_;
  std::span<std::uint8_t const> bytes_;
};

}  // namespace gpt
