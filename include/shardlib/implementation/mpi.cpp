// The MPI transport.

#include <shardlib/comm/mpi.ipp>
#include <shardlib/comm/mpi/job.ipp>
#include <shardlib/comm/mpi/transport.ipp>
