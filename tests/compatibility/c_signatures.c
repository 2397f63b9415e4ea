/* The signatures of the functions of c.h that c_test.c does not call. It only has to compile and to
 * link, which also shows that the library exports them. tests/interop tests what they do. */

#include <shardlib/interop/c.h>

#define PIN(name, ...) int (*const pinned_##name)(__VA_ARGS__) = shardlib_##name

typedef DLTensor const* Array;
typedef int (*Work)(void*);
typedef double (*Rate)(void*, double);
typedef char const* (*Rename)(void*, char const*);
typedef void (*Update)(void*, shardlib_parameter const*, size_t, int64_t, void*);

PIN(model_add_frozen, shardlib_model, char const*, int, int, int64_t const*, size_t*);
PIN(fsdp_prefetch, shardlib_fsdp, size_t);
PIN(fsdp_set_frozen, shardlib_fsdp, char const*);
PIN(fsdp_begin_no_sync, shardlib_fsdp);
PIN(fsdp_end_no_sync, shardlib_fsdp);
PIN(fsdp_begin_keep_gathered, shardlib_fsdp);
PIN(fsdp_end_keep_gathered, shardlib_fsdp);
PIN(fsdp_purge, shardlib_fsdp);
PIN(fsdp_shard_to_dlpack, shardlib_fsdp, size_t, int, shardlib_shard*, DLManagedTensor**);
PIN(fsdp_end_access, shardlib_fsdp, int, void*);
PIN(fsdp_free_gradient_shards, shardlib_fsdp);
PIN(fsdp_gradient_slice, shardlib_fsdp, size_t, int64_t*, int64_t*);
PIN(fsdp_finish_backward_into, shardlib_fsdp, size_t, void*, int, void*);
PIN(mesh_create, shardlib_group, shardlib_mesh_axis const*, size_t, shardlib_mesh*);
PIN(mesh_along, shardlib_mesh, char const*, shardlib_group*);
PIN(mesh_coordinate, shardlib_mesh, char const*, int*);
PIN(mesh_destroy, shardlib_mesh);
PIN(even_share, int64_t, int, int, int64_t*, int64_t*);
PIN(model_place, shardlib_model, size_t, shardlib_layout const*);
PIN(fsdp_create_on_mesh, shardlib_mesh, shardlib_model, shardlib_fsdp_options const*,
    shardlib_fsdp*);
PIN(fsdp_data_group, shardlib_fsdp, shardlib_group*);
PIN(fsdp_local, shardlib_fsdp, size_t, shardlib_local_tensor*);
PIN(redistributor_create, shardlib_group, shardlib_redistributor*);
PIN(redistribute, shardlib_redistributor, Array, Array, shardlib_redistribution const*, void*);
PIN(redistributor_destroy, shardlib_redistributor);
PIN(split_lookup_create, shardlib_group, shardlib_vocabulary const*, int64_t, int64_t const*,
    shardlib_split_lookup*);
PIN(split_lookup_forward, shardlib_split_lookup, Array, Array, Array, void*);
PIN(split_lookup_backward, shardlib_split_lookup, Array, Array, Array, int, void*);
PIN(split_lookup_destroy, shardlib_split_lookup);
PIN(cross_entropy_create, shardlib_group, shardlib_vocabulary const*, int64_t, int64_t const*,
    shardlib_cross_entropy*);
PIN(cross_entropy_forward, shardlib_cross_entropy, Array, Array, float*, Array, void*);
PIN(cross_entropy_backward, shardlib_cross_entropy, Array, Array, float const*, Array, void*);
PIN(cross_entropy_destroy, shardlib_cross_entropy);
PIN(split_sampler_create, shardlib_group, shardlib_vocabulary const*, shardlib_split_sampler*);
PIN(split_sampler_draw, shardlib_split_sampler, Array, int64_t, Array, float,
    shardlib_random_key const*, void*);
