// train/, on CPUs.

#include <shardlib/implementation/placed.hpp>
#include <shardlib/train/checkpoints.ipp>
#include <shardlib/train/options.ipp>
#include <shardlib/train/progress.ipp>
#include <shardlib/train/sampler.ipp>
#include <shardlib/train/sharding_config.ipp>
#include <shardlib/train/stop_signals.ipp>
#include <shardlib/train/trainer.ipp>
#include <shardlib/train/training.ipp>
#include <shardlib/train/training.steps.ipp>
#include <shardlib/train/validation.ipp>

SHARDLIB_INSTANTIATE_TRAIN(Cpu)
