#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/comm/recorder.hpp>
#include <shardlib/core/scope.hpp>
#include <shardlib/device/stopwatch.hpp>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Where a trace's time went. It is the same on every rank.
struct TraceSummary {
  /// From the start of the first span to the end of the last, on the rank where that is longest.
  double seconds = 0;
  /// By rank: how long communication, or waiting for it, held up the engine's streams.
  std::vector<double> exposed_seconds;
  /// The one that waited least, and so the one that the others waited for.
  int slowest_rank = 0;
  /// Spans past the limit, over all ranks. They are in neither the file nor these figures.
  Index dropped_spans = 0;

  /// One line.
  friend std::string to_string(TraceSummary const& summary) {
    auto const [least, most] = std::ranges::minmax(summary.exposed_seconds);
    std::array<char, 160> line{};
    std::snprintf(line.data(), line.size(),
                  "%.3f s traced; exposed communication %.3f to %.3f s; the slowest rank is %d",
                  summary.seconds, least, most, summary.slowest_rank);
    return line.data() +
           (summary.dropped_spans == 0
                ? ""
                : detail::concat("; ", summary.dropped_spans, " later spans were left out"));
  }
};

/// Records the collectives, waits and updates of a group and its subgroups, and the engine's
/// passes, in a file that Perfetto opens. A group has at most one at a time. It cannot move, and
/// must outlive any call or span that began under it. For GPUs, include device/cuda_stopwatch.hpp.
class Trace final : detail::Recorder {
 public:
  /// Collective. Rank 0 creates the file now, and `finish` fills it. A rank keeps its first
  /// `max_spans`.
  /// @throws FileError on every rank, if it cannot be created.
  template <class Place>
  Trace(Group<Place> const& world, std::string path, std::size_t max_spans = std::size_t{1} << 19)
      : world_{world},
        path_{std::move(path)},
        max_spans_{max_spans},
        slot_{&state_of(world).resources->recorder},
        side_{Place::memory == Memory::device ? state_of(world).resources->side_stream().native()
                                              : this},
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

  /// A span of the engine's own, over what is queued on `stream` until the scope ends. Scopes must
  /// nest.
  template <class Stream = Cpu::StreamRef>
  Scope span(std::string_view name, Stream const& stream = {}) {
    if (*slot_ != this) return Scope{nullptr};
    return Scope{[this, number = begin(detail::Activity::engine, name, {}, stream.native())] {
      end(number);
    }};
  }

  /// Collective, and once. It stops recording, waits for the streams that it has seen, which must
  /// still exist, and writes the file.
  TraceSummary finish() {
    constexpr std::string_view what = "the end of a trace";
    HostChannel const host = world_.host();
    host.together(what, [&] {
      if (*slot_ != this || !open_.empty())
        throw UsageError("finish a trace once, after its spans have ended.");
    });
    stop();
    for (NativeStream stream : streams_) state_of(world_).transport().synchronize(stream);
    Figures figures{.dropped = dropped_};
    std::string const own = events(figures);
    for (int rank = 0; rank < host.size(); ++rank) {
      write((rank == 0 ? "{\"traceEvents\": [\n" : ",\n") +
            host.broadcast(what, rank == host.rank() ? own : "", rank));
    }
    write("\n]}\n");
    host.together(what, [&] {
      if (file_ && (std::ferror(file_.get()) | std::fclose(file_.release())) != 0) refuse_file();
    });
    return summarise(host.all_gather(what, figures));
  }

 private:
  static constexpr std::size_t none = ~std::size_t{0};

  struct Entry {
    std::string name;
    detail::Activity activity;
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

