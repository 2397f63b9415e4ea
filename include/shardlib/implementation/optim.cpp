// optim/, on CPUs.

#include <shardlib/implementation/placed.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/best_state.ipp>
#include <shardlib/optim/clip.ipp>
#include <shardlib/optim/dense_optimizer.ipp>
#include <shardlib/optim/ema.ipp>
#include <shardlib/optim/gradients.ipp>
#include <shardlib/optim/host_rates.ipp>
#include <shardlib/optim/loss_scaler.ipp>
#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/norm_reducer.ipp>
#include <shardlib/optim/optimizer.ipp>
#include <shardlib/optim/own_state.ipp>
#include <shardlib/optim/parameter_group.ipp>
#include <shardlib/optim/parameter_runs.ipp>
#include <shardlib/optim/row_optimizer.ipp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/optim/step.ipp>
#include <shardlib/optim/weight_copy.ipp>
#include <shardlib/optim/whole_matrices.ipp>

SHARDLIB_INSTANTIATE_OPTIM(Cpu)
