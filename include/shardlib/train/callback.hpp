#pragma once

#include <shardlib/checkpoint/state.hpp>

namespace shardlib {

class Training;

/// Override the hooks that you need. They run on every rank. Those that are not about a batch may
/// make collective calls, if every rank has the callback.
class TrainerCallback {
 public:
  virtual ~TrainerCallback() = default;

  /// Once in each call of `train`, even if no step is left to take.
  virtual void train_begin(Training& /*training*/) {}
  /// Before an epoch's first step, or the first with which a call of `train` goes on in it.
  virtual void epoch_begin(Training& /*training*/) {}
  /// Around each micro-batch, on a rank that has one. In a pipeline, several have begun at once,
  /// and all end after the step's last backward, when every stage knows their losses.
  /// @{
  virtual void batch_begin(Training& /*training*/) {}
  virtual void batch_end(Training& /*training*/) {}
  /// @}
  /// Around the update. The step's number rises in between. If data of unknown length turns out to
  /// have ended, `step_begin` has no `step_end`.
  /// @{
  virtual void step_begin(Training& /*training*/) {}
  virtual void step_end(Training& /*training*/) {}
  /// @}
  /// After an epoch's last step, and also when the run stops in mid-epoch.
  virtual void epoch_end(Training& /*training*/) {}
  /// Before `train` returns. An exception skips it.
  virtual void train_end(Training& /*training*/) {}

  /// Lower ones run first, and equal ones in the order in which they were added.
  [[nodiscard]] virtual int order() const { return 0; }

  /// What checkpoints keep for it, under "callback." and these names.
  virtual State state() { return {}; }
};

}  // namespace shardlib
