#pragma once

#include <shardlib/device/loops.hpp>
#include <shardlib/parallel/pipeline.hpp>

#include <algorithm>
#include <random>
#include <vector>

#include "support/harness.hpp"

namespace test {

/// Any order of the actions in which each follows its source is a schedule.
inline sl::PipelineActions random_actions(sl::PipelineShape const& shape, std::mt19937& random) {
  sl::PipelineActions lists(shape.places);
  std::vector<Index> turns(2 * shape.stages * shape.micro_batches);
  for (Index i = 0; Index & turn : turns) turn = i++ % shape.micro_batches;
  std::ranges::shuffle(turns, random);
  std::vector<int> done(shape.micro_batches);
  for (Index const micro_batch : turns) {
    int const step = done[micro_batch]++;
    int const stage = std::min(step, 2 * shape.stages - 1 - step);
    lists[stage % shape.places].push_back(
        {step < shape.stages ? sl::Pass::forward : sl::Pass::backward, stage, micro_batch});
  }
  return lists;
}

/// One action of a `Relay`. All that it writes depends on every word that it is given.
struct RelayStep {
  sl::StageWork work;
  bool is_forward;
  unsigned* saved;
  unsigned* result;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    auto hash = is_forward ? static_cast<unsigned>(work.micro_batch * 64 + work.stage) : *saved;
    hash = read(work.output_gradient, read(work.input, hash));
    *saved = *result = hash;
    sl::StageMessage const sent = is_forward ? work.output : work.input_gradient;
    for (unsigned i = 0; i < sent.bytes / 4; ++i) static_cast<unsigned*>(sent.data)[i] = hash + i;
  }

  SHARDLIB_HOST_DEVICE static unsigned read(sl::StageMessage message, unsigned hash) {
    for (unsigned i = 0; i < message.bytes / 4; ++i)
      hash = hash * 31 + static_cast<unsigned*>(message.data)[i];
    return hash;
  }
};

/// An engine whose messages differ in size by micro-batch, boundary and pass. Some are empty.
struct Relay {
  static constexpr std::size_t capacity = 1200;
  static constexpr Index most = 16;

  static std::size_t bytes(Index micro_batch, int boundary, sl::Pass pass) {
    return capacity / 4 * ((micro_batch + 2 * boundary + (pass == sl::Pass::forward ? 4 : 1)) % 5);
  }

  void run(Index micro_batches, bool has_backwards, Stream stream) {
    auto const pass = [&](bool is_forward) {
      return [=, this](sl::StageWork const& work) {
        sl::for_each(stream, 1,
                     RelayStep{work, is_forward, saved.data() + work.stage * most + work.slot,
                               results.data() + work.stage * most + work.micro_batch});
      };
    };
    if (!has_backwards) return pipeline.run_forward(micro_batches, bytes, pass(true), stream);
    pipeline.run(micro_batches, bytes, pass(true), pass(false), stream);
  }

  /// Compares this rank's results with those of one micro-batch after another, and clears them.
  void check(Index micro_batches, bool has_backwards) const {
    std::vector<unsigned> expected(results.size());
    std::vector<unsigned> words(2 * stages * capacity);
    for (Index i = 0; i < micro_batches; ++i) {
      auto const message = [&](int boundary, sl::Pass pass, bool exists) {
        if (!exists || boundary < 0 || boundary + 1 == stages) return sl::StageMessage{};
        return sl::StageMessage{&words[(2 * boundary + static_cast<int>(pass)) * capacity],
                                bytes(i, boundary, pass)};
      };
      for (int step = 0; step < stages * (has_backwards ? 2 : 1); ++step) {
        int const stage = std::min(step, 2 * stages - 1 - step);
        bool const is_forward = step < stages;
        unsigned* const result = &expected[stage * most + i];
        RelayStep{{stage, i, 0, message(stage - 1, sl::Pass::forward, true),
                   message(stage, sl::Pass::forward, is_forward),
                   message(stage, sl::Pass::backward, !is_forward),
                   message(stage - 1, sl::Pass::backward, !is_forward)},
                  is_forward,
                  result,
                  result}(0);
      }
    }
    for (Index at = 0; at < results.size(); ++at)
      expected[at] *= at / most % line.size() == line.rank() ? 1 : 0;
    CHECK(download(line, results) == expected);
    Place::zero(results.data(), results.bytes(), line.stream());
  }

  Group line;
  sl::Pipeline<Place> pipeline;
  int stages = pipeline.schedule().shape().stages;
  sl::Buffer<unsigned, Place> saved{stages * most, line.stream()};
  sl::Buffer<unsigned, Place> results = upload(line, std::vector<unsigned>(stages* most));
};

inline Relay relay_on(Group const& line, sl::PipelineSchedule const& schedule) {
  return {line, {line, schedule, Relay::capacity}};
}

}  // namespace test
