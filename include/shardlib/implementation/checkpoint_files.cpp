// Storage, and the files of checkpoints. None of it needs ranks.

#include <shardlib/checkpoint/disk/checkpoint_folder.ipp>
#include <shardlib/checkpoint/disk/crc_check.ipp>
#include <shardlib/checkpoint/disk/export_folder.ipp>
#include <shardlib/checkpoint/disk/file_reader.ipp>
#include <shardlib/checkpoint/disk/file_set.ipp>
#include <shardlib/checkpoint/disk/model_folder.ipp>
#include <shardlib/checkpoint/disk/same_model.ipp>
#include <shardlib/checkpoint/disk/scale_finder.ipp>
#include <shardlib/checkpoint/disk/shard_writer.ipp>
#include <shardlib/checkpoint/disk/stored_tiles.ipp>
#include <shardlib/checkpoint/disk/tensor_index.ipp>
#include <shardlib/checkpoint/disk/torch_reader.ipp>
#include <shardlib/checkpoint/format/checksum.ipp>
#include <shardlib/checkpoint/format/file_names.ipp>
#include <shardlib/checkpoint/format/layout_rule.ipp>
#include <shardlib/checkpoint/format/manifest.ipp>
#include <shardlib/checkpoint/format/safetensors_format.ipp>
#include <shardlib/checkpoint/format/safetensors_reader.ipp>
#include <shardlib/checkpoint/format/safetensors_writer.ipp>
#include <shardlib/checkpoint/format/scaled_tiles.ipp>
#include <shardlib/checkpoint/format/shard_file.ipp>
#include <shardlib/checkpoint/format/stored_tensor.ipp>
#include <shardlib/checkpoint/model_files.ipp>
#include <shardlib/storage/file.ipp>
#include <shardlib/storage/file_lock.ipp>
#include <shardlib/storage/staging_folder.ipp>
