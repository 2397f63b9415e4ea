#pragma once

#include <shardlib/optim/muon.hpp>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lm/engine/device.hpp"
#include "lm/engine/memory.hpp"
#include "lm/model/stages.hpp"
#include "lm/train/learner.hpp"

namespace lm {

/// Joins an engine to shardlib. This is all the code that knows the model is sharded over the data
/// axis, and that its stages hand micro-batches to each other.
template <template <class, class> class Engine, class Device, class Param>
class ShardedLearner final : public Learner {
 public:
  using Place = typename Device::Place;
  using Passes = Engine<Device, Param>;
  using Config = typename Passes::Config;

  ShardedLearner(sl::Group<Place> const& world, Config const& config, LearnerOptions const& options)
      : config_{config},
        options_{options},
        world_{world},
        stream_{world.stream()},
        stages_{config.layers, count_stages()},
        mesh_{world, axes()},
        tensors_{declare()},
        fsdp_{sl::make_sharded<Param>(mesh_, tensors_.model, sharding())},
        device_{world, options.threads} {}

  std::unique_ptr<sl::Training> trainer(sl::Sampler& sampler, sl::Passes passes,
                                        sl::TrainerOptions options) override {
    options.pipeline_schedule = std::bind_front(schedule_for, options_.schedule);
    Index const rounds = options.rounds(options_.samples, fsdp_->data_group().size());
    shape_ =
        shape_under(options.pipeline_schedule({options_.pipeline_ranks, stages_.count(), rounds}));
    allocate_activations();
    engine_ = std::make_unique<Passes>(mesh_, device_, config_, tensors_,
                                       Arena{activations_.data()}, shape_);
    if (stages_.count() > 1) passes.by_stage = messages();
    passes.may_overlap = true;  // the engines take their tokens through `sl::Uploads`

    std::vector<sl::Optimizer<Place>*> given;
    if (options_.uses_muon) given = add_muon(options);
    auto made = std::make_unique<sl::Trainer<Place>>(*fsdp_, given, sampler, passes, options);
    state_bytes_ = made->optimizer().state_bytes() + (muon_ ? muon_->state_bytes() : 0) +
                   (made->ema() != nullptr ? made->ema()->state_bytes() : 0);
    has_average_ = made->ema() != nullptr;
    pipeline_ = made->pipeline();
    return made;
  }

  sl::MicroBatch forward(Batch const& batch, float dropout, sl::StageWork const& work) override {
    return {
        .weight = static_cast<float>(batch.targets()),
        .loss = run_forward(batch, dropout, work, [&](auto root) { return engine_->loss(root); })};
  }

  /// The root stays open around the blocks, so that both uses of the tied embedding meet in it.
  void backward(float const* loss_scale, sl::StageWork const& work) override {
    bool const is_first = work.stage == 0;
    bool const is_last = work.stage == stages_.last();
    if constexpr (is_divisible) {
      engine_->begin_backward({work.stage, work.slot});
      if (!is_last) engine_->take_output_gradient(work.output_gradient.as<float>().data());
    }
    if (has_root(work.stage)) {
      fsdp_->backward(fsdp_->root(), stream_, [&](auto root, auto root_gradients) {
        if (is_last) engine_->loss_backward(loss_scale, root, root_gradients);
        blocks_backward(work.stage);
        if (is_first) engine_->embed_backward(root_gradients);
      });
    } else {
      blocks_backward(work.stage);
    }
    if constexpr (is_divisible) {
      if (!is_first) engine_->give_input_gradient(work.input_gradient.as<float>().data());
    }
  }

  [[nodiscard]] std::string overflow() const override {
    if constexpr (is_divisible) return engine_->overflow();
    return {};
  }

  sl::Scope keep_gathered() override { return fsdp_->keep_gathered(); }

  [[nodiscard]] bool predicts() const override { return mesh_.coordinate(data_axis) == 0; }

