#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/comm/recorder.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/device/stopwatch.hpp>

#include <array>
#include <cstdio>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Where a trace's time went. It is the same on every rank.
struct TraceSummary {
  /// The time from the start of the first span to the end of the last, on the rank where that is
  /// longest.
  double seconds = 0;
  /// By rank: how long communication, or waiting for it, held up the engine's streams.
  std::vector<double> exposed_seconds;
  /// The rank that waited least, and so the one that the others waited for.
  int slowest_rank = 0;
  /// The count of spans past the limit, over all ranks. They are in neither the file nor these
  /// figures.
  Index dropped_spans = 0;

  /// The summary as one line of text.
  friend std::string to_string(TraceSummary const& summary);
};

/// Records the collectives, waits and updates of a group and its subgroups, and the engine's
/// passes, in a file that Perfetto opens. A group has at most one trace at a time. A trace cannot
/// move, and must outlive any call or span that began under it. For GPUs, include
/// device/cuda_stopwatch.hpp.
class Trace final : detail::Recorder {
 public:
  /// Collective. Rank 0 creates the file now, and `finish` fills it. A rank keeps its first
  /// `max_spans` spans.
  /// @throws FileError on every rank, if the file cannot be created.
  template <class Place>
  Trace(Group<Place> const& world, std::string path, std::size_t max_spans = std::size_t{1} << 19)
      : world_{world},
        path_{std::move(path)},
        max_spans_{max_spans},
        slot_{&state_of(world).resources->recorder},
        beside_{world.side_stream().native(), detail::gather_stream_of(world).native()},
        stopwatch_{std::make_unique<detail::StopwatchOf<Place>>()} {
    world.host().together("the start of a trace", [&] {
      if (*slot_ != nullptr)
        throw UsageError("this group is being traced. Finish that trace first.");
      if (world.rank() == 0) file_.reset(std::fopen(path_.c_str(), "we"));
      if (world.rank() == 0 && !file_) refuse_file();
    });
    stopwatch_->mark(world_.stream());  // ranks have just met, so their clocks start together
    world_.synchronize();
    *slot_ = this;
  }

  Trace(Trace const&) = delete;
  Trace& operator=(Trace const&) = delete;
  /// Stops recording. Without `finish` the file stays empty.
  ~Trace() { stop(); }

  /// Opens a span of the engine's own, which covers what is queued on `stream` until the scope
  /// ends. Scopes must nest.
  template <class Stream = Cpu::StreamRef>
  Scope span(std::string_view name, Stream const& stream = {}) {
    if (*slot_ != this) return Scope{nullptr};
    return Scope{
        [this, number = begin(Activity::engine, name, {}, stream.native())] { end(number); }};
  }

  /// Collective. Stops recording, waits for the streams that it has seen, which must still exist,
  /// and writes the file. Call it once.
  TraceSummary finish();

 private:
  static constexpr std::size_t none = ~std::size_t{0};

  struct Entry {
    std::string name;
    Activity activity;
    std::size_t stream;
    bool is_exposed;
    std::size_t first_mark;
    std::size_t last_mark;
  };

  struct Figures {
    double seconds = 0;
    double exposed = 0;
    Index dropped = 0;
  };

  SHARDLIB_BODY std::size_t begin(Activity activity, std::string_view name,
                                  std::string_view subject, NativeStream stream) override;
  SHARDLIB_BODY void end(std::size_t span) noexcept override;

  void stop() {
    if (*slot_ == this) *slot_ = nullptr;
  }

  /// This rank's spans in the Trace Event Format, a line for each. It also fills in `figures`.
  std::string events(Figures& figures) const;
  [[noreturn]] void refuse_file() const;

  AnyGroup world_;
  std::string path_;
  std::size_t max_spans_;
  /// Where the group looks for its recorder.
  detail::Recorder** slot_;
  /// On a GPU, the streams whose work overlaps the engine's and so is not exposed.
  std::array<NativeStream, 2> beside_;
  std::unique_ptr<detail::Stopwatch> stopwatch_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, &std::fclose};
  std::vector<NativeStream> streams_;
  std::vector<Entry> spans_;
  std::vector<std::size_t> open_;
  Index dropped_ = 0;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/trace.ipp>
#endif
