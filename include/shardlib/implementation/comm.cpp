// Groups, the transports that need no other library, and start-up.

#include <shardlib/comm/arguments.ipp>
#include <shardlib/comm/call.ipp>
#include <shardlib/comm/connect.ipp>
#include <shardlib/comm/custom.ipp>
#include <shardlib/comm/group.ipp>
#include <shardlib/comm/host_channel.ipp>
#include <shardlib/comm/launch.ipp>
#include <shardlib/comm/launcher.ipp>
#include <shardlib/comm/lineage.ipp>
#include <shardlib/comm/mesh.ipp>
#include <shardlib/comm/mesh_shape.ipp>
#include <shardlib/comm/message_transport.ipp>
#include <shardlib/comm/shm/board.ipp>
#include <shardlib/comm/shm/descriptor_socket.ipp>
#include <shardlib/comm/shm/job.ipp>
#include <shardlib/comm/shm/joined_job.ipp>
#include <shardlib/comm/shm/mapping.ipp>
#include <shardlib/comm/shm/process_job.ipp>
#include <shardlib/comm/shm/rounds.ipp>
#include <shardlib/comm/start_up/messages.ipp>
#include <shardlib/comm/start_up/store_client.ipp>
#include <shardlib/comm/start_up/store_protocol.ipp>
#include <shardlib/comm/start_up/store_server.ipp>
#include <shardlib/comm/start_up/tcp.ipp>
#include <shardlib/comm/threads.ipp>
#include <shardlib/comm/watchdog.ipp>
#include <shardlib/implementation/placed.hpp>

SHARDLIB_INSTANTIATE_COMM(Cpu)
