#pragma once

#include <cstdint>
#include <cstring>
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
/// Of a key or a value.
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
  Outcome serve(std::string_view& input, bool& is_validated, std::string& output) {
    Cursor cursor{input};
    auto const opcode = cursor.take<StoreOpcode>();
    if (cursor.outcome != Outcome::answered) return cursor.outcome;
    if (is_validated == (opcode == StoreOpcode::validate)) return Outcome::refused;
    std::optional<std::string> const reply = answer(opcode, cursor);
    if (cursor.outcome != Outcome::answered) return cursor.outcome;
    if (!reply) return Outcome::refused;
    is_validated = true;
    input = cursor.rest;
    output += *reply;
    return Outcome::answered;
  }

 private:
  /// After its first fault it gives zeros.
  struct Cursor {
    std::string_view rest;
    Outcome outcome = Outcome::answered;

    std::string_view take_bytes(std::size_t count) {
      if (outcome == Outcome::answered && count > rest.size()) outcome = Outcome::incomplete;
      if (outcome != Outcome::answered) return {};
      std::string_view const taken = rest.substr(0, count);
      rest.remove_prefix(count);
      return taken;
    }

    template <class T>
    T take() {
      T value{};
      take_bytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
      return value;
    }

    std::string take_string() {
      auto const length = take<std::uint64_t>();
      if (length > max_store_string) outcome = Outcome::refused;
      return std::string{take_bytes(length)};
    }
  };

  /// It changes nothing unless the whole request is there.
  std::optional<std::string> answer(StoreOpcode opcode, Cursor& cursor) {
    if (opcode == StoreOpcode::validate || opcode == StoreOpcode::ping) {
      auto const word = cursor.take<std::uint32_t>();
      if (opcode == StoreOpcode::ping) return store_message(word);
      return word == store_magic ? std::optional<std::string>{""} : std::nullopt;
    }
    if (opcode == StoreOpcode::check) {
      if (cursor.take<std::uint64_t>() != 1) return std::nullopt;
      return store_message(
          static_cast<std::uint8_t>(values_.contains(cursor.take_string()) ? 0 : 1));
    }
    if (opcode == StoreOpcode::get) {
      auto const found = values_.find(cursor.take_string());
      return found == values_.end() ? std::nullopt : std::optional{store_message(found->second)};
    }
    if (opcode != StoreOpcode::set && opcode != StoreOpcode::add) return std::nullopt;
    std::string const key = cursor.take_string();
    std::string const value = opcode == StoreOpcode::set ? cursor.take_string() : "";
    auto const amount = opcode == StoreOpcode::add ? cursor.take<std::uint64_t>() : 0;
    if (cursor.outcome != Outcome::answered || values_.size() + counters_.size() >= max_keys_) {
      return std::nullopt;
    }
    if (opcode == StoreOpcode::add) return store_message(counters_[key] += amount);
    values_[key] = value;
    return "";
  }

  std::size_t max_keys_;
  std::map<std::string, std::string> values_;
  std::map<std::string, std::uint64_t> counters_;
};

}  // namespace shardlib::detail
