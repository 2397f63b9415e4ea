#include <algorithm>

#include "lm/data/dataset.hpp"

namespace lm {
namespace {

/// At least one where there is room for it, and never all.
Index count_held_out(Index samples, double fraction) {
  if (fraction == 0 || samples < 2) return 0;
  auto const share = static_cast<Index>(fraction * static_cast<double>(samples));
  return std::clamp<Index>(share, 1, samples - 1);
}

}  // namespace

Dataset::Dataset(DataOptions const& options, Index positions, int vocabulary)
    : file_{options.path, options.format, vocabulary}, positions_{positions} {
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

Batch Dataset::read(std::span<Index const> samples, Index first, std::span<Token> storage) const {
  std::size_t used = 0;
  for (Index const sample : samples) {
    for (Index i = 0; i <= positions_; ++i)
      storage[used++] = file_[(first + sample) * positions_ + i];
  }
  return {storage.first(used), positions_};
}

}  // namespace lm
