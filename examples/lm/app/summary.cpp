#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>

#include "lm/app/summary.hpp"
#include "lm/model/stages.hpp"

namespace lm {
namespace {

std::string fixed(double value, int decimals) {
  return (std::ostringstream{} << std::fixed << std::setprecision(decimals) << value).str();
}

std::string mebibytes(std::size_t bytes) {
  return fixed(static_cast<double>(bytes) / (1 << 20), 1);
}

std::string counted(Index count, std::string const& noun) {
  return std::to_string(count) + ' ' + noun + (count == 1 ? "" : "s");
}

/// It is empty if all ranks are data ranks.
std::string describe_mesh(LearnerOptions const& learner, int ranks) {
  int const data = learner.data_ranks(ranks) / learner.expert_ranks;
  if (data == ranks) return "";
  std::ostringstream text;
  text << " (";
  if (learner.pipeline_ranks > 1) text << learner.pipeline_ranks << " pipeline x ";
  text << data << " data";
  if (learner.expert_ranks > 1) text << " x " << learner.expert_ranks << " expert";
  if (learner.tensor_ranks > 1) {
    text << " x " << learner.tensor_ranks << " tensor"
         << (learner.sequence_parallel ? ", sequence parallel" : "");
  }
  return text.str() + ')';
}

void print_pipeline(Job const& job, Index rounds) {
  LearnerOptions const& learner = job.options.learner;
  std::cout << "pipeline: " << name_of(learner.schedule) << ", " << learner.stages()
            << " stages of";
  Stages const stages{job.model.sizes().layers, learner.stages()};
  for (int stage = 0; stage < stages.count(); ++stage)
    std::cout << (stage == 0 ? " " : " + ") << stages.layers_of(stage).size();
  std::cout << " layers, " << rounds << (rounds == 1 ? " micro-batch" : " micro-batches")
            << " a step\n";
  if (rounds >= learner.pipeline_ranks) return;
  std::cout << "note: with fewer micro-batches than ranks, a pipeline is idle most of the time. "
               "Lower --micro-batch or raise --global-batch to fill it.\n";
}

std::size_t total_of(Footprint const& rank) { return rank.state + rank.buffers + rank.activations; }

}  // namespace

std::string describe_data_order(Job const& job) {
  LearnerOptions const& learner = job.options.learner;
  return std::to_string(job.dataset.training_samples()) + " samples of " +
         std::to_string(learner.positions) + " tokens, " +
         (job.options.data.shuffles ? "shuffled by seed " + std::to_string(learner.seed)
                                    : "unshuffled");
}

std::string describe_data(Job const& job) {
  return describe_data_order(job) + ", from a file with the checksum " + job.data_checksum;
}

std::string describe_flags(Job const& job) {
  Options const& options = job.options;
  std::ostringstream text;
  text << std::boolalpha << describe_data(job) << "\nfirst weights with the checksum "
       << job.weights_checksum << '\n'
       << options.settings << "--heads " << job.model.sizes().heads;
  for (auto const& [key, value] : job.model.arithmetic()) text << '\n' << key << ' ' << value;
  text << "\nno --init " << options.learner.init.empty() << "\nno --export "
       << options.export_folder.empty() << "\nno --checkpoint " << options.checkpoint_folder.empty()
       << "\n--resume " << options.resumes << "\nno --trace " << options.trace.empty()
       << "\n--grains " << (options.grains ? std::to_string(*options.grains) : "unset");
  return text.str();
}

void print_job(Job const& job, int ranks) {
  Options const& options = job.options;
  LearnerOptions const& learner = options.learner;
  Sizes const& sizes = job.model.sizes();
  std::cout << "model: " << counted(sizes.layers, "layer") << ", " << counted(sizes.heads, "head")
            << ", width " << sizes.width << ", vocabulary " << sizes.vocabulary << ", "
            << (job.model.experts() > 0 ? counted(job.model.experts(), "expert") + ", " : "")
            << job.model.parameters() << " parameters\n";
  std::cout << "data: " << counted(job.dataset.training_samples(), "sample") << " of "
            << counted(learner.positions, "token") << " to train on, "
            << job.dataset.held_out_samples() << " held out\n";
  std::cout << "ranks: " << ranks << describe_mesh(learner, ranks) << ", "
            << to_string(learner.sharding.options.strategy) << ", "
            << to_string(learner.sharding.param_dtype) << " parameters, "
            << to_string(learner.sharding.reduce_dtype) << " reductions"
            << (learner.grains > 0 ? ", " + counted(learner.grains, "grain") : "") << '\n';
  int const data_ranks = learner.data_ranks(ranks);
  if (learner.pipeline_ranks > 1)
    print_pipeline(job, options.trainer.rounds(learner.samples, data_ranks));
  Index const micro_batches = options.trainer.rounds(learner.samples, 1);
  if (micro_batches < data_ranks) {
    std::cout << "note: a step has work for only "
              << counted(micro_batches * (ranks / data_ranks), "rank")
              << ". Lower --micro-batch or raise --global-batch to use them all.\n";
  }
  if (!job.model_files.left_out.empty() && !options.export_folder.empty()) {
    std::cout << "note: the export leaves out "
              << sl::printable(sl::detail::join(job.model_files.left_out)) << '\n';
  }
  if (options.data.format == TokenFormat::text && !learner.init.empty() && sizes.vocabulary > 256) {
    std::cout << "note: --text takes bytes as ids, which may not be this model's tokens. "
                 "tokenize_text.py makes a file for --tokens.\n";
  }
}

void print_memory(Job const& job, std::span<Footprint const> ranks) {
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    Footprint const& own = ranks[rank];
    std::cout << "rank " << rank << " memory: " << mebibytes(total_of(own)) << " MiB (state "
              << mebibytes(own.state) << ", buffers " << mebibytes(own.buffers) << ", activations "
              << mebibytes(own.activations) << "); unsharded " << mebibytes(own.unsharded)
              << " MiB\n";
  }
  if (job.options.learner.pipeline_ranks == 1 && job.options.learner.expert_ranks == 1) return;
  auto const most = std::ranges::max_element(ranks, {}, total_of);
  std::cout << "most memory: " << mebibytes(total_of(*most)) << " MiB, on rank "
            << most - ranks.begin() << '\n';
}

