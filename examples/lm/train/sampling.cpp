#include <algorithm>
#include <cmath>
#include <numeric>

#include "lm/train/sampling.hpp"

namespace lm {
namespace {

constexpr float temperature = 0.8F;

/// Contexts are padded to a multiple of this, because each new shape costs a CPU new code.
constexpr Index context_step = 32;

/// It overwrites the logits.
Token draw(std::span<float> logits, float uniform) {
  float const peak = *std::ranges::max_element(logits);
  for (float& logit : logits) logit = std::exp((logit - peak) / temperature);
  double left = uniform * std::accumulate(logits.begin(), logits.end(), 0.0);
  Token token = 0;
  for (; token + 1 < std::ssize(logits) && left >= logits[token]; ++token) left -= logits[token];
  return token;
}

/// Attention is causal, so the padding changes nothing.
Token continuation(Learner& learner, std::span<Token const> tokens, Index max_positions,
                   Index choices, float uniform) {
  Index const used = std::min<Index>(std::ssize(tokens), max_positions);
  Index const positions =
      std::min((used + context_step - 1) / context_step * context_step, max_positions);
  std::vector<Token> context(positions + 1);
  std::ranges::copy(tokens.last(used), context.begin());
  return learner.next_token({context, positions}, used - 1, choices,
                            [&](std::span<float> logits) { return draw(logits, uniform); });
}

}  // namespace

std::vector<Token> sample(Job const& job, Learner& learner) {
  Options const& options = job.options;
  if (options.sample_tokens == 0) return {};
  sl::Scope const gathered = learner.keep_gathered();
  if (!learner.predicts()) return {};
  int const vocabulary = job.model.sizes().vocabulary;
  bool const is_text = options.data.format == TokenFormat::text;
  Index const choices = is_text ? std::min(vocabulary, 256) : vocabulary;
  sl::RandomKey const key{options.learner.seed, "sample"};
  std::vector<Token> tokens{job.dataset.file()[0]};
  for (Index i = 1; i < options.sample_tokens; ++i) {
    tokens.push_back(
        continuation(learner, tokens, options.learner.positions, choices, key.uniform(i)));
  }
  return tokens;
}

}  // namespace lm
