#include <shardlib/core/error.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "gpt/data/token_file.hpp"

namespace gpt {
namespace {

// llm.c's header is 256 little-endian int32: a magic number, a version and the count of tokens.
constexpr Index header_bytes = 1024;
constexpr Index gpt2_magic = 20240520;
constexpr Index llama_magic = 20240801;
constexpr Index numpy_magic = 0x4d554e93;

Index header_word(std::span<std::uint8_t const> bytes, Index word) {
  if (std::ssize(bytes) < 4 * (word + 1)) return 0;
  Index value = 0;
  for (Index i = 3; i >= 0; --i) value = value << 8 | bytes[4 * word + i];
  return value;
}

[[noreturn]] void cannot_read(std::string const& name, std::string const& reason) {
  throw sl::FileError("cannot read '", name, "': ", reason, ". Give a file of training data.");
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path const& path, TokenFormat format)
    : name_{sl::printable(path.native())}, is_text_{format == TokenFormat::text} {
  map(path);
  if (is_text_) return;
  bool const has_header = skip_header();
  if (!has_header) require_16_bit_ids();
  if (bytes_.size() % 2 == 0) return;
  throw sl::FileError("'", name_, "' has an odd number of bytes, so it is not whole uint16 ids. ",
                      "Tokenise it again, or use --text for plain text.");
}

void TokenFile::map(std::filesystem::path const& path) {
  std::error_code error;
  bool const is_file = std::filesystem::is_regular_file(path, error);
  if (!is_file) cannot_read(name_, error ? error.message() : "it is not a regular file");
  std::size_t const size = std::filesystem::file_size(path, error);
  if (error || size == 0) cannot_read(name_, error ? error.message() : "it is empty");

  int const file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* const data = file < 0 ? MAP_FAILED : ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  error.assign(errno, std::generic_category());
  if (file >= 0) ::close(file);
  if (data == MAP_FAILED) cannot_read(name_, error.message());
  mapping_ = {data, [size](void* start) { ::munmap(start, size); }};
  bytes_ = {static_cast<std::uint8_t const*>(data), size};
}

void TokenFile::require_16_bit_ids() const {
  std::span<std::uint8_t const> const start =
      bytes_.first(std::min<std::size_t>(bytes_.size(), 1 << 20));
  // Every tokenizer's commonest ids are small, so real ids have bytes that text has not.
  if (start.size() >= 256 && std::ranges::min(start) >= '\t') {
    throw sl::FileError("'", name_,
                        "' looks like plain text, not uint16 ids. Use --text, or tokenise it.");
  }
  std::array<Token, 4> largest{};
  int low_bytes = 0;
  for (Index i = 0; i < std::ssize(start) / 2; ++i) {
    // A label of -100 has all the bits of its upper half set.
    if ((*this)[i] != 0xffff) largest[i % 4] = std::max(largest[i % 4], (*this)[i]);
    if (i % 2 == 0) low_bytes |= start[2 * i];
  }
  if (start.size() >= 256 && low_bytes == 0 && std::max(largest[1], largest[3]) >= 0x3f80) {
    throw sl::FileError(
        "'", name_,
        "' looks like floating-point numbers, not uint16 ids. Write it with astype('<u2').tofile.");
  }
  // The upper half of a wider id is zero, or nearly so for the largest vocabularies.
  Token const upper = std::max(largest[1], largest[3]);
  if (bytes_.size() % 4 != 0 || start.size() < 32 ||
      upper > (std::min(largest[0], largest[2]) > 255 ? 7 : 0) || largest[0] == 0)
    return;
  throw sl::FileError("'", name_, "' looks like ", largest[2] == 0 ? 64 : 32,
                      "-bit ids, since every other uint16 in it is empty. ",
                      "Write it with astype('<u2').tofile, or with llm.c's header if it is right.");
}

bool TokenFile::skip_header() {
  if (header_word(bytes_, 0) == numpy_magic) {
    throw sl::FileError("'", name_,
                        "' is a .npy file. Write it with astype('<u2').tofile instead.");
  }
  Index const magic = header_word(bytes_, 0);
  if (magic != gpt2_magic && magic != llama_magic) return false;
  if (magic != gpt2_magic || header_word(bytes_, 1) != 1) {
    throw sl::FileError("'", name_, "' has an llm.c header, but not version 1 of the one for ",
                        "uint16 ids. Tokenise the text again for GPT-2.");
  }
  Index const expected = header_bytes + 2 * header_word(bytes_, 2);
  if (std::ssize(bytes_) != expected) {
    throw sl::FileError("'", name_, "' has ", bytes_.size(), " bytes, but its header promises ",
                        expected, ". Copy or tokenise it again.");
  }
  bytes_ = bytes_.subspan(header_bytes);
  return true;
}

void TokenFile::require_in_vocabulary(int vocabulary) const {
  if (vocabulary >= (is_text_ ? 1 << 8 : 1 << 16)) return;
  for (Index i = 0; i < size(); ++i) {
    if ((*this)[i] < vocabulary) continue;
    std::string const token =
        "token " + std::to_string((*this)[i]) + " at position " + std::to_string(i);
    throw sl::FileError(token, " of '", name_, "' is outside the vocabulary of ", vocabulary,
                        ". Use the model's own tokenizer, or a larger --vocab for a fresh model.");
  }
}

}  // namespace gpt
