// On a GPU the trainer hears of a step late. That must change nothing but when the host waits.

#include <shardlib/device/uploads.hpp>
#include <shardlib/storage/file.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/json_lines.hpp>
#include <shardlib/train/progress.hpp>
#include <shardlib/train/trainer.hpp>
#include <shardlib/train/validation.hpp>

#include <fstream>
#include <sstream>

#include "cuda_double/control.hpp"
#include "support/ones.hpp"

namespace pauses {
namespace {

using test::check_throws;
using test::Group;
using test::Index;

struct FillWithLoss {
  float const* loss;
  float* gradients;
  void operator()(Index i) const { gradients[i] = *loss; }
};

/// A batch's loss, and each of its gradients, is its sample's number. That travels through one
/// pinned word, which every step reuses, unless the passes overlap.
struct Run final : sl::TrainerCallback {
  Run(Group const& group, bool pauses_always, std::optional<Index> samples = 40,
      bool may_overlap = false, sl::Norm norm = sl::Norm::l2)
      : world{group},
        pauses{pauses_always},
        overlaps{may_overlap},
        sampler{samples, {.shuffle = false}},
        trainer{model.fsdp,
                model.sgd,
                sampler,
                {forward, backward, {}, {}, may_overlap},
                {.clip = {9, norm}, .warmup_steps = 3, .total_steps = 30}} {
    trainer.add(*this);
  }

  void step_begin(sl::Training& training) override { diary << '<' << training.step(); }
  void step_end(sl::Training& training) override {
    sl::StepReport const& report = training.report();
    diary << std::hexfloat << ' ' << training.epoch() << ' ' << training.step() << ' '
          << training.losses().size() << ' ' << report.loss << ' ' << report.lr << ' '
          << report.grad_norm << ' ' << report.updates << '>';
    late_ends += begun > training.step() ? 1 : 0;
    after_step();
  }
  void epoch_end(sl::Training& /*training*/) override { diary << 'e'; }
  [[nodiscard]] Index next_pause(Index step) const override {
    return pauses ? step + 1 : sl::Training::endless;
  }

  /// All that callbacks saw, and the state that is left.
  std::string story() {
    diary << model.weight() << ' ' << trainer.step() << ' ' << sampler.position();
    return diary.str();
  }

