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
  using Write = Callback<void(Window const&, std::byte const*)>;

  /// Collective. Half of the budget is for windows, of which a GPU has two, and half for moving
  /// them.
  StreamRounds(AnyGroup const& group, std::vector<HeldTensor> tensors,
               std::span<StreamedFile const> files, std::size_t staging_bytes)
      : group_{group},
        files_{files},
        window_bytes_{staging_bytes / (group.memory() == Memory::device ? 4 : 2)},
        mover_{group, staging_bytes / 2},
        buffers_{group, 0},
        sources_{exchange_layouts(group.host(), std::move(tensors))} {
    Index const count = std::ssize(files);
    Index const writers = std::min<Index>(count, group.size());
    group.host().together("the memory to write whole tensors", [&] {
      for (Index i = 0; i < writers; ++i) {
        Range const own{i * count / writers, (i + 1) * count / writers};
        writers_.push_back(
            {static_cast<int>(i * group.size() / writers), {files, own, window_bytes_}});
        if (writers_.back().rank != group.rank()) continue;
        // Both are allocated now, while a failure still reaches all ranks.
        std::size_t const bytes = writers_.back().cutter.most_bytes();
        for (int turn = 0; turn < 2; ++turn) buffers_.next(bytes, group.stream());
      }
    });
  }

  [[nodiscard]] bool is_done() const { return writers_.empty(); }

  /// How many rounds may pass before all ranks meet. Even a slow disk takes only seconds over them.
  [[nodiscard]] std::size_t rounds_between_meetings() const {
    constexpr std::size_t most_bytes = std::size_t{64} << 20;
    constexpr std::size_t most_rounds = 64;
    return std::clamp<std::size_t>(most_bytes / std::max<std::size_t>(window_bytes_, 1), 1,
                                   most_rounds);
  }

  /// Runs a round. A CPU writes its window at once. A GPU's is written while the next one arrives.
  void run(Write write) {
    std::optional<Filled> own;
    std::vector<LaidOutTensor> from;
    std::vector<LaidOutTensor> to;
    for (Writer& writer : writers_) {
      Window window = writer.cutter.next();
      std::byte* const buffer =
          writer.rank == group_.rank() ? buffers_.next(window.bytes, group_.stream()) : nullptr;
      for (Window::Part const& part : window.parts) {
        StreamedTensor const& tensor = files_[window.file][part.tensor];
        from.push_back(sources_[tensor.source]);
        to.push_back(destination(tensor, part, writer.rank, buffer));
      }
      if (writer.rank == group_.rank()) own = {std::move(window), buffer};
    }
    std::erase_if(writers_, [](Writer const& writer) { return writer.cutter.is_done(); });
    mover_.run({from, to, group_.rank(), group_.size()}, from, to, group_.stream());
    flush(write);
    if (own) group_.synchronize();
    unwritten_ = std::move(own);
    if (!buffers_.are_pinned()) flush(write);
  }

  /// Writes the window that the last round has left, if any.
  void flush(Write write) {
    if (auto const last = std::exchange(unwritten_, {})) write(last->window, last->values);
  }

 private:
  struct Filled {
    Window window;
    std::byte const* values;
  };

  struct Writer {
    int rank;
    WindowCutter cutter;
  };

  LaidOutTensor destination(StreamedTensor const& tensor, Window::Part const& part, int writer,
                            std::byte* buffer) const {
    Box const whole = Box::whole(tensor.shape);
    LaidOutTensor end{{{}, tensor.shape, tensor.dtype},
                      Layout::on_one_rank(boxes_of_part(whole, part.elements), writer)};
    if (writer == group_.rank())
      end.pieces = pieces_of_part({whole, buffer + part.offset, tensor.dtype, buffers_.memory()},
                                  part.elements);
    return end;
  }

  AnyGroup group_;
  std::span<StreamedFile const> files_;
  std::size_t window_bytes_;
  Mover mover_;
  HostBuffers buffers_;
  std::vector<LaidOutTensor> sources_;
  std::vector<Writer> writers_;
  std::optional<Filled> unwritten_;
};

SHARDLIB_BODY void stream_to_writers(AnyGroup const& group, std::vector<HeldTensor> tensors,
                                     std::span<StreamedFile const> files, std::size_t staging_bytes,
                                     Callback<void(Window const&, std::byte const*)> write) {
  StreamRounds rounds{group, std::move(tensors), files, staging_bytes};
  while (!rounds.is_done()) {
    std::exception_ptr failure;
    auto const try_to_write = [&](Window const& window, std::byte const* values) {
      try {
        if (!failure) write(window, values);
      } catch (...) {
        failure = std::current_exception();
      }
    };
    for (std::size_t i = 0; i < rounds.rounds_between_meetings() && !rounds.is_done(); ++i)
      rounds.run(try_to_write);
    rounds.flush(try_to_write);
    group.synchronize();
    group.host().together("the writing of whole tensors", [&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
}

}  // namespace shardlib::detail
