// Saving, loading and exporting.

#include <shardlib/checkpoint/background.ipp>
#include <shardlib/checkpoint/block_scaled.ipp>
#include <shardlib/checkpoint/entries.ipp>
#include <shardlib/checkpoint/export.ipp>
#include <shardlib/checkpoint/holdings_of.ipp>
#include <shardlib/checkpoint/listed_tensor.ipp>
#include <shardlib/checkpoint/listing.ipp>
#include <shardlib/checkpoint/load.ipp>
#include <shardlib/checkpoint/mapping/name_pattern.ipp>
#include <shardlib/checkpoint/mapping/rule.ipp>
#include <shardlib/checkpoint/merge.ipp>
#include <shardlib/checkpoint/run_folder.ipp>
#include <shardlib/checkpoint/save.ipp>
#include <shardlib/checkpoint/state.ipp>
#include <shardlib/checkpoint/state_dict.ipp>
#include <shardlib/checkpoint/steps/commit.ipp>
#include <shardlib/checkpoint/steps/export_steps.ipp>
#include <shardlib/checkpoint/steps/folder_steps.ipp>
#include <shardlib/checkpoint/steps/guards.ipp>
#include <shardlib/checkpoint/steps/load_plan.ipp>
#include <shardlib/checkpoint/steps/loader.ipp>
#include <shardlib/checkpoint/steps/replicas.ipp>
#include <shardlib/checkpoint/steps/run_index.ipp>
#include <shardlib/checkpoint/steps/save_job.ipp>
#include <shardlib/checkpoint/steps/save_plan.ipp>
#include <shardlib/checkpoint/tensor_files.ipp>
