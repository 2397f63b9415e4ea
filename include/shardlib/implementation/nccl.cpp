// The NCCL transport.

#include <shardlib/comm/nccl.ipp>
#include <shardlib/comm/nccl/communicator.ipp>
#include <shardlib/comm/nccl/job.ipp>
#include <shardlib/comm/nccl/transport.ipp>
