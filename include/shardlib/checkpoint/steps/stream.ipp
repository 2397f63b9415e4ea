#pragma once

#include <shardlib/checkpoint/steps/stream.hpp>
#include <shardlib/tensor/mover.hpp>

#include <algorithm>
#include <exception>
#include <optional>

namespace shardlib::detail {

/// Every writer's progress through its files, which each rank follows.
class StreamRounds {
 public:
  /// Collective. Half of the budget is for a window, and half for moving it.
  StreamRounds(AnyGroup const& group, std::vector<HeldTensor> tensors,
               std::span<StreamedFile const> files, std::size_t staging_bytes)
      : group_{group},
        files_{files},
        window_bytes_{staging_bytes / 2},
        mover_{group, window_bytes_},
        sources_{exchange_layouts(group.host(), std::move(tensors))} {
    Index const count = std::ssize(files);
    Index const writers = std::min<Index>(count, group.size());
    group.host().together("the memory to write whole tensors", [&] {
      for (Index i = 0; i < writers; ++i) {
        Range const own{i * count / writers, (i + 1) * count / writers};
        writers_.push_back(
            {static_cast<int>(i * group.size() / writers), {files, own, window_bytes_}});
        if (writers_.back().rank == group.rank()) buffer_ = writers_.back().cutter.make_buffer();
      }
    });
  }

  [[nodiscard]] bool is_done() const { return writers_.empty(); }
  [[nodiscard]] std::byte const* buffer() const { return buffer_.data(); }

  /// How many rounds may pass before all ranks meet. Even a slow disk takes only seconds over them.
  [[nodiscard]] std::size_t rounds_between_meetings() const {
    constexpr std::size_t most_bytes = std::size_t{64} << 20;
    constexpr std::size_t most_rounds = 64;
    return std::clamp<std::size_t>(most_bytes / std::max<std::size_t>(window_bytes_, 1), 1,
                                   most_rounds);
  }

  /// Runs a round, and returns the window that this rank's buffer then holds.
  std::optional<Window> next() {
    std::optional<Window> own;
    std::vector<LaidOutTensor> from;
    std::vector<LaidOutTensor> to;
    for (Writer& writer : writers_) {
      Window window = writer.cutter.next();
      for (Window::Part const& part : window.parts) {
        StreamedTensor const& tensor = files_[window.file][part.tensor];
        from.push_back(sources_[tensor.source]);
        to.push_back(destination(tensor, part, writer.rank));
      }
      if (writer.rank == group_.rank()) own = std::move(window);
    }
    std::erase_if(writers_, [](Writer const& writer) { return writer.cutter.is_done(); });
    mover_.run({from, to, group_.rank(), group_.size()}, from, to, group_.stream());
    if (own) group_.synchronize();
    return own;
  }

 private:
  struct Writer {
    int rank;
    WindowCutter cutter;
  };

  LaidOutTensor destination(StreamedTensor const& tensor, Window::Part const& part, int writer) {
    Box const whole = Box::whole(tensor.shape);
    LaidOutTensor end{{{}, tensor.shape, tensor.dtype},
                      Layout::on_one_rank(boxes_of_part(whole, part.elements), writer)};
    if (writer == group_.rank())
      end.pieces =
          pieces_of_part({whole, buffer_.data() + part.offset, tensor.dtype}, part.elements);
    return end;
  }

  AnyGroup group_;
  std::span<StreamedFile const> files_;
  std::size_t window_bytes_;
  Mover mover_;
  std::vector<LaidOutTensor> sources_;
  std::vector<Writer> writers_;
  std::vector<std::byte> buffer_;
};

SHARDLIB_BODY void stream_to_writers(AnyGroup const& group, std::vector<HeldTensor> tensors,
                                     std::span<StreamedFile const> files, std::size_t staging_bytes,
                                     Callback<void(Window const&, std::byte const*)> write) {
  StreamRounds rounds{group, std::move(tensors), files, staging_bytes};
  while (!rounds.is_done()) {
    std::exception_ptr failure;
    for (std::size_t i = 0; i < rounds.rounds_between_meetings() && !rounds.is_done(); ++i) {
      std::optional<Window> const window = rounds.next();
      if (!window || failure) continue;
      try {
        write(*window, rounds.buffer());
      } catch (...) {
        failure = std::current_exception();
      }
    }
    group.synchronize();
    group.host().together("the writing of whole tensors", [&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
}

}  // namespace shardlib::detail
