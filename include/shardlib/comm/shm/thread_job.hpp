#pragma once

#include <shardlib/comm/shm/job.hpp>

#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// A job whose ranks are threads, which share memory by handing over a pointer.
class ThreadJob final : public Job {
 public:
  struct Inbox {
    Counter delivered;
    std::shared_ptr<Mapping> mapping;
  };

  ThreadJob(std::shared_ptr<Mapping> board, int rank, JobSettings const& settings,
            std::shared_ptr<std::vector<Inbox>> inboxes)
      : Job{std::move(board), rank, settings}, inboxes_{std::move(inboxes)} {}

  std::shared_ptr<Mapping> share(std::size_t bytes, std::span<int const> members,
                                 Call const& call) override {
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

 private:
  [[nodiscard]] bool is_alive(int /*rank*/) const override { return true; }
  [[nodiscard]] Inbox& inbox(int of) const { return (*inboxes_)[static_cast<std::size_t>(of)]; }

  std::shared_ptr<std::vector<Inbox>> inboxes_;
  std::uint32_t taken_ = 0;
};

}  // namespace shardlib::detail
