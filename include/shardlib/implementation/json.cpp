// All the code that uses the JSON library, so that it is compiled only once.

#include <shardlib/checkpoint/format/scaling_config.ipp>
#include <shardlib/comm/trace.ipp>
#include <shardlib/core/json.ipp>
#include <shardlib/embedding/plan_file.ipp>
#include <shardlib/train/json_lines.ipp>