PIN(split_sampler_destroy, shardlib_split_sampler);
PIN(activation_uniform, shardlib_group, shardlib_random_key const*, int, int64_t const*, int,
    int64_t, int64_t, Array, void*);
PIN(group_with_threads, shardlib_group, int, shardlib_group*);
PIN(adamw_update, shardlib_group, shardlib_adamw_piece const*, size_t, void*);
PIN(host_all_gather, shardlib_group, char const*, void const*, size_t, void*);
PIN(fsdp_begin_access, shardlib_fsdp, void*, shardlib_shard const**, size_t*);
PIN(fsdp_end_write, shardlib_fsdp, void*);
PIN(plan_tables, shardlib_table const*, size_t, shardlib_planner_options const*, shardlib_plan*);
PIN(plan_load, char const*, shardlib_plan*);
PIN(plan_save, shardlib_plan, char const*);
PIN(plan_describe, shardlib_plan, char const**);
PIN(tables_create, shardlib_group, shardlib_table const*, size_t, shardlib_tables_options const*,
    shardlib_tables*);
PIN(tables_plan, shardlib_tables, shardlib_plan*);
PIN(tables_begin_backward_pass, shardlib_tables, float, float const*, int, void*);
PIN(tables_begin_access, shardlib_tables, void*, shardlib_shard const**, size_t*);
PIN(tables_end_write, shardlib_tables, void*);
PIN(tables_shard_to_dlpack, shardlib_tables, size_t, shardlib_shard*, DLManagedTensor**);
PIN(tables_keep_gradients, shardlib_tables);
PIN(tables_count_touched_rows, shardlib_tables, size_t, int64_t*);
PIN(tables_copy_gradient, shardlib_tables, size_t, DLTensor const*, DLTensor const*, void*);
PIN(tables_clear_gradients, shardlib_tables, void*);
PIN(lookup_output_to_dlpack, shardlib_lookup, DLManagedTensor**);
PIN(lookup_gradient_to_dlpack, shardlib_lookup, DLManagedTensor**);
PIN(lookup_create, shardlib_tables, shardlib_lookup*);
PIN(lookup_forward, shardlib_lookup, shardlib_bags const*, void*);
PIN(lookup_send_ids, shardlib_lookup, shardlib_bags const*);
PIN(lookup_look_up, shardlib_lookup);
PIN(lookup_return_rows, shardlib_lookup, void*);
PIN(lookup_acquire_gradients, shardlib_lookup, void*);
PIN(lookup_output, shardlib_lookup, char const*, shardlib_rows*);
PIN(lookup_gradient, shardlib_lookup, char const*, shardlib_rows*);
PIN(lookup_backward, shardlib_lookup, void*);
PIN(plan_destroy, shardlib_plan);
PIN(tables_destroy, shardlib_tables);
PIN(lookup_destroy, shardlib_lookup);
PIN(tables_cache_report, shardlib_tables, char const*, shardlib_cache_report*);
PIN(tables_id_counts, shardlib_tables, char const*, shardlib_id_counts*);
PIN(lookup_create_with, shardlib_tables, shardlib_lookup_options const*, shardlib_lookup*);
PIN(lookup_send_ids_after, shardlib_lookup, shardlib_bags const*, void*);
PIN(optimizer_create_dense, shardlib_tables, shardlib_optimizer_options const*,
    shardlib_optimizer*);
PIN(state_quantized_rows, shardlib_state, char const*, int, shardlib_state*);
PIN(optimizer_create_sparse, shardlib_tables, shardlib_sparse_options const*, shardlib_optimizer*);
PIN(optimizer_set_rates, shardlib_optimizer, Rate, void*, void*);
PIN(step_together, shardlib_optimizer const*, size_t, shardlib_clip const*, void*,
    shardlib_step_report*);
