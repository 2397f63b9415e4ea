#include <shardlib/core/error.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "lm/data/token_file.hpp"

namespace lm {
namespace {

// llm.c's header is 256 little-endian int32: a magic number, a version and the count of tokens.
constexpr Index header_bytes = 1024;
constexpr Index gpt2_magic = 20240520;
constexpr Index llama_magic = 20240801;
constexpr Index numpy_magic = 0x4d554e93;

/// One of the little-endian numbers of that size, or 0 past their end.
Index number_at(std::span<std::uint8_t const> bytes, Index size, Index place) {
  if (std::ssize(bytes) < size * (place + 1)) return 0;
  Index value = 0;
  for (Index i = size - 1; i >= 0; --i) value = value << 8 | bytes[size * place + i];
  return value;
}

Index header_word(std::span<std::uint8_t const> bytes, Index word) {
  return number_at(bytes, 4, word);
}

bool are_32_bit_ids(std::span<std::uint8_t const> bytes, int vocabulary) {
  for (Index i = 0; i < std::ssize(bytes) / 4; ++i) {
    if (number_at(bytes, 4, i) >= vocabulary) return false;
  }
  return true;
}

/// Whether large uint16 are common at even places and rare at odd ones, as they are in 32-bit ids
/// of any vocabulary, even if some are damaged. In 16-bit ids, the two are alike.
bool has_small_upper_halves(std::span<std::uint8_t const> bytes) {
  Index const pairs = std::ssize(bytes) / 4;
  return std::ranges::any_of(std::array{0, 15, 255}, [&](int small) {
    std::array<Index, 2> large{};
    for (Index i = 0; i < 2 * pairs; ++i) large[i % 2] += number_at(bytes, 2, i) > small ? 1 : 0;
    return large[0] >= std::max<Index>(pairs / 4, 24) && 8 * large[1] < large[0];
  });
}

[[noreturn]] void cannot_read(std::string const& name, std::string const& reason) {
  throw sl::FileError("cannot read '", name, "': ", reason, ". Give a file of training data.");
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path const& path, TokenFormat format, int vocabulary)
    : name_{sl::printable(path.native())} {
  map(path);
  if (format == TokenFormat::text || skip_header()) return;
  token_bytes_ = bytes_of_bare_ids(vocabulary);
  if (std::ssize(bytes_) % token_bytes_ == 0) return;
  if (token_bytes_ == 4) {
    throw sl::FileError("'", name_, "' looks like 32-bit ids, but its ", bytes_.size(),
                        " bytes end within one. Copy or tokenise it again, or write it with "
                        "llm.c's header if it is right.");
  }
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

Index TokenFile::id(Index i) const { return number_at(bytes_, token_bytes_, i); }

Index TokenFile::bytes_of_bare_ids(int vocabulary) const {
  std::span<std::uint8_t const> const start =
      bytes_.first(std::min<std::size_t>(bytes_.size(), 1 << 20));
  // Every tokenizer's commonest ids are small, so real ids have bytes that text has not.
  if (start.size() >= 256 && std::ranges::min(start) >= '\t') {
    throw sl::FileError("'", name_,
                        "' looks like plain text, not uint16 ids. Use --text, or tokenise it.");
  }
  std::array<Index, 4> largest{};
  int low_bytes = 0;
  for (Index i = 0; i < std::ssize(start) / 2; ++i) {
    Index const half = number_at(start, 2, i);
    // A label of -100 has all the bits of its upper half set.
    if (half != 0xffff) largest[i % 4] = std::max(largest[i % 4], half);
    if (i % 2 == 0) low_bytes |= start[2 * i];
  }
  if (start.size() >= 256 && low_bytes == 0 && std::max(largest[1], largest[3]) >= 0x3f80) {
    throw sl::FileError(
        "'", name_,
        "' looks like floating-point numbers, not uint16 ids. Write it with astype('<u2').tofile.");
  }
  // The upper half of a wider id is zero, or nearly so for the largest vocabularies.
  Index const upper = std::max(largest[1], largest[3]);
  bool const can_tell = start.size() >= 32 && largest[0] != 0;
  bool const looks_wider = can_tell && upper <= (std::min(largest[0], largest[2]) > 255 ? 7 : 0);
  if (can_tell && largest[2] == 0 && largest[3] == 0) {
    throw sl::FileError(
        "'", name_,
        "' looks like 64-bit ids. Write it with astype('<u2').tofile, "
        "or '<u4' for a vocabulary above 65536, or with llm.c's header if it is right.");
  }
  if (vocabulary > 1 << 16)
    return looks_wider || has_small_upper_halves(start) || are_32_bit_ids(start, vocabulary) ? 4
                                                                                             : 2;
  if (!looks_wider) return 2;
  throw sl::FileError("'", name_,
                      "' looks like 32-bit ids, since every other uint16 in it is empty, "
                      "but a vocabulary of ",
                      vocabulary, " needs only 16. ",
                      "Write it with astype('<u2').tofile, or with llm.c's header if it is right.");
}

bool TokenFile::skip_header() {
  if (header_word(bytes_, 0) == numpy_magic) {
    throw sl::FileError("'", name_,
                        "' is a .npy file. Write it with astype('<u2').tofile instead.");
  }
  Index const magic = header_word(bytes_, 0);
  if (magic != gpt2_magic && magic != llama_magic) return false;
  token_bytes_ = magic == gpt2_magic ? 2 : 4;
  if (int const version = magic == gpt2_magic ? 1 : 7; header_word(bytes_, 1) != version) {
    throw sl::FileError("'", name_, "' has an llm.c header, but not version ", version,
                        " of the one for uint", 8 * token_bytes_, " ids. Tokenise the text again.");
  }
  Index const expected = header_bytes + token_bytes_ * header_word(bytes_, 2);
  if (std::ssize(bytes_) != expected) {
    throw sl::FileError("'", name_, "' has ", bytes_.size(), " bytes, but its header promises ",
                        expected, ". Copy or tokenise it again.");
  }
  bytes_ = bytes_.subspan(header_bytes);
  return true;
}

void TokenFile::require_in_vocabulary(int vocabulary) const {
  if (vocabulary >= Index{1} << 8 * token_bytes_) return;
  for (Index i = 0; i < size(); ++i) {
    if (id(i) < vocabulary) continue;
    std::string const token =
        "token " + std::to_string(id(i)) + " at position " + std::to_string(i);
    throw sl::FileError(token, " of '", name_, "' is outside the vocabulary of ", vocabulary,
                        ". Use the model's own tokenizer, or a larger --vocab for a fresh model.");
  }
}

}  // namespace lm
