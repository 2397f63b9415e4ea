// Precompiled once for all cases, so it has a guard: `#pragma once` warns in a main file.
#ifndef TEST_WRONG_POLICIES_HPP
#define TEST_WRONG_POLICIES_HPP

#include <shardlib/checkpoint/save.hpp>
#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/matrix_optimizer.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/parameter_list.hpp>
#include <shardlib/train/trainer.hpp>

#endif
