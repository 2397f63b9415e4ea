#pragma once

#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/comm/any_group.hpp>

// What is checked across ranks before a state is written, so that no rank's values are lost.

namespace shardlib::detail {

/// Collective. Throws unless the primary shards hold each element once. One number a rank travels.
void require_covered(HostChannel const& host, Listing const& listing);

/// Collective. Throws if replicas differ, because only one of them would be saved.
void require_equal_replicas(AnyGroup const& group, Listing const& listing);

/// Collective. The values to save, as text. It throws if ranks differ in one.
Values agreed_values(HostChannel const& host, Listing const& listing);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/replicas.ipp>
#endif