  Token next_token(Batch const& batch, Index position, Index choices,
                   sl::Callback<Token(std::span<float>)> draw) override {
    // One rank's tokens cannot overfill the experts, however they are routed.
    bool const only_lends = place_on(expert_axis) > 0;
    Batch const own = only_lends ? Batch{{}, batch.positions} : batch;
    float const* logits = nullptr;
    auto const predict = [&](sl::StageWork const& work) {
      logits = run_forward(own, 0, work, [&](auto root) {
        return only_lends ? nullptr : engine_->logits_after(position, root);
      });
    };
    auto const bytes = [&](Index, int, sl::Pass) { return message_bytes(own.targets()); };
    pipeline_ == nullptr ? predict({}) : pipeline_->run_forward(1, bytes, predict, stream_);
    world_.synchronize(stream_);  // it has a deadline, which the copy lacks
    Token token = 0;
    if (logits != nullptr) {
      std::vector<float> copy(choices);
      Place::copy(copy.data(), logits, choices * sizeof(float), stream_);
      token = draw(copy);
    }
    if (options_.pipeline_ranks == 1) return token;
    return fsdp_->pipeline_group().host().all_gather("a drawn token", token).back();
  }

  sl::State weights() override { return *fsdp_; }

  [[nodiscard]] Footprint footprint() const override {
    sl::MemoryUse const own = fsdp_->memory();
    sl::MemoryUse const whole = sl::FullySharded<sl::MixedPrecision<Param>, Place>::memory_needed(
        world_, Tensors{config_, true}.model, options_.sharding,
        {.strategy = sl::Strategy::no_shard});
    return {
        .state = own.masters + state_bytes_ + own.compute_copies + own.gradients,
        .buffers = own.gather_buffers + own.gradient_buffers,
        .activations = activation_bytes(shape_) + (pipeline_ == nullptr ? 0 : pipeline_->bytes()),
        .unsharded = whole.total() + whole.masters * (has_average_ ? 3 : 2) +
                     activation_bytes({options_.samples, options_.positions})};
  }

  std::unique_ptr<sl::Trace> trace(std::filesystem::path const& file) override {
    return std::make_unique<sl::Trace>(world_, file);
  }

 private:
  using Tensors = typename Passes::Tensors;
  /// Whether the engine can run a share of each layer, of the layers and of the experts.
  static constexpr bool is_divisible = requires(Tensors& tensors) { tensors.place(true); };
  static constexpr char const* data_axis = "data";

  [[nodiscard]] bool has_experts() const {
    if constexpr (is_divisible) return config_.experts > 0;
    return false;
  }

  /// The same bits need the two uses of a tied embedding on two stages, on every mesh.
  [[nodiscard]] int count_stages() const {
    return std::max(options_.stages(), options_.grains > 0 && config_.tied ? 2 : 1);
  }

  /// The more that an axis's ranks talk, the further in it lies.
  [[nodiscard]] std::vector<sl::MeshAxis> axes() const {
    options_.require_mesh_of(world_.size());
    std::vector<sl::MeshAxis> axes;
    if (stages_.count() > 1) axes.push_back({pipeline_axis, options_.pipeline_ranks});
    axes.push_back({data_axis, options_.data_ranks(world_.size()) / options_.expert_ranks});
    if (has_experts()) axes.push_back({expert_axis, options_.expert_ranks});
    if (is_divisible) axes.push_back({tensor_axis, options_.tensor_ranks});
    return axes;
  }

  [[nodiscard]] int place_on(char const* axis) const {
    return mesh_.has(axis) ? mesh_.coordinate(axis) : 0;
  }

  [[nodiscard]] Tensors declare() const {
    Tensors tensors{config_, !options_.init.empty()};
    if constexpr (is_divisible)
      tensors.place(options_.sequence_parallel, stages_.count(), options_.grains);
    return tensors;
  }

