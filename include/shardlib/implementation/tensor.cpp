// tensor/, on CPUs.

#include <shardlib/implementation/placed.hpp>
#include <shardlib/tensor/flat_storage.ipp>
#include <shardlib/tensor/layout_check.ipp>
#include <shardlib/tensor/mesh_layout.ipp>
#include <shardlib/tensor/metadata.ipp>
#include <shardlib/tensor/model.ipp>
#include <shardlib/tensor/offload_plan.ipp>
#include <shardlib/tensor/segment_sorter.ipp>
#include <shardlib/tensor/shard_placement.ipp>
#include <shardlib/tensor/source_status.ipp>
#include <shardlib/tensor/spec.ipp>

SHARDLIB_INSTANTIATE_TENSOR(Cpu)
