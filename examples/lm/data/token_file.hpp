#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "lm/engine/batch.hpp"

namespace lm {

enum class TokenFormat : std::uint8_t {
  /// Each byte is a token.
  text,
  /// Little-endian uint16 or uint32 ids, bare or after llm.c's header.
  ids,
};

/// A file of tokens. It is mapped, so ranks share one copy and it may be larger than memory.
class TokenFile {
 public:
  /// @throws sl::FileError if it is unreadable, empty or cut.
  TokenFile(std::filesystem::path const& path, TokenFormat format, int vocabulary);

  /// The path, as plain text.
  [[nodiscard]] std::string const& name() const { return name_; }
  [[nodiscard]] std::span<std::uint8_t const> bytes() const { return bytes_; }
  [[nodiscard]] Index token_bytes() const { return token_bytes_; }
  [[nodiscard]] Index size() const { return std::ssize(bytes_) / token_bytes_; }

  /// @pre It is in the vocabulary.
  Token operator[](Index i) const { return static_cast<Token>(id(i)); }

  /// @throws sl::FileError with the first token that is not.
  void require_in_vocabulary(int vocabulary) const;

 private:
  void map(std::filesystem::path const& path);
  /// Returns whether there was one.
  bool skip_header();
  /// Bare ids have no mark, so only their values can show how wide they are, or that they are
  /// something else.
  [[nodiscard]] Index bytes_of_bare_ids(int vocabulary) const;
  [[nodiscard]] Index id(Index i) const;

  std::string name_;
  Index token_bytes_ = 1;
  std::shared_ptr<void> mapping_;
  std::span<std::uint8_t const> bytes_;
};

}  // namespace lm
