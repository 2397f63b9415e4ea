#pragma once

#include <shardlib/core/error.hpp>

#include <charconv>
#include <string>

// What ranks leave for each other in the store: words parted by spaces. See Note [Meeting].

namespace shardlib::detail {

/// How a rank signs in. Its words are only compared, so one that is malformed just differs.
struct Guest {
  std::string name;
  std::string rank;
  std::string size;
  std::string host;
};

/// What a rank learns when all have arrived.
struct Welcome {
  bool is_one_host = true;
  /// Among the ranks of its host.
  int local_rank = 0;
  /// From rank 0.
  std::string secret;
};

inline std::string to_string(Guest const& guest) {
  return concat(guest.name, ' ', guest.rank, ' ', guest.size, ' ', guest.host);
}

inline std::string to_string(Welcome const& welcome) {
  return concat(welcome.is_one_host ? "near " : "far ", welcome.local_rank, ' ', welcome.secret);
}

/// What rank 0 sends in place of a welcome.
inline std::string refusal_of(Failure const& failure) {
  return concat("failed ", static_cast<int>(failure.kind), ' ', failure.message);
}

inline std::string take_word(std::string& text) {
  std::string word = text.substr(0, text.find(' '));
  text.erase(0, word.size() + 1);
  return word;
}

inline Guest parse_guest(std::string text) {
  return {take_word(text), take_word(text), take_word(text), take_word(text)};
}

/// @throws What rank 0 has sent in its place, or SystemError if it is neither.
inline Welcome parse_welcome(std::string const& reply, int ranks) {
  std::string rest = reply;
  std::string const verdict = take_word(rest);
  std::string const digits = take_word(rest);
  int number = -1;
  std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (number >= 0 && concat(number) == digits) {
    if (verdict == "far" && number < ranks) return {false, number, rest};
    // On one host the secret names sockets, and so is shown in errors.
    if (verdict == "near" && number < ranks && printable(rest) == rest) return {true, number, rest};
    if (verdict == "failed" && number <= static_cast<int>(ErrorKind::numeric)) {
      Failure{static_cast<ErrorKind>(number), printable(rest)}.raise();
    }
  }
  throw SystemError("rank 0's reply at the start of the job is malformed: it begins with ",
                    quote(concat(verdict, ' ', digits).substr(0, 40)),
                    ". Run the same program on every rank, with a MASTER_PORT of its own.");
}

}  // namespace shardlib::detail
