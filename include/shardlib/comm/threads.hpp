#pragma once

#include <shardlib/comm/group.hpp>

namespace shardlib {

/// The same ranks, with this one's dense kernels shared among `threads`, its own included. The bits
/// do not change. It is not collective. Make models on the result, and pass its `stream()` to their
/// calls: a default stream has one thread. A `Trace` of `group` sees nothing of the result.
Group<> with_threads(Group<> const& group, int threads);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/threads.ipp>
#endif
