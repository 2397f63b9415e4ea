// The files of checkpoints, which need no ranks.

#include <shardlib/checkpoint/disk/catalogue.ipp>
#include <shardlib/checkpoint/disk/export_folder.ipp>
#include <shardlib/checkpoint/disk/file.ipp>
#include <shardlib/checkpoint/disk/file_lock.ipp>
#include <shardlib/checkpoint/disk/file_set.ipp>
#include <shardlib/checkpoint/disk/piece_reader.ipp>
#include <shardlib/checkpoint/disk/same_model.ipp>
#include <shardlib/checkpoint/disk/shard_writer.ipp>
#include <shardlib/checkpoint/disk/staging_folder.ipp>
#include <shardlib/checkpoint/disk/tensor_index.ipp>
#include <shardlib/checkpoint/format/cast.ipp>
#include <shardlib/checkpoint/format/checksum.ipp>
#include <shardlib/checkpoint/format/layout_rule.ipp>
#include <shardlib/checkpoint/format/manifest.ipp>
#include <shardlib/checkpoint/format/model_folder.ipp>
#include <shardlib/checkpoint/format/safetensors_format.ipp>
#include <shardlib/checkpoint/format/safetensors_reader.ipp>
#include <shardlib/checkpoint/format/safetensors_writer.ipp>
#include <shardlib/checkpoint/format/shard_file.ipp>
#include <shardlib/checkpoint/format/stored_tensor.ipp>
#include <shardlib/checkpoint/format/tensor_in_file.ipp>
#include <shardlib/checkpoint/model_files.ipp>
