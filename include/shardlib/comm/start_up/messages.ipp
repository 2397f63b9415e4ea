#pragma once

#include <shardlib/comm/start_up/messages.hpp>

#include <charconv>

namespace shardlib::detail {

SHARDLIB_BODY std::string to_string(Guest const& guest) {
  return concat(guest.name, ' ', guest.rank, ' ', guest.size, ' ', guest.host);
}

SHARDLIB_BODY std::string to_string(Welcome const& welcome) {
  return concat(welcome.is_one_host ? "near " : "far ", welcome.local_rank, ' ', welcome.secret);
}

SHARDLIB_BODY std::string refusal_of(Failure const& failure) {
  return concat("failed ", static_cast<int>(failure.kind), ' ', failure.message);
}

SHARDLIB_BODY std::string take_word(std::string& text) {
  std::string word = text.substr(0, text.find(' '));
  text.erase(0, word.size() + 1);
  return word;
}

SHARDLIB_BODY Welcome parse_welcome(std::string const& reply, int ranks) {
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
