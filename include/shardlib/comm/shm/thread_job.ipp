#pragma once

#include <shardlib/comm/shm/thread_job.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::shared_ptr<Mapping> ThreadJob::share(std::size_t bytes,
                                                        std::span<int const> members,
                                                        Call const& call) {
  if (rank() != members.front()) {
    wait_for(members.front(), inbox(rank()).delivered, ++taken_, call);
    return std::move(inbox(rank()).mapping);
  }
  auto mapping = std::make_shared<Mapping>(bytes);
  for (int const member : members.subspan(1)) {
    inbox(member).mapping = mapping;
    inbox(member).delivered.raise_to(inbox(member).delivered.value() + 1);
  }
  return mapping;
}

}  // namespace shardlib::detail
