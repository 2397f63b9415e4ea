#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

// The part of PyTorch's TCPStore protocol that start-up needs, so that ranks can meet at torchrun's
// store or at one of their own. A request is an opcode and its arguments. Integers are in the
// host's byte order, and a string is a 64-bit length and then its bytes.

namespace shardlib::detail {

enum class StoreOpcode : std::uint8_t {
  validate = 0,
  set = 1,
  get = 3,
  add = 4,
  check = 5,
  ping = 13
};

inline constexpr std::uint32_t store_magic = 0x3C85F7CE;
/// The most bytes in a key or a value.
inline constexpr std::uint64_t max_store_string = 4096;

template <class... Parts>
std::string store_message(Parts const&... parts) {
  std::string bytes;
  auto const put_raw = [&](auto const& value) {
    bytes.append(reinterpret_cast<char const*>(&value), sizeof(value));
  };
  auto const put = [&]<class Part>(Part const& part) {
    if constexpr (std::is_same_v<Part, std::string>) {
      put_raw(std::uint64_t{part.size()});
      bytes += part;
    } else {
      put_raw(part);
    }
  };
  (put(parts), ...);
  return bytes;
}

/// The keys and values of a store, and its answers. It trusts nothing that it is sent.
class StoreTable {
 public:
  enum class Outcome : std::uint8_t { answered, incomplete, refused };

  explicit StoreTable(std::size_t max_keys) : max_keys_{max_keys} {}

  /// If `input` starts with a whole request, takes it and appends any reply to `output`.
  Outcome serve(std::string_view& input, bool& is_validated, std::string& output);

 private:
  /// Reads the fields of a request. After its first fault it gives zeros.
  struct Cursor {
    std::string_view rest;
    Outcome outcome = Outcome::answered;

    std::string_view take_bytes(std::size_t count);

    template <class T>
    T take() {
      T value{};
      take_bytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
      return value;
    }

    std::string take_string();
  };

  /// The reply to a request, or none to refuse it. Nothing changes unless the request is whole.
  std::optional<std::string> answer(StoreOpcode opcode, Cursor& cursor);

  std::size_t max_keys_;
  std::map<std::string, std::string> values_;
  std::map<std::string, std::uint64_t> counters_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/start_up/store_protocol.ipp>
#endif
