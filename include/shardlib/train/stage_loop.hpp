#pragma once

#include <shardlib/parallel/pipeline.hpp>
#include <shardlib/train/options.hpp>

#include <functional>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Runs a trainer's rounds through a pipeline, whatever the placement.
class StageLoop {
 public:
  /// This rank's micro-batch in a round. Its samples last until the next call.
  using Batches = Callback<Batch(Index round)>;
  using ForwardPass = Callback<MicroBatch(Batch const&)>;
  /// It also gets what the stage's forward gave.
  using BackwardPass = Callback<void(Batch const&, MicroBatch const&)>;

  virtual ~StageLoop() = default;

  /// Collective.
  /// @{
  virtual void train(Index rounds, Batches batches, ForwardPass forward, BackwardPass backward) = 0;
  virtual void evaluate(Index rounds, Batches batches, ForwardPass forward) = 0;
  /// @}

  /// After `train`, on every stage.
  [[nodiscard]] virtual float const* loss_of(Index round) const = 0;
  [[nodiscard]] virtual PipelineShape const& shape() const = 0;
  [[nodiscard]] virtual bool is_ranks_first(int stage) const = 0;
};

template <class Place>
class PlacedStageLoop final : public StageLoop {
 public:
  /// Collective.
  PlacedStageLoop(Group<Place> const& line, PipelineSchedule schedule, ByStage messages)
      : line_{line},
        messages_{std::move(messages)},
        pipeline_{line, std::move(schedule), messages_.capacity},
        losses_{local_buffer<float>(line, pipeline_.schedule().shape().micro_batches)},
        results_{pipeline_.schedule().shape()} {}

  void train(Index rounds, Batches batches, ForwardPass forward, BackwardPass backward) override {
    auto const result_of = [this](StageWork const& work) -> MicroBatch& {
      return results_[{Pass::forward, work.stage, work.micro_batch}];
    };
    auto const bytes = [&](Index round, int boundary, Pass pass) {
      return message_bytes(messages_.bytes, batches(round), boundary, pass);
    };
    pipeline_.run(
        rounds, bytes,
        [&](StageWork const& work) {
          MicroBatch& result = result_of(work) = run_forward(work, batches, forward);
          if (is_last(work)) keep_loss(result, losses_.data() + work.micro_batch);
        },
        [&](StageWork const& work) { backward(batch_for(work, batches), result_of(work)); },
        line_.stream());
    line_.broadcast(std::span{losses_.data(), static_cast<std::size_t>(rounds)},
                    (shape().stages - 1) % shape().places, line_.stream());
  }

  void evaluate(Index rounds, Batches batches, ForwardPass forward) override {
    auto const bytes = [&](Index round, int boundary, Pass /*forward*/) {
      return message_bytes(messages_.evaluation_bytes, batches(round), boundary);
    };
    pipeline_.run_forward(
        rounds, bytes, [&](StageWork const& work) { run_forward(work, batches, forward); },
        line_.stream());
  }

  [[nodiscard]] float const* loss_of(Index round) const override { return losses_.data() + round; }
  [[nodiscard]] PipelineShape const& shape() const override { return pipeline_.schedule().shape(); }
  [[nodiscard]] bool is_ranks_first(int stage) const override { return stage == line_.rank(); }
  [[nodiscard]] Pipeline<Place>& pipeline() { return pipeline_; }

 private:
  template <class Declared, class... Where>
  [[nodiscard]] std::size_t message_bytes(Declared const& declared, Batch const& batch,
                                          Where... where) const {
    if (batch.samples.empty()) return 0;
    return declared ? declared(batch, where...) : messages_.capacity;
  }

  [[nodiscard]] bool is_last(StageWork const& work) const {
    return work.stage + 1 == shape().stages;
  }

  static Batch batch_for(StageWork const& work, Batches batches) {
    Batch batch = batches(work.micro_batch);
    batch.work = work;
    return batch;
  }

  MicroBatch run_forward(StageWork const& work, Batches batches, ForwardPass forward) const {
    MicroBatch const result = forward(batch_for(work, batches));
    if (result.loss == nullptr || is_last(work)) return result;
    throw UsageError("the forward of stage ", work.stage, " gave a loss, but the last stage is ",
                     shape().stages - 1,
                     ". Run only `batch.work.stage`, and give just the weight before the last.");
  }

  /// The engine's next forward may overwrite its loss before the backward has begun.
  void keep_loss(MicroBatch& result, float* copy) const {
    if (result.weight == 0 || result.loss == nullptr)
      return Place::zero(copy, sizeof(float), line_.stream());
    Place::require_accessible(result.loss, "a micro-batch's loss");
    Place::copy(copy, std::exchange(result.loss, copy), sizeof(float), line_.stream());
  }

  Group<Place> line_;
  ByStage messages_;
  Pipeline<Place> pipeline_;
  Buffer<float, Place> losses_;
  ByAction<MicroBatch> results_;
};

}  // namespace shardlib::detail
