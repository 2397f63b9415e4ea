#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/comm/inner_collectives.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/parallel/pipeline.hpp>

#include <array>
#include <cstdio>
#include <optional>
#include <utility>

namespace shardlib {

template <class Place>
class Pipeline<Place>::Runner {
 public:
  Runner(Group<Place> const& line, PipelineSchedule schedule, std::size_t capacity)
      : line_{line},
        schedule_{agreed(line, std::move(schedule), capacity)},
        capacity_{capacity},
        plan_{schedule_, line.rank(), capacity} {
    constexpr std::string_view what = "a pipeline's messages";
    line.require_memory(what, plan_.bytes);
    line.host().together(what, [&] {
      memory_ = detail::local_buffer<std::byte>(line, static_cast<Index>(plan_.bytes));
    });
    last_use_.record(line.stream());
  }

  void run(Index micro_batches, MessageBytes bytes, Compute forward, Compute backward,
           StreamRef<Place> stream) {
    if (micro_batches > shape().micro_batches) {
      throw UsageError("a run has ", micro_batches, " micro-batches, but its schedule only ",
                       shape().micro_batches, ". Make the schedule for the largest step.");
    }
    auto const is_run = [&](Writer const& action) {
      return action && action->micro_batch < micro_batches;
    };
    auto const message = [&](Writer const& writer) {
      return is_run(writer) ? message_of(writer, plan_.buffer_of[*writer], bytes) : Message{};
    };
    guarded({micro_batches, true}, bytes, stream, [&] {
      for (auto const& [action, sent, received] : plan_.program) {
        exchange(message(sent), message(received), stream);
        if (!is_run(action)) continue;
        auto const [pass, stage, micro_batch] = *action;
        StageWork work{stage, micro_batch, schedule_.slot(stage, micro_batch)};
        work.input = message(input_of(*action)).memory;
        (pass == Pass::forward ? work.output : work.input_gradient) =
            message(output_of(*action)).memory;
        if (pass == Pass::backward && stage + 1 < shape().stages)
          work.output_gradient = message(detail::source_of(*action, shape())).memory;
        compute(*action, pass == Pass::forward ? forward : backward, work, stream);
      }
    });
  }

  /// Each turn's output is the input of a turn that the next place begins just then, even where the
  /// ring closes. So two buffers are enough, and turns are rounds; see Note [Pipeline rounds].
  void run_forward(Index micro_batches, MessageBytes bytes, Compute forward,
                   StreamRef<Place> stream) {
    guarded({micro_batches, false}, bytes, stream, [&] {
      Index const turns = detail::round_up<Index>(micro_batches, shape().places) * chunks();
      Message output;
      for (Index turn = 0; turn <= turns; ++turn) {
        Writer const action = forward_in_turn(turn, micro_batches);
        int const buffer = shape().places == 1 ? static_cast<int>(turn % 2) : 0;
        Message const input = action ? message_of(input_of(*action), buffer, bytes) : Message{};
        if (shape().places > 1) exchange(output, input, stream);
        output = action ? message_of(output_of(*action), 1 - buffer, bytes) : Message{};
        if (!action) continue;
        compute(*action, forward,
                {action->stage, action->micro_batch, 0, input.memory, output.memory}, stream);
      }
    });
  }

  [[nodiscard]] PipelineSchedule const& schedule() const { return schedule_; }
  [[nodiscard]] std::size_t bytes() const { return memory_.bytes(); }

 private:
  /// The action that writes a message, if there is one.
  using Writer = std::optional<PipelineAction>;
  using Text = std::array<char, 80>;

  struct Message {
    PipelineAction writer{};
    StageMessage memory{};
  };

  struct Run {
    Index micro_batches;
    bool has_backwards;
  };

  static PipelineSchedule agreed(Group<Place> const& line, PipelineSchedule schedule,
                                 std::size_t capacity) {
    line.host().agree("a pipeline's schedule",
                      detail::concat("a capacity of ", capacity, " bytes\n", schedule.describe()));
    if (schedule.shape().places == line.size()) return schedule;
    throw UsageError("the schedule has ", schedule.shape().places, " places, but the pipeline has ",
                     line.size(), " ranks. Make it for that many.");
  }

  [[nodiscard]] PipelineShape const& shape() const { return schedule_.shape(); }
  [[nodiscard]] int chunks() const { return detail::ceil_div(shape().stages, shape().places); }

  /// Micro-batches go in groups as large as the ring, and a group visits all stages in turn.
  [[nodiscard]] Writer forward_in_turn(Index turn, Index micro_batches) const {
    int const places = shape().places;
    int const stage = static_cast<int>(turn / places % chunks()) * places + line_.rank();
    Index const micro_batch = turn / places / chunks() * places + turn % places;
    if (stage >= shape().stages || micro_batch >= micro_batches) return std::nullopt;
    return PipelineAction{Pass::forward, stage, micro_batch};
  }

  [[nodiscard]] Writer input_of(PipelineAction const& action) const {
    return detail::source_of({Pass::forward, action.stage, action.micro_batch}, shape());
  }
  [[nodiscard]] Writer output_of(PipelineAction const& action) const {
    return detail::target_of(action, shape()) ? Writer{action} : std::nullopt;
  }

  [[nodiscard]] Message message_of(Writer const& writer, int buffer, MessageBytes bytes) const {
    if (!writer) return {};
    int const boundary = writer->stage - (writer->pass == Pass::backward ? 1 : 0);
    std::size_t const size = bytes(writer->micro_batch, boundary, writer->pass);
    if (size <= capacity_) return {*writer, {memory_.data() + buffer * plan_.pitch, size}};
    throw UsageError(to_string(*writer), " sends ", size, " bytes, but the pipeline's capacity is ",
                     capacity_, ". Declare the largest message as the capacity.");
  }