void print_ending(sl::Training const& training, Index skipped, Index steps) {
  if (training.was_interrupted()) {
    std::cout << "stopped by a signal after step " << training.step() << ". Go on with --resume.\n";
  } else if (training.was_stopped()) {
    std::cout << "stopped after step " << training.step()
              << ": the held-out loss no longer falls\n";
  }
  // A loss scaler finds its scale by overflowing now and then.
  if (skipped == 0 || (training.report().loss_scale != 1 && skipped < steps)) return;
  std::cerr << "warning: " << skipped << " of " << counted(steps, "step")
            << " changed nothing, because the gradient was not finite. Lower --lr, or use "
               "bfloat16 or float32.\n";
}

void print_held_out_loss(Job const& job, Index samples, double loss) {
  if (samples > 0) {
    std::cout << "held-out loss: " << fixed(loss, 6) << " over " << counted(samples, "sample")
              << '\n';
  } else if (job.options.data.held_out_fraction > 0 && job.options.evaluation_samples > 0) {
    std::cout << "nothing was held out: the file has room for only one sample\n";
  }
}

void print_sample(Job const& job, std::span<Token const> tokens) {
  if (tokens.empty()) return;
  bool const is_text = job.options.data.format == TokenFormat::text;
  std::string text;
  for (Token const token : tokens) {
    if (!is_text && !text.empty()) text += ' ';
    text += is_text ? std::string(1, static_cast<char>(token)) : std::to_string(token);
  }
  std::cout << "sample:\n" << sl::printable(text, "\n\t") << '\n';
}

}  // namespace lm
