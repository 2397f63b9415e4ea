/** @file
 * The C99 interface. Include this header, and not its parts under c_api/. One C++ file of the
 * program includes <shardlib/interop/c_implementation.hpp>, or for GPUs one CUDA file includes
 * <shardlib/interop/c_implementation_cuda.cuh>.
 *
 * - A function returns SHARDLIB_OK, or an error code and leaves its results unwritten.
 * - A handle is a number that is never reused. Zero, or one that was destroyed, is an error.
 * - An object keeps what it was made from alive, so handles can be destroyed in any order.
 * - Options that are zero, or a null pointer to them, mean the defaults unless stated. An option
 *   that is on by default is turned off with SHARDLIB_OFF.
 * - Texts and arrays that a call is given are not used after it returns, unless stated.
 * - `patterns` pick tensors by name, as a shell picks files: "*.bias h.0.*". Spaces part them. One
 *   that starts with ! leaves names out: of those that the others pick, or else of all.
 * - A `stream` is a cudaStream_t. Null is the group's own, kept in order with CUDA's default
 *   stream. CPUs ignore it.
 * - All ranks make the calls that are marked collective, in one order, from one thread at a time.
 * - Each function has the contract of the C++ call that it is named for.
 */
#ifndef SHARDLIB_INTEROP_C_H
#define SHARDLIB_INTEROP_C_H

#include <shardlib/core/version.h>
#include <shardlib/interop/c_api/activations.h>
#include <shardlib/interop/c_api/checkpoints.h>
#include <shardlib/interop/c_api/common.h>
#include <shardlib/interop/c_api/fsdp.h>
#include <shardlib/interop/c_api/groups.h>
#include <shardlib/interop/c_api/meshes.h>
#include <shardlib/interop/c_api/optimizers.h>
#include <shardlib/interop/c_api/tables.h>
#include <shardlib/interop/c_api/tensors.h>
#include <shardlib/interop/c_api/transfers.h>

#endif