  /// Checks the sizes of all places' messages, so that all throw alike, and returns their hash.
  [[nodiscard]] std::uint32_t signature_of(Run const& run, MessageBytes bytes) const {
    std::uint64_t hash = detail::mix(run.micro_batches, run.has_backwards ? 1 : 0);
    auto const enter = [&](PipelineAction const& writer) {
      hash = detail::mix(hash, message_of(writer, 0, bytes).memory.bytes);
    };
    for (Index micro_batch = 0; micro_batch < run.micro_batches; ++micro_batch) {
      for (int stage = 1; stage < shape().stages; ++stage) {
        enter({Pass::forward, stage - 1, micro_batch});
        if (run.has_backwards) enter({Pass::backward, stage, micro_batch});
      }
    }
    return static_cast<std::uint32_t>(hash);
  }

  /// Messages carry no names, so a rank that expects other ones would take a stale one for its own.
  void require_same_run(Run const& run, std::uint32_t signature, StreamRef<Place> stream) const {
    Text label{};
    std::snprintf(label.data(), label.size(), "a run of %lld micro-batches (sizes #%08x)",
                  static_cast<long long>(run.micro_batches), signature);
    if (Place::memory != Memory::device || !run.has_backwards)
      return detail::require_same_label(line_, label.data());
    // A GPU's host goes on, since the step that follows applies nothing if ranks have differed.
    line_.imply(label.data());
    line_.barrier(stream);
  }

  void guarded(Run const& run, MessageBytes bytes, StreamRef<Place> stream,
               Callback<void()> instructions) {
    if (is_running_) {
      throw UsageError(
          "an earlier run of this pipeline has not ended. Begin none from inside an action, and "
          "after one has thrown, start the job again from a checkpoint.");
    }
    if (run.micro_batches < 0)
      throw UsageError("a run has ", run.micro_batches, " micro-batches. Use 0 or more.");
    std::uint32_t const signature = signature_of(run, bytes);
    last_use_.order(stream);
    is_running_ = true;
    try {
      if (shape().places > 1) require_same_run(run, signature, stream);
      instructions();
    } catch (...) {
      last_use_.try_record(stream);
      is_running_ = shape().places > 1;  // its messages are left half way
      if (is_running_) detail::announce_current_failure(line_);
      throw;
    }
    is_running_ = false;
    last_use_.record(stream);
  }

  /// It is not a string, because a run allocates nothing.
  static Text subject_of(char const* start, PipelineAction const& action) {
    Text text{};
    std::snprintf(text.data(), text.size(), "%sstage %d, micro-batch %lld", start, action.stage,
                  static_cast<long long>(action.micro_batch));
    return text;
  }

  void compute(PipelineAction const& action, Compute engine, StageWork const& work,
               StreamRef<Place> stream) const {
    TraceSpan const span =
        line_.trace(Activity::engine, action.pass == Pass::forward ? "forward" : "backward",
                    subject_of("", action).data(), stream);
    engine(work);
  }

  void exchange(Message const& sent, Message const& received, StreamRef<Place> stream) const {
    if (sent.memory.bytes == 0 && received.memory.bytes == 0) return;
    bool const receives = received.memory.bytes > 0;
    PipelineAction const& named = receives ? received.writer : sent.writer;
    Text const subject = subject_of(
        named.pass == Pass::forward ? "the activation from " : "the gradient from ", named);
    TraceSpan const span = line_.trace(Activity::communication, receives ? "wait for" : "send",
                                       subject.data(), stream);
    int const target = detail::target_of(sent.writer, shape()).value_or(0);
    mover_.exchange({target % shape().places, sent.memory.bytes}, sent.memory.data,
                    {received.writer.stage % shape().places, received.memory.bytes},
                    received.memory.data, "a pipeline's message", stream.native());
  }

  Group<Place> line_;
  AnyGroup mover_{line_};
  PipelineSchedule schedule_;
  std::size_t capacity_;
  detail::PipelinePlan plan_;
  Buffer<std::byte, Place> memory_;
  detail::LastUse<Place> last_use_{line_.stream()};
  bool is_running_ = false;
};

template <class Place>
Pipeline<Place>::Pipeline(Group<Place> const& line, PipelineSchedule schedule, std::size_t capacity)
    : runner_{std::make_unique<Runner>(line, std::move(schedule), capacity)} {}

template <class Place>
Pipeline<Place>::Pipeline(Pipeline&& other) noexcept = default;

template <class Place>
Pipeline<Place>& Pipeline<Place>::operator=(Pipeline&& other) noexcept = default;

template <class Place>
Pipeline<Place>::~Pipeline() {}

template <class Place>
void Pipeline<Place>::run(Index micro_batches, MessageBytes bytes, Compute forward,
                          Compute backward, StreamRef<Place> stream) {
  runner_->run(micro_batches, bytes, forward, backward, stream);
}

template <class Place>
void Pipeline<Place>::run_forward(Index micro_batches, MessageBytes bytes, Compute forward,
                                  StreamRef<Place> stream) {
  runner_->run_forward(micro_batches, bytes, forward, stream);
}

template <class Place>
PipelineSchedule const& Pipeline<Place>::schedule() const {
  return runner_->schedule();
}

template <class Place>
std::size_t Pipeline<Place>::bytes() const {
  return runner_->bytes();
}

}  // namespace shardlib