  [[nodiscard]] PassShape shape_under(sl::PipelineSchedule const& schedule) const {
    std::vector<int> slots;
    for (int stage = 0; stage < stages_.count(); ++stage)
      slots.push_back(fsdp_->has_stage(stage) ? schedule.slots(stage) : 0);
    return {.samples = options_.samples,
            .positions = options_.positions,
            .tensor_place = place_on(tensor_axis),
            .tensor_ranks = options_.tensor_ranks,
            .sequence_parallel = options_.sequence_parallel,
            .grains = options_.grains,
            .expert_ranks = options_.expert_ranks,
            .slots = slots,
            .expert_capacity = options_.expert_capacity};
  }

  /// Of the residual stream or its gradient, between two stages.
  [[nodiscard]] std::size_t message_bytes([[maybe_unused]] Index tokens) const {
    if constexpr (is_divisible) return engine_->boundary_size(tokens) * sizeof(float);
    return 0;
  }

  [[nodiscard]] sl::ByStage messages() const {
    return {.capacity = message_bytes(options_.samples * options_.positions),
            .bytes = [this](sl::Batch const& batch, int /*boundary*/, sl::Pass /*either*/) {
              return message_bytes(std::ssize(batch.samples) * options_.positions);
            }};
  }

  [[nodiscard]] std::size_t activation_bytes(PassShape const& of) const {
    return Passes::bytes_needed(config_, of) + Passes::bytes_beside(config_, of);
  }

  [[nodiscard]] sl::ShardingConfig sharding() const {
    sl::ShardingConfig config = options_.sharding;
    config.options.seed = options_.seed;
    config.options.overwrites_gradients = true;
    if constexpr (is_divisible) config.options.gives_sums = Passes::gives_sums(config_);
    return config;
  }

  /// Muon at AdamW's rates for the blocks' matrices, and the trainer's usual AdamW for the rest.
  /// Stacked experts are no matrix, and a router is an output layer.
  std::vector<sl::Optimizer<Place>*> add_muon(sl::TrainerOptions const& options) {
    auto const is_hidden = [](sl::TensorInfo const& tensor) {
      return tensor.shape.ndim() == 2 && tensor.name.starts_with(Tensors::block_prefix) &&
             !tensor.name.ends_with(".mlp.gate.weight");
    };
    auto const product = [this](sl::MatrixProduct const& p, sl::StreamRef<Place> /*ours*/) {
      // PyTorch's Muon multiplies in bf16, so TF32 is more than a 16-bit model needs.
      multiply(device_, Matrix<float>{p.a, p.rows, p.depth, 1, p.a_is_transposed},
               Matrix<float>{p.b, p.depth, p.columns, 1, p.b_is_transposed}, p.c,
               {.may_round = sizeof(Param) == 2});
    };
    adamw_ = std::make_unique<sl::AdamW<Place>>(
        *fsdp_,
        sl::AdamWOptions{.lr = options.lr,
                         .weight_decay = options.weight_decay,
                         .groups = {{.select = sl::fewer_dimensions_than(2), .weight_decay = 0.0}},
                         .only = std::not_fn(is_hidden),
                         .state_dtype = options.state_dtype});
    muon_ = std::make_unique<sl::Muon<Place>>(*fsdp_, product,
                                              sl::MuonOptions{.lr = options.lr,
                                                              .weight_decay = options.weight_decay,
                                                              .matches_adamw = true,
                                                              .only = is_hidden,
                                                              .state_dtype = options.state_dtype});
    return {adamw_.get(), muon_.get()};
  }

  /// The root, if the block was not wrapped.
  [[nodiscard]] sl::Unit unit_of(int layer) const {
    return fsdp_->unit_of(tensors_.blocks[layer].attention_in.weight);
  }

  [[nodiscard]] bool has_root(int stage) const { return fsdp_->has_stage(fsdp_->root(), stage); }

