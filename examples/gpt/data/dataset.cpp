#include <algorithm>

#include "gpt/data/dataset.hpp"
#include "gpt/data/permutation.hpp"

namespace gpt {
namespace {

/// At least one where there is room for it, and never all.
Index count_held_out(Index samples, double fraction) {
  if (fraction == 0 || samples < 2) return 0;
  auto const share = static_cast<Index>(fraction * static_cast<double>(samples));
  return std::clamp<Index>(share, 1, samples - 1);
}

}  // namespace

Dataset::Dataset(DataOptions const& options, Index positions, int vocabulary, std::uint64_t seed)
    : file_{options.path, options.format},
      positions_{positions},
      shuffles_{options.shuffles},
      key_{seed, "shuffle"} {
  if (file_.size() <= positions) {
    throw sl::FileError("'", file_.name(), "' is too short: it has ", file_.size(),
                        " tokens, and one sample needs ", positions + 1,
                        ". Use more text, or a lower --seq.");
  }
  file_.require_in_vocabulary(vocabulary);
  Index const samples = (file_.size() - 1) / positions;
  held_out_ = count_held_out(samples, options.held_out_fraction);
  training_ = samples - held_out_;
}

template <class SampleAt>
Batch Dataset::gather(sl::Range places, std::span<Token> storage, SampleAt sample_at) const {
  std::size_t used = 0;
  for (Index place = places.begin; place < places.end; ++place) {
    Index const first = sample_at(place) * positions_;
    for (Index i = 0; i <= positions_; ++i) storage[used++] = file_[first + i];
  }
  return {storage.first(used), positions_};
}

Batch Dataset::training(sl::Range places, std::span<Token> storage) const {
  return gather(places, storage, [this](Index place) {
    Index const in_epoch = place % training_;
    return shuffles_ ? permute(key_.fork(place / training_), training_, in_epoch) : in_epoch;
  });
}

Batch Dataset::held_out(sl::Range samples, std::span<Token> storage) const {
  return gather(samples, storage, [this](Index sample) { return training_ + sample; });
}

}  // namespace gpt
