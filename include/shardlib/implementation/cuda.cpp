// The host's side of every folder on GPUs. It needs no nvcc, since kernels.cu has what it launches.

#include <shardlib/comm/mesh.ipp>
#include <shardlib/comm/native.ipp>
#include <shardlib/comm/ordered.ipp>
#include <shardlib/comm/reduction.ipp>
#include <shardlib/embedding/block_store.ipp>
#include <shardlib/embedding/dense_tables.ipp>
#include <shardlib/embedding/lookup.ipp>
#include <shardlib/embedding/maybe_shard.ipp>
#include <shardlib/embedding/row_cache.ipp>
#include <shardlib/embedding/sharded_tables.ipp>
#include <shardlib/embedding/weighing.ipp>
#include <shardlib/fsdp/flat_param_handle.ipp>
#include <shardlib/fsdp/sharding.ipp>
#include <shardlib/fsdp/sharding.passes.ipp>
#include <shardlib/implementation/kernels.hpp>
#include <shardlib/optim/best_state.ipp>
#include <shardlib/optim/clip.ipp>
#include <shardlib/optim/dense_optimizer.ipp>
#include <shardlib/optim/ema.ipp>
#include <shardlib/optim/gradients.ipp>
#include <shardlib/optim/loss_scaler.ipp>
#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/norm_reducer.ipp>
#include <shardlib/optim/optimizer.ipp>
#include <shardlib/optim/own_state.ipp>
#include <shardlib/optim/row_optimizer.ipp>
#include <shardlib/optim/step.ipp>
#include <shardlib/optim/weight_copy.ipp>
#include <shardlib/parallel/cross_entropy.ipp>
#include <shardlib/parallel/experts.ipp>
#include <shardlib/parallel/lookup.ipp>
#include <shardlib/parallel/pipeline.ipp>
#include <shardlib/parallel/redistribute.ipp>
#include <shardlib/parallel/sampler.ipp>
#include <shardlib/tensor/flat_storage.ipp>
#include <shardlib/train/trainer.ipp>

SHARDLIB_KERNELS(extern)

SHARDLIB_INSTANTIATE_REDUCTIONS(Cuda)
SHARDLIB_INSTANTIATE_COMM(Cuda)
SHARDLIB_INSTANTIATE_TENSOR(Cuda)
SHARDLIB_INSTANTIATE_FSDP(Cuda)
SHARDLIB_INSTANTIATE_PARALLEL(Cuda)
SHARDLIB_INSTANTIATE_OPTIM(Cuda)
SHARDLIB_INSTANTIATE_EMBEDDING(Cuda)
SHARDLIB_INSTANTIATE_TRAIN(Cuda)
