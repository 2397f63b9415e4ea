// Tables and lookups, on CPUs.

#include <shardlib/embedding/batch_shape.ipp>
#include <shardlib/embedding/block_store.ipp>
#include <shardlib/embedding/dense_tables.ipp>
#include <shardlib/embedding/lookup.ipp>
#include <shardlib/embedding/maybe_shard.ipp>
#include <shardlib/embedding/open/row_holds.ipp>
#include <shardlib/embedding/open/row_moves.ipp>
#include <shardlib/embedding/row_cache.ipp>
#include <shardlib/embedding/sharded_tables.ipp>
#include <shardlib/embedding/table_layout.ipp>
#include <shardlib/embedding/tables.ipp>
#include <shardlib/embedding/weighing.ipp>
#include <shardlib/implementation/placed.hpp>

SHARDLIB_INSTANTIATE_EMBEDDING(Cpu)
