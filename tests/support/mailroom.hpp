#pragma once

#include <shardlib/comm/custom.hpp>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>

namespace test {

/// A caller's transport for ranks that are threads: a queue for each pair of them.
class Mailroom {
 public:
  void exchange(int rank, std::span<sl::Message const> sends, std::span<sl::Message const> receives,
                std::chrono::milliseconds timeout) {
    std::unique_lock lock{mutex_};
    for (sl::Message const& out : sends) {
      if (out.peer == rank || out.bytes == 0) throw std::logic_error{"a needless message"};
      queues_[{rank, out.peer}].emplace_back(static_cast<char const*>(out.data), out.bytes);
    }
    arrived_.notify_all();
    for (sl::Message const& in : receives) {
      auto& queue = queues_[{in.peer, rank}];
      if (!arrived_.wait_for(lock, timeout, [&] { return !queue.empty(); })) {
        throw sl::TimeoutError("nothing came from rank ", in.peer);
      }
      if (queue.front().size() != in.bytes) throw std::logic_error{"the sizes differ"};
      std::memcpy(in.data, queue.front().data(), in.bytes);
      queue.pop_front();
    }
  }

  sl::Group<> group(int rank, int ranks, sl::CustomOptions const& options) {
    return sl::custom_group(
        rank, ranks, [=, this](auto... all) { exchange(rank, all...); }, options);
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::pair<int, int>, std::deque<std::string>> queues_;
};

}  // namespace test
