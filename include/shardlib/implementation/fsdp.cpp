// fsdp/, on CPUs.

#include <shardlib/fsdp/estimate.ipp>
#include <shardlib/fsdp/flat_layout.ipp>
#include <shardlib/fsdp/flat_param_handle.ipp>
#include <shardlib/fsdp/flat_slices.ipp>
#include <shardlib/fsdp/initialiser.ipp>
#include <shardlib/fsdp/lent_unit.ipp>
#include <shardlib/fsdp/mesh_roles.ipp>
#include <shardlib/fsdp/plan.ipp>
#include <shardlib/fsdp/replica_check.ipp>
#include <shardlib/fsdp/replica_gradients.ipp>
#include <shardlib/fsdp/set_up.ipp>
#include <shardlib/fsdp/sharding.ipp>
#include <shardlib/fsdp/sharding.passes.ipp>
#include <shardlib/fsdp/tensor_class.ipp>
#include <shardlib/fsdp/unit_layout.ipp>
#include <shardlib/fsdp/wrap.ipp>
#include <shardlib/implementation/placed.hpp>

SHARDLIB_INSTANTIATE_FSDP(Cpu)
