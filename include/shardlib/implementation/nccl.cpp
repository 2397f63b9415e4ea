// The NCCL transport.

#include <shardlib/comm/nccl.ipp>
#include <shardlib/comm/nccl/job.ipp>