  Group world;
  bool pauses;
  bool overlaps;
  std::ostringstream diary;
  Index begun = 0;
  int late_ends = 0;
  std::function<void(sl::Batch const&)> in_forward = [](sl::Batch const& /*batch*/) {};
  std::function<void()> after_step = [] {};
  test::Ones<test::ExactFp32> model{world};
  sl::Buffer<float, sl::Pinned> staged{1, {}};
  sl::Uploads<sl::Cuda> uploads;
  sl::Buffer<float, sl::Cuda> loss{1, world.stream()};
  sl::Forward forward = [this](sl::Batch const& batch) -> sl::MicroBatch {
    *staged.data() = static_cast<float>(batch.samples[0]);
    begun = batch.step + 1;
    in_forward(batch);
    if (overlaps) {
      uploads.copy(loss.data(), staged.data(), sizeof(float), world.stream());
    } else {
      sl::Cuda::copy(loss.data(), staged.data(), sizeof(float), world.stream());
    }
    model.fsdp.idle(sl::Pass::forward, world.stream());
    return {sampler.samples() || batch.samples[0] < 9 ? 1.0F : 0.0F, loss.data()};
  };
  std::function<void(sl::Batch const&)> backward = [this](sl::Batch const& /*batch*/) {
    for (std::size_t const unit : {3U, 2U, 1U, 0U}) {
      model.fsdp.backward({unit}, world.stream(), [&](auto /*weights*/, auto gradients) {
        sl::for_each(world.stream(), 130, FillWithLoss{loss.data(), gradients[{unit}].data()});
      });
    }
  };
  sl::Sampler sampler;
  sl::Trainer<sl::Cuda> trainer;
};

/// Plays a scene with a pause after every step, and with none that the trainer can do without.
void require_same_story(Group const& world, std::optional<Index> samples,
                        std::function<void(Run&)> const& scene) {
  Run paused{world, world.rank() == 1, samples};
  scene(paused);
  CHECK(paused.late_ends == 0);
  std::string const expected = paused.story();
  for (bool const may_overlap : {false, true}) {
    Run late{world, false, samples, may_overlap};
    scene(late);
    CHECK(late.late_ends > 0);
    CHECK(late.story() == expected);
  }
}

TEST_CASE("a steady step waits only for earlier work, and never lets the GPU run dry") {
  test::once_on_ranks(2, [](Group& world) {
    cuda_double::set_schedule(cuda_double::Schedule::lazy);
    for (bool const may_overlap : {false, true}) {
      Run run{world, false, 400, may_overlap};
      sl::Throughput throughput{"samples", false};
      sl::EarlyStopping early;
      run.trainer.add(throughput);
      run.trainer.add(early);
      static_cast<void>(cuda_double::cost_of([&] { run.trainer.train(1, 1, 3); }));
      // Each forward marks the stream, and a lazy GPU runs only what some host has waited for.
      Index reached = 0;
      run.in_forward = [&](sl::Batch const& batch) {
        cuda_double::launch(world.stream().get(), [&reached, batch] { reached = batch.step; });
      };
      run.after_step = [&] { CHECK((run.begun == run.trainer.step() || reached < run.begun - 1)); };
      auto const cost = [&](Index steps) {
        return cuda_double::cost_of([&] { run.trainer.train(1, 1, run.trainer.step() + steps); });
      };
      auto const few = cost(2);
      auto const many = cost(7);
      CHECK(many.host_waits - few.host_waits == (may_overlap ? 5 : 10));
      CHECK(many.allocations == few.allocations);
      CHECK(run.late_ends == 2 + 1 + 6);
    }
  });
}

TEST_CASE("late steps keep their numbers, their rates after a skip, and the ends of their epochs") {
  test::on_ranks(2, [](Group& world) {
    for (auto const samples : {std::optional<Index>{11}, std::optional<Index>{}}) {
      require_same_story(world, samples, [](Run& run) {
        run.in_forward = [&](sl::Batch const& batch) {
          if (batch.step == 1) *run.staged.data() = std::numeric_limits<float>::infinity();
          if (batch.step != 3 || run.world.rank() != 0) return;
          CHECK(run.trainer.losses().size() == 3);
          CHECK(run.trainer.report().loss == 4.5);
        };
        run.trainer.train(2);
        run.trainer.train(4, 1, 17, 3);
        CHECK(run.trainer.report().updates == run.trainer.step() - 1);
      });
    }
  });
}

TEST_CASE(
    "a late step stands if the next pass throws, and a fault is thrown once and not counted") {
  test::once_on_ranks(2, [](Group& world) {
    require_same_story(world, 40, [](Run& run) {
      run.in_forward = [&](sl::Batch const& batch) {
        if (batch.step == 2) throw sl::FileError{"no such shard"};
      };
      check_throws<sl::FileError>([&] { run.trainer.train(); }, {"no such shard"});
      run.model.sgd.limit_overflows(2);
      run.in_forward = [&](sl::Batch const& batch) {
        if (batch.step >= 4) *run.staged.data() = std::numeric_limits<float>::infinity();
      };
      check_throws<sl::NumericError>([&] { run.trainer.train(); }, {"2 steps in a row"});
      CHECK(run.trainer.losses().size() == 5);
      run.in_forward = [](sl::Batch const& /*batch*/) {};
      CHECK(run.trainer.train(1, 1, 8).size() == 8);
    });
  });
}

TEST_CASE("a pass stops the run after its step, unless another rank has run on") {
  test::once_on_ranks(2, [](Group& world) {
    for (sl::Norm const norm : {sl::Norm::l2, sl::Norm::max}) {
      for (auto const& [may_overlap, askers, steps] :
           {std::tuple{false, 1, 3U}, {true, 2, 3U}, {true, 1, 4U}}) {
        Run run{world, false, 40, may_overlap, norm};
        bool const asks = world.size() - world.rank() <= askers;
        run.in_forward = [&](sl::Batch const& batch) {
          if (batch.step == 2 && asks) run.trainer.request_stop();
        };
        CHECK(run.trainer.train().size() == steps);
        CHECK((run.trainer.was_stopped() && run.begun == run.trainer.step()));
      }
    }
    Run hasty{world, false};
    hasty.after_step = [&] { hasty.trainer.evaluate(1, hasty.forward); };
    check_throws<sl::UsageError>([&] { hasty.trainer.train(); }, {"after step 1", "next_pause"});
  });
}

TEST_CASE("stock callbacks pause when they must, and log, save and stop as they would on time") {
  test::ScratchFolder const folder;
  test::once_on_ranks(2, [&](Group& world) {
    require_same_story(world, 40, [&, name = 'a'](Run& run) mutable {
      auto const path = folder.path() / std::string{name++};
      sl::Checkpoints checkpoints{world, path, {.every = 4}};
      sl::JsonLines log{world, path / "log"};
      sl::Validation validation{2, run.forward, 3};
      sl::EarlyStopping early{{.patience = 2}};
      for (sl::TrainerCallback* const each :
           std::initializer_list<sl::TrainerCallback*>{&checkpoints, &log, &validation, &early})
        run.trainer.add(*each);
      run.in_forward = [&](sl::Batch const& batch) {
        if (batch.samples[0] < 2 && batch.step > 0) run.begun = 0;  // it is a validation's
      };
      CHECK(run.trainer.train(1, 2).size() == 9);
      log.close();
      run.diary << std::ifstream{path / "log"}.rdbuf();
      for (std::string const& entry : sl::detail::list_folder(path)) run.diary << entry;
      run.trainer.load(path / "step-4");
    });
  });
}

}  // namespace
}  // namespace pauses
