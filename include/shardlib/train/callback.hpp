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

  /// The first step past `step` after which it needs a pause, or `Training::endless`. It is asked
  /// after `train_begin` and after each pause, and ranks may answer differently.
  ///
  /// At a pause the GPU runs dry, and `step_end` may do anything. Any other step's `step_end` may
  /// come late, after the next step's passes and batch hooks and before its `step_begin`. It then
  /// has the right `step`, `epoch`, `report` and `losses`, but must leave the model, the optimizers
  /// and the sampler alone. A stop that it requests counts as the next step's.
  [[nodiscard]] virtual Index next_pause(Index step) const { return step + 1; }

  /// Lower ones run first, and equal ones in the order in which they were added.
  [[nodiscard]] virtual int order() const { return 0; }

  /// What checkpoints keep for it, under "callback." and these names.
  virtual State state() { return {}; }
};

}  // namespace shardlib