  void blocks_forward(int stage) {
    sl::Range const layers = stages_.layers_of(stage);
    for (auto layer = static_cast<int>(layers.begin); layer < layers.end; ++layer)
      fsdp_->forward(unit_of(layer), stream_,
                     [&](auto weights) { engine_->block(layer, weights); });
  }

  void blocks_backward(int stage) {
    sl::Range const layers = stages_.layers_of(stage);
    for (auto layer = static_cast<int>(layers.end) - 1; layer >= layers.begin; --layer) {
      fsdp_->backward(unit_of(layer), stream_, [&](auto weights, auto gradients) {
        engine_->block_backward(layer, weights, gradients);
      });
    }
  }

  /// The last stage returns what `finish` makes of its output, and the others null.
  template <class Finish>
  float const* run_forward(Batch const& batch, float dropout, sl::StageWork const& work,
                           Finish finish) {
    bool const is_first = work.stage == 0;
    bool const is_last = work.stage == stages_.last();
    float const* result = nullptr;
    engine_->begin_forward({work.stage, work.slot}, batch, dropout);
    if constexpr (is_divisible) {
      if (!is_first) engine_->take_input(work.input.as<float>().data());
    }
    if (has_root(work.stage)) {
      fsdp_->forward(fsdp_->root(), stream_, [&](auto root) {
        if (is_first) engine_->embed(root);
        blocks_forward(work.stage);
        if (is_last) result = finish(root);
      });
    } else {
      blocks_forward(work.stage);
    }
    if constexpr (is_divisible) {
      if (!is_last) engine_->give_output(work.output.as<float>().data());
    }
    return result;
  }

  /// Ranks take turns, so that each finds out how much memory the others have left.
  void allocate_activations() {
    Index const bytes = Passes::bytes_needed(config_, shape_);
    for (int turn = 0; turn < world_.size(); ++turn) {
      world_.host().together("the activations", [&] {
        if (turn != world_.rank()) return;
        try {
          activations_ = {bytes, stream_, world_.allocator()};
        } catch (sl::OutOfMemoryError const& error) {
          throw sl::OutOfMemoryError(
              "the activations do not fit, so lower --micro-batch or --seq",
              options_.schedule == Schedule::gpipe ? ", or use --pipeline-schedule 1f1b: " : ": ",
              error.message());
        }
      });
    }
  }

  Config config_;
  LearnerOptions options_;
  sl::Group<Place> world_;
  sl::StreamRef<Place> stream_;
  Stages stages_;
  sl::Mesh<Place> mesh_;
  Tensors tensors_;
  std::unique_ptr<sl::ShardedModel<Param, Place>> fsdp_;
  Device device_;
  // The rest comes with the trainer, whose schedule says how many micro-batches a stage keeps.
  PassShape shape_;
  sl::Buffer<std::byte, Place> activations_;
  std::unique_ptr<Passes> engine_;
  /// The trainer's. It is null for one stage.
  sl::Pipeline<Place>* pipeline_ = nullptr;
  std::unique_ptr<sl::Optimizer<Place>> adamw_;
  std::unique_ptr<sl::Optimizer<Place>> muon_;
  std::size_t state_bytes_ = 0;
  bool has_average_ = false;
};

/// Collective.
template <template <class, class> class Engine, class Device>
std::unique_ptr<Learner> make_learner(sl::Group<typename Device::Place> const& world,
                                      typename Engine<Device, float>::Config const& config,
                                      LearnerOptions const& options) {
  switch (options.sharding.param_dtype) {
    case sl::DType::bfloat16:
      return std::make_unique<ShardedLearner<Engine, Device, sl::bf16>>(world, config, options);
    case sl::DType::float16:
      return std::make_unique<ShardedLearner<Engine, Device, sl::fp16>>(world, config, options);
    default:
      return std::make_unique<ShardedLearner<Engine, Device, float>>(world, config, options);
  }
}

}  // namespace lm