PIN(discard_together, shardlib_optimizer const*, size_t, void*);
PIN(updater_create, shardlib_fsdp, shardlib_updater_options const*, shardlib_updater*);
PIN(updater_step, shardlib_updater, Update, void*, void*, shardlib_step_report*);
PIN(updater_discard, shardlib_updater, void*);
PIN(scaler_create, shardlib_group, shardlib_scaler_options const*, shardlib_scaler*);
PIN(scaler_scale, shardlib_scaler, void*, float const**);
PIN(optimizer_use_scaler, shardlib_optimizer, shardlib_scaler const*);
PIN(updater_use_scaler, shardlib_updater, shardlib_scaler const*);
PIN(ema_create, shardlib_fsdp, shardlib_ema_options const*, shardlib_ema*);
PIN(ema_follow_step, shardlib_ema, shardlib_optimizer, void*);
PIN(ema_update, shardlib_ema, void*);
PIN(ema_swapped_in, shardlib_ema, Work, void*, void*);
PIN(ema_reset, shardlib_ema, void*);
PIN(ema_restore, shardlib_ema, void*);
PIN(updater_destroy, shardlib_updater);
PIN(scaler_destroy, shardlib_scaler);
PIN(ema_destroy, shardlib_ema);
PIN(state_add_updater, shardlib_state, shardlib_updater);
PIN(state_add_scaler, shardlib_state, shardlib_scaler);
PIN(state_add_ema, shardlib_state, shardlib_ema);
PIN(state_add_tables, shardlib_state, shardlib_tables);
PIN(state_add_double, shardlib_state, char const*, double*);
PIN(state_add_replicated, shardlib_state, char const*, DLTensor const*);
PIN(state_add_shard, shardlib_state, shardlib_shard const*, char const* const*, size_t);
PIN(state_add_per_rank, shardlib_state, char const*, DLTensor const*);
PIN(state_add_state, shardlib_state, shardlib_state);
PIN(state_subset, shardlib_state, char const*, shardlib_state*);
PIN(state_prefixed, shardlib_state, char const*, shardlib_state*);
PIN(state_renamed, shardlib_state, Rename, void*, shardlib_state*);
PIN(state_cast_to, shardlib_state, int, shardlib_state*);
PIN(state_viewed, shardlib_state, int, shardlib_state*);
PIN(state_block_scaled, shardlib_state, char const*, int64_t, int64_t, shardlib_state*);
PIN(state_rename, shardlib_state, char const*, char const*);
PIN(state_split, shardlib_state, char const*, int, char const* const*, int64_t const*, size_t);
PIN(state_join, shardlib_state, char const* const*, size_t, int, char const*);
PIN(state_unstack, shardlib_state, char const*, int, char const*);
PIN(state_stack, shardlib_state, char const*, int, char const*);
PIN(state_transpose, shardlib_state, char const*, int, int);
PIN(state_trim, shardlib_state, char const*, int, int64_t);
PIN(state_pad, shardlib_state, char const*, int, int64_t);
PIN(save_with, shardlib_state, char const*, shardlib_save_options const*, void*);
PIN(load_with, shardlib_state, char const*, shardlib_load_options const*, void*,
    shardlib_load_report*);
PIN(export_weights_with, shardlib_state, char const*, shardlib_export_options const*, void*);
PIN(run_create, shardlib_group, char const*, shardlib_run_options const*, shardlib_run*);
PIN(run_newest, shardlib_run, int64_t*);
PIN(run_best, shardlib_run, int64_t*);
PIN(run_path_of, shardlib_run, int64_t, char const**);
PIN(run_save, shardlib_run, int64_t, shardlib_state, shardlib_save_options const*, void*);
PIN(run_save_in_background, shardlib_run, int64_t, shardlib_state, shardlib_save_options const*,
    void*);
PIN(run_wait, shardlib_run);
PIN(files_open, char const*, shardlib_files*);
PIN(files_tensors, shardlib_files, shardlib_stored_tensor const**, size_t*);
PIN(files_values, shardlib_files, char const* const**, char const* const**, size_t*);
PIN(files_read, shardlib_files, char const*, int64_t, int64_t, float*);
PIN(run_destroy, shardlib_run);
PIN(files_destroy, shardlib_files);