  std::size_t begin(detail::Activity activity, std::string_view name, std::string_view subject,
                    NativeStream stream) override {
    if (spans_.size() >= max_spans_) {
      ++dropped_;
      return none;
    }
    auto const lane =
        static_cast<std::size_t>(std::ranges::find(streams_, stream) - streams_.begin());
    if (lane == streams_.size()) streams_.push_back(stream);
    bool const is_exposed =
        activity == detail::Activity::communication && stream != side_ &&
        std::ranges::none_of(open_, [&](std::size_t outer) { return spans_[outer].is_exposed; });
    std::size_t const mark = stopwatch_->mark(stream);
    spans_.push_back({detail::concat(name, subject.empty() ? "" : " ", subject), activity, lane,
                      is_exposed, mark, mark});
    stopwatch_->open_range(spans_.back().name);
    return open_.emplace_back(spans_.size() - 1);
  }

  void end(std::size_t span) noexcept override {
    if (span == none) return;
    std::erase(open_, span);
    stopwatch_->close_range();
    detail::ignoring_errors(
        [&] { spans_[span].last_mark = stopwatch_->mark(streams_[spans_[span].stream]); });
  }

  void stop() {
    if (*slot_ == this) *slot_ = nullptr;
  }

  static std::string escaped(std::string_view name) {
    std::string text;
    for (char const letter : printable(name)) {
      if (letter == '"' || letter == '\\') text += '\\';
      text += letter;
    }
    return text;
  }

  /// In whole nanoseconds, since the locale would decide how a fraction is printed.
  static std::string microseconds(double time) {
    return detail::concat(static_cast<Index>(1e3 * time), "e-3");
  }

  /// This rank's, in the Trace Event Format.
  std::string events(Figures& figures) const {
    constexpr std::array categories{"communication", "update", "engine"};
    std::string const rank = detail::concat("{\"pid\": ", world_.rank());
    std::string text =
        detail::concat(rank, R"(, "ph": "M", "name": "process_name", "args": {"name": "rank )",
                       world_.rank(), "\"}}");
    for (Entry const& span : spans_) {
      double const start = stopwatch_->microseconds_at(span.first_mark);
      double const stop = stopwatch_->microseconds_at(span.last_mark);
      figures.seconds = std::max(figures.seconds, (stop - stopwatch_->microseconds_at(1)) / 1e6);
      figures.exposed += span.is_exposed ? (stop - start) / 1e6 : 0;
      text += detail::concat(",\n", rank, ", \"tid\": ", span.stream, R"(, "ph": "X", "cat": ")",
                             categories.at(static_cast<std::size_t>(span.activity)),
                             R"(", "name": ")", escaped(span.name), R"(", "ts": )",
                             microseconds(start), ", \"dur\": ", microseconds(stop - start), '}');
    }
    return text;
  }

  static TraceSummary summarise(std::vector<Figures> const& ranks) {
    TraceSummary summary;
    for (Figures const& rank : ranks) {
      summary.seconds = std::max(summary.seconds, rank.seconds);
      summary.exposed_seconds.push_back(rank.exposed);
      summary.dropped_spans += rank.dropped;
    }
    summary.slowest_rank =
        static_cast<int>(std::ranges::min_element(ranks, {}, &Figures::exposed) - ranks.begin());
    return summary;
  }

  void write(std::string const& text) const {
    if (file_) std::fwrite(text.data(), 1, text.size(), file_.get());
  }

  [[noreturn]] void refuse_file() const {
    std::string const cause = detail::errno_text();
    throw FileError("cannot write the trace ", detail::quote(path_), ": ", cause,
                    ". Choose another path.");
  }

  AnyGroup world_;
  std::string path_;
  std::size_t max_spans_;
  /// Where the group looks for its recorder.
  detail::Recorder** slot_;
  /// The stream whose work is hidden. A CPU has none, so there it is an address that no stream has.
  NativeStream side_;
  std::unique_ptr<detail::Stopwatch> stopwatch_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, &std::fclose};
  std::vector<NativeStream> streams_;
  std::vector<Entry> spans_;
  std::vector<std::size_t> open_;
  Index dropped_ = 0;
};

}  // namespace shardlib
