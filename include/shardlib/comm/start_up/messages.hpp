#pragma once

#include <shardlib/core/error.hpp>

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
  /// The rank's number among those of its host.
  int local_rank = 0;
  /// What rank 0 tells everyone: the name of the job on one host, or else NCCL's id.
  std::string secret;
};

std::string to_string(Guest const& guest);
std::string to_string(Welcome const& welcome);

/// What rank 0 sends in place of a welcome.
std::string refusal_of(Failure const& failure);
std::string take_word(std::string& text);

inline Guest parse_guest(std::string text) {
  return {take_word(text), take_word(text), take_word(text), take_word(text)};
}

/// @throws What rank 0 has sent in its place, or SystemError if it is neither.
Welcome parse_welcome(std::string const& reply, int ranks);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/start_up/messages.ipp>
#endif
