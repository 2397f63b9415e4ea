#pragma once

#include <shardlib/comm/trace.hpp>
#include <shardlib/core/json_tree.hpp>

#include <algorithm>
#include <array>
#include <cmath>

namespace shardlib {

SHARDLIB_BODY TraceSummary Trace::finish() {
  constexpr std::string_view what = "the end of a trace";
  HostChannel const host = world_.host();
  host.together(what, [&] {
    if (*slot_ != this || !open_.empty())
      throw UsageError("finish a trace once, after its spans have ended.");
  });
  stop();
  for (NativeStream stream : streams_) world_.synchronize(stream);
  Figures figures{.dropped = dropped_};
  std::string const own = events(figures);
  // The ranks' events are written in turn, so that no rank has to hold them all.
  for (int rank = 0; rank < host.size(); ++rank) {
    std::string const text = (rank == 0 ? "{\"traceEvents\": [\n" : ",\n") +
                             host.broadcast(what, rank == host.rank() ? own : "", rank) +
                             (rank + 1 == host.size() ? "\n]}\n" : "");
    if (file_) std::fwrite(text.data(), 1, text.size(), file_.get());
  }
  host.together(what, [&] {
    if (file_ && (std::ferror(file_.get()) | std::fclose(file_.release())) != 0) refuse_file();
  });
  TraceSummary summary;
  for (Figures const& rank : host.all_gather(what, figures)) {
    summary.seconds = std::max(summary.seconds, rank.seconds);
    summary.exposed_seconds.push_back(rank.exposed);
    summary.dropped_spans += rank.dropped;
  }
  std::vector<double> const& waits = summary.exposed_seconds;
  summary.slowest_rank =
      static_cast<int>(std::min_element(waits.begin(), waits.end()) - waits.begin());
  return summary;
}

SHARDLIB_BODY std::size_t Trace::begin(Activity activity, std::string_view name,
                                       std::string_view subject, NativeStream stream) {
  if (spans_.size() >= max_spans_) {
    ++dropped_;
    return none;
  }
  auto const lane =
      static_cast<std::size_t>(std::ranges::find(streams_, stream) - streams_.begin());
  if (lane == streams_.size()) streams_.push_back(stream);
  bool const is_beside =
      world_.memory() == Memory::device && std::ranges::count(beside_, stream) > 0;
  bool const is_exposed =
      activity == Activity::communication && !is_beside &&
      std::ranges::none_of(open_, [&](std::size_t outer) { return spans_[outer].is_exposed; });
  std::size_t const mark = stopwatch_->mark(stream);
  spans_.push_back({detail::concat(name, subject.empty() ? "" : " ", subject), activity, lane,
                    is_exposed, mark, mark});
  stopwatch_->open_range(spans_.back().name);
  return open_.emplace_back(spans_.size() - 1);
}

SHARDLIB_BODY void Trace::end(std::size_t span) noexcept {
  if (span == none) return;
  std::erase(open_, span);
  stopwatch_->close_range();
  detail::ignoring_errors(
      [&] { spans_[span].last_mark = stopwatch_->mark(streams_[spans_[span].stream]); });
}

SHARDLIB_BODY std::string Trace::events(Figures& figures) const {
  constexpr std::array categories{"communication", "update", "engine"};
  auto const event_of = [&](std::string const& phase, std::string const& name) {
    detail::Json event;
    event["pid"] = world_.rank();
    event["ph"] = phase;
    event["name"] = printable(name);
    return event;
  };
  auto const to_whole_nanoseconds = [](double microseconds) {
    return std::floor(1e3 * microseconds) / 1e3;
  };
  detail::Json process = event_of("M", "process_name");
  process["args"]["name"] = detail::concat("rank ", world_.rank());
  std::string text = process.dump();
  for (Entry const& span : spans_) {
    double const start = stopwatch_->microseconds_at(span.first_mark);
    double const stop = stopwatch_->microseconds_at(span.last_mark);
    figures.seconds = std::max(figures.seconds, (stop - stopwatch_->microseconds_at(1)) / 1e6);
    figures.exposed += span.is_exposed ? (stop - start) / 1e6 : 0;
    detail::Json event = event_of("X", span.name);
    event["tid"] = span.stream;
    event["cat"] = std::string{categories.at(static_cast<std::size_t>(span.activity))};
    event["ts"] = to_whole_nanoseconds(start);
    event["dur"] = to_whole_nanoseconds(stop - start);
    text += ",\n" + event.dump();
  }
  return text;
}

SHARDLIB_BODY void Trace::refuse_file() const {
  std::string const cause = detail::errno_text();
  throw FileError("cannot write the trace ", detail::quote(path_), ": ", cause,
                  ". Choose another path.");
}

SHARDLIB_BODY std::string to_string(TraceSummary const& summary) {
  auto const [least, most] = std::ranges::minmax(summary.exposed_seconds);
  std::array<char, 160> line{};
  std::snprintf(line.data(), line.size(),
                "%.3f s traced; exposed communication %.3f to %.3f s; the slowest rank is %d",
                summary.seconds, least, most, summary.slowest_rank);
  return line.data() + (summary.dropped_spans == 0 ? ""
                                                   : detail::concat("; ", summary.dropped_spans,
                                                                    " later spans were left out"));
}

}  // namespace shardlib
