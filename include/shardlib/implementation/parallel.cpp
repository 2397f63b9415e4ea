// parallel/, on CPUs.

#include <shardlib/implementation/placed.hpp>
#include <shardlib/parallel/cross_entropy.ipp>
#include <shardlib/parallel/dispatch_options.ipp>
#include <shardlib/parallel/expert_keys.ipp>
#include <shardlib/parallel/experts.ipp>
#include <shardlib/parallel/lookup.ipp>
#include <shardlib/parallel/pipeline.ipp>
#include <shardlib/parallel/pipeline_plan.ipp>
#include <shardlib/parallel/pipeline_rounds.ipp>
#include <shardlib/parallel/pipeline_schedule.ipp>
#include <shardlib/parallel/pipeline_simulation.ipp>
#include <shardlib/parallel/redistribute.ipp>
#include <shardlib/parallel/redistribution.ipp>
#include <shardlib/parallel/sampler.ipp>
#include <shardlib/parallel/vocabulary.ipp>

SHARDLIB_INSTANTIATE_PARALLEL(Cpu)
