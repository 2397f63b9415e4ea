#pragma once

/// @file
/// All that needs no CUDA, NCCL or MPI. A file compiles sooner if it includes only what it uses.

#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/comm/connect.hpp>
#include <shardlib/comm/custom.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/mesh.hpp>
#include <shardlib/comm/threads.hpp>
#include <shardlib/comm/trace.hpp>
#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/embedding/row_gradient_log.hpp>
#include <shardlib/interop/dlpack.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/best_state.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/parameter_list.hpp>
#include <shardlib/tensor/reshard.hpp>
#include <shardlib/train/checkpoints.hpp>
#include <shardlib/train/config.hpp>
#include <shardlib/train/json_lines.hpp>
#include <shardlib/train/maybe_shard.hpp>
#include <shardlib/train/progress.hpp>
#include <shardlib/train/trainer.hpp>
#include <shardlib/train/validation.hpp>
