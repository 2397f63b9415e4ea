// core/, and the host's part of device/.

#include <shardlib/core/box_geometry.ipp>
#include <shardlib/core/box_index.ipp>
#include <shardlib/core/dtype.ipp>
#include <shardlib/core/error.ipp>
#include <shardlib/core/json_limits.ipp>
#include <shardlib/core/text.ipp>
#include <shardlib/device/allocator.ipp>
#include <shardlib/device/cpu.ipp>
#include <shardlib/device/host_id.ipp>
#include <shardlib/device/host_memory.ipp>

char const shardlib::detail::bodies = 0;
