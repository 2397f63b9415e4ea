/* The numbers and layouts of c.h, which programs in other languages copy. It only has to compile.
 */

#include <shardlib/interop/c.h>

/* C99 has no static_assert, but refuses an array of negative size. */
#define PIN(condition) extern char pinned[(condition) ? 1 : -1]
#define SIZE(type, bytes) PIN(sizeof(shardlib_##type) == (bytes))
// NOLINTBEGIN(bugprone-sizeof-expression): the size of a field that is a pointer is meant.
#define FIELD(type, field, offset, bytes)             \
  PIN(offsetof(shardlib_##type, field) == (offset) && \
      sizeof(((shardlib_##type*)0)->field) == (bytes))

PIN(SHARDLIB_VERSION >= 1000);
PIN(SHARDLIB_OFF == -2147483647 - 1);
PIN(SHARDLIB_MAX_STATES == 4);
PIN(SHARDLIB_REPLICATED == -2147483647 - 1);

extern enum shardlib_status any_status;
PIN(SHARDLIB_OK == 0);
PIN(SHARDLIB_ERROR_USAGE == 1);
PIN(SHARDLIB_ERROR_SHAPE == 2);
PIN(SHARDLIB_ERROR_OUT_OF_MEMORY == 3);
PIN(SHARDLIB_ERROR_FILE == 4);
PIN(SHARDLIB_ERROR_SYSTEM == 5);
PIN(SHARDLIB_ERROR_DEVICE == 6);
PIN(SHARDLIB_ERROR_MISMATCH == 7);
PIN(SHARDLIB_ERROR_TIMEOUT == 8);
PIN(SHARDLIB_ERROR_RANK_FAILED == 9);
PIN(SHARDLIB_ERROR_TRANSPORT == 10);
PIN(SHARDLIB_ERROR_NUMERIC == 11);

extern enum shardlib_reduce_op any_reduce_op;
PIN(SHARDLIB_SUM == 0);
PIN(SHARDLIB_MAX == 1);
PIN(SHARDLIB_MIN == 2);

extern enum shardlib_dtype any_dtype;
PIN(SHARDLIB_FLOAT32 == 0);
PIN(SHARDLIB_BFLOAT16 == 1);
PIN(SHARDLIB_FLOAT16 == 2);
PIN(SHARDLIB_FLOAT64 == 3);
PIN(SHARDLIB_INT8 == 4);
PIN(SHARDLIB_UINT8 == 5);
PIN(SHARDLIB_INT16 == 6);
PIN(SHARDLIB_UINT16 == 7);
PIN(SHARDLIB_INT32 == 8);
PIN(SHARDLIB_UINT32 == 9);
PIN(SHARDLIB_INT64 == 10);
PIN(SHARDLIB_UINT64 == 11);
PIN(SHARDLIB_BOOL == 12);

extern enum shardlib_init_kind any_init_kind;
PIN(SHARDLIB_INIT_FULL == 0);
PIN(SHARDLIB_INIT_UNIFORM == 1);
PIN(SHARDLIB_INIT_NORMAL == 2);

extern enum shardlib_role any_role;
PIN(SHARDLIB_TRAINED == 0);
PIN(SHARDLIB_FROZEN == 1);
PIN(SHARDLIB_BUFFER == 2);
PIN(SHARDLIB_AVERAGED_BUFFER == 3);

extern enum shardlib_strategy any_strategy;
PIN(SHARDLIB_FULL_SHARD == 0);
PIN(SHARDLIB_SHARD_GRAD_OP == 1);
PIN(SHARDLIB_NO_SHARD == 2);
PIN(SHARDLIB_HYBRID_SHARD == 3);

extern enum shardlib_pass any_pass;
PIN(SHARDLIB_FORWARD == 0);
PIN(SHARDLIB_BACKWARD == 1);

extern enum shardlib_optimizer_kind any_optimizer_kind;
PIN(SHARDLIB_ADAMW == 0);
PIN(SHARDLIB_SGD == 1);

extern enum shardlib_backward_prefetch any_backward_prefetch;
PIN(SHARDLIB_PREFETCH_BEFORE == 0);
PIN(SHARDLIB_PREFETCH_AFTER == 1);
PIN(SHARDLIB_PREFETCH_OFF == 2);

extern enum shardlib_codec any_codec;
PIN(SHARDLIB_CODEC_NONE == 0);
PIN(SHARDLIB_CODEC_INT8 == 1);
PIN(SHARDLIB_CODEC_FP8 == 2);
PIN(SHARDLIB_CODEC_INT4 == 3);

extern enum shardlib_pooling any_pooling;
PIN(SHARDLIB_POOL_SUM == 0);
PIN(SHARDLIB_POOL_MEAN == 1);
PIN(SHARDLIB_POOL_NONE == 2);

extern enum shardlib_table_sharding any_table_sharding;
PIN(SHARDLIB_DATA_PARALLEL == 1);
PIN(SHARDLIB_TABLE_WISE == 2);
PIN(SHARDLIB_ROW_WISE == 4);
PIN(SHARDLIB_COLUMN_WISE == 8);
PIN(SHARDLIB_TABLE_ROW_WISE == 16);
PIN(SHARDLIB_TABLE_COLUMN_WISE == 32);
PIN(SHARDLIB_GRID == 64);

extern enum shardlib_table_home any_table_home;
PIN(SHARDLIB_HOME_MEMORY == 1);
PIN(SHARDLIB_HOME_HOST == 2);
PIN(SHARDLIB_HOME_FILE == 4);

extern enum shardlib_row_format any_row_format;
PIN(SHARDLIB_FORMAT_INT8 == 0);
PIN(SHARDLIB_FORMAT_INT4 == 1);
PIN(SHARDLIB_FORMAT_TORCHREC_INT8 == 2);
PIN(SHARDLIB_FORMAT_TORCHREC_INT4 == 3);

extern enum shardlib_row_rule any_row_rule;
PIN(SHARDLIB_ROWS_ROWWISE_ADAGRAD == 0);
PIN(SHARDLIB_ROWS_ADAGRAD == 1);
PIN(SHARDLIB_ROWS_SGD == 2);
PIN(SHARDLIB_ROWS_ADAM == 3);

extern enum shardlib_wire any_wire;
PIN(SHARDLIB_WIRE_FP32 == 0);
PIN(SHARDLIB_WIRE_FP16 == 1);
PIN(SHARDLIB_WIRE_BF16 == 2);
PIN(SHARDLIB_WIRE_FP8 == 3);
PIN(SHARDLIB_WIRE_FP8_ROWWISE == 4);
PIN(SHARDLIB_WIRE_INT8 == 5);
PIN(SHARDLIB_WIRE_MX4 == 6);

extern enum shardlib_group_sets any_group_sets;
PIN(SHARDLIB_SETS_LR == 1);
PIN(SHARDLIB_SETS_WEIGHT_DECAY == 2);

extern enum shardlib_decay any_decay;
PIN(SHARDLIB_DECAY_NONE == 0);
PIN(SHARDLIB_DECAY_L2 == 1);
PIN(SHARDLIB_DECAY_DECOUPLED == 2);

extern enum shardlib_norm any_norm;
PIN(SHARDLIB_NORM_L2 == 0);
PIN(SHARDLIB_NORM_L1 == 1);
PIN(SHARDLIB_NORM_MAX == 2);

extern enum shardlib_view any_view;
PIN(SHARDLIB_SHARDED_VIEW == 0);
PIN(SHARDLIB_LOCAL_VIEW == 1);
PIN(SHARDLIB_FULL_VIEW == 2);

extern enum shardlib_shard_array any_shard_array;
PIN(SHARDLIB_VALUES == 0);
PIN(SHARDLIB_COMPUTE_COPY == 1);

extern enum shardlib_written any_written;
PIN(SHARDLIB_WROTE_NOTHING == 0);
PIN(SHARDLIB_WROTE_VALUES_AND_COPIES == 1);
PIN(SHARDLIB_WROTE_VALUES == 2);

extern enum shardlib_layout_kind any_layout_kind;
PIN(SHARDLIB_LAYOUT_SPLIT == 0);
PIN(SHARDLIB_LAYOUT_REPLICATED == 1);
PIN(SHARDLIB_LAYOUT_PARTIAL_GRADIENT == 2);

extern enum shardlib_activation_layout any_activation_layout;
PIN(SHARDLIB_ACTIVATION_REPLICATED == 1);
PIN(SHARDLIB_ACTIVATION_SPLIT == 2);
PIN(SHARDLIB_ACTIVATION_PARTIAL == 3);

/* For 64-bit Linux. The `reserved` words are left out, since later fields take their place. */

#define HANDLE(type) \
  SIZE(type, 8);     \
  FIELD(type, id, 0, 8)

HANDLE(group);
HANDLE(tensor);
HANDLE(model);
HANDLE(fsdp);
HANDLE(optimizer);
HANDLE(state);
HANDLE(plan);
HANDLE(tables);
HANDLE(lookup);
HANDLE(updater);
HANDLE(scaler);
HANDLE(ema);
HANDLE(run);
HANDLE(files);
HANDLE(mesh);
HANDLE(redistributor);
HANDLE(split_lookup);
HANDLE(cross_entropy);
HANDLE(split_sampler);

SIZE(allocator, 24);
FIELD(allocator, context, 0, 8);
FIELD(allocator, allocate, 8, 8);
FIELD(allocator, deallocate, 16, 8);

SIZE(group_options, 104);
FIELD(group_options, timeout_ms, 0, 8);
FIELD(group_options, check_calls, 8, 4);
FIELD(group_options, allocator, 16, 24);
FIELD(group_options, zero_copy, 40, 8);
FIELD(group_options, has_device, 48, 4);
FIELD(group_options, device, 52, 4);
FIELD(group_options, blocking, 56, 8);

SIZE(message, 24);
FIELD(message, peer, 0, 4);
FIELD(message, data, 8, 8);
FIELD(message, bytes, 16, 8);

SIZE(transport, 88);
FIELD(transport, rank, 0, 4);
FIELD(transport, size, 4, 4);
FIELD(transport, context, 8, 8);
FIELD(transport, exchange, 16, 8);

SIZE(model_add_options, 96);
FIELD(model_add_options, init, 0, 4);
FIELD(model_add_options, first, 8, 8);
FIELD(model_add_options, second, 16, 8);
FIELD(model_add_options, role, 24, 4);

SIZE(fsdp_options, 176);
FIELD(fsdp_options, param_dtype, 0, 4);
FIELD(fsdp_options, strategy, 4, 4);
FIELD(fsdp_options, shard_ranks, 8, 4);
FIELD(fsdp_options, limit_all_gathers, 12, 4);
FIELD(fsdp_options, overwrites_gradients, 16, 4);
FIELD(fsdp_options, gives_sums, 20, 4);
FIELD(fsdp_options, seed, 24, 8);
FIELD(fsdp_options, initial_values, 32, 8);
FIELD(fsdp_options, context, 40, 8);
FIELD(fsdp_options, check_access, 48, 8);
FIELD(fsdp_options, reduce_dtype, 56, 4);
FIELD(fsdp_options, offload, 60, 4);
FIELD(fsdp_options, copying_gather, 64, 4);
FIELD(fsdp_options, sync_module_states, 68, 4);
FIELD(fsdp_options, forward_prefetch, 72, 4);
FIELD(fsdp_options, backward_prefetch, 76, 4);
FIELD(fsdp_options, buffer_dtype, 80, 4);
FIELD(fsdp_options, master_dtype, 84, 4);
FIELD(fsdp_options, gradient_dtype, 88, 4);
FIELD(fsdp_options, gather_codec, 92, 4);
FIELD(fsdp_options, gradient_codec, 96, 4);
FIELD(fsdp_options, ranks_per_host, 100, 4);
FIELD(fsdp_options, host_copy, 104, 8);
FIELD(fsdp_options, data_axes, 112, 8);
FIELD(fsdp_options, data_axis_count, 120, 8);

SIZE(mesh_axis, 16);
FIELD(mesh_axis, name, 0, 8);
FIELD(mesh_axis, size, 8, 4);

SIZE(segment, 56);
FIELD(segment, size, 0, 8);
FIELD(segment, block, 8, 8);
FIELD(segment, repeated, 16, 8);

SIZE(layout, 72);
FIELD(layout, axis, 0, 8);
FIELD(layout, kind, 8, 4);
FIELD(layout, dim, 12, 4);
FIELD(layout, segments, 16, 8);
FIELD(layout, segment_count, 24, 8);
FIELD(layout, groups, 32, 8);

SIZE(local_part, 56);
FIELD(local_part, offsets, 0, 8);
FIELD(local_part, sizes, 8, 8);
FIELD(local_part, has_copies, 16, 4);
FIELD(local_part, primary, 20, 4);

SIZE(local_tensor, 64);
FIELD(local_tensor, shape, 0, 8);
FIELD(local_tensor, ndim, 8, 4);
FIELD(local_tensor, joined_dim, 12, 4);
FIELD(local_tensor, parts, 16, 8);
FIELD(local_tensor, part_count, 24, 8);

SIZE(redistribution, 64);
FIELD(redistribution, shape, 0, 8);
FIELD(redistribution, ndim, 8, 4);
FIELD(redistribution, from, 12, 4);
FIELD(redistribution, from_dim, 16, 4);
FIELD(redistribution, to, 20, 4);
FIELD(redistribution, to_dim, 24, 4);
FIELD(redistribution, accumulate, 28, 4);

SIZE(vocabulary, 56);
FIELD(vocabulary, size, 0, 8);
FIELD(vocabulary, max_tokens, 8, 8);
FIELD(vocabulary, share, 16, 8);

SIZE(random_key, 64);
FIELD(random_key, seed, 0, 8);
FIELD(random_key, name, 8, 8);
FIELD(random_key, forks, 16, 8);
FIELD(random_key, fork_count, 24, 8);

SIZE(optimizer_options, 120);
FIELD(optimizer_options, kind, 0, 4);
FIELD(optimizer_options, decayed_ndim, 4, 4);
FIELD(optimizer_options, lr, 8, 8);
FIELD(optimizer_options, weight_decay, 16, 8);
FIELD(optimizer_options, beta1, 24, 8);
FIELD(optimizer_options, beta2, 32, 8);
FIELD(optimizer_options, eps, 40, 8);
FIELD(optimizer_options, momentum, 48, 8);
FIELD(optimizer_options, groups, 56, 8);
FIELD(optimizer_options, group_count, 64, 8);
FIELD(optimizer_options, only, 72, 8);
FIELD(optimizer_options, nesterov, 80, 4);
FIELD(optimizer_options, state_dtype, 84, 4);

SIZE(step_report, 96);
FIELD(step_report, updates, 0, 8);
FIELD(step_report, loss, 8, 8);
FIELD(step_report, grad_norm, 16, 8);
FIELD(step_report, skipped, 24, 4);
FIELD(step_report, lr, 32, 8);
FIELD(step_report, total_weight, 40, 8);
FIELD(step_report, loss_scale, 48, 8);
FIELD(step_report, clip_factor, 56, 8);

SIZE(shard, 104);
FIELD(shard, name, 0, 8);
FIELD(shard, shape, 8, 8);
FIELD(shard, offsets, 16, 8);
FIELD(shard, sizes, 24, 8);
FIELD(shard, first, 32, 8);
FIELD(shard, count, 40, 8);
FIELD(shard, data, 48, 8);
FIELD(shard, ndim, 56, 4);
FIELD(shard, dtype, 60, 4);
FIELD(shard, on_device, 64, 4);
FIELD(shard, primary, 68, 4);

SIZE(table, 168);
FIELD(table, name, 0, 8);
FIELD(table, rows, 8, 8);
FIELD(table, width, 16, 8);
FIELD(table, dtype, 24, 4);
FIELD(table, pooling, 28, 4);
FIELD(table, features, 32, 8);
FIELD(table, feature_count, 40, 8);
FIELD(table, init, 48, 8);
FIELD(table, first, 56, 8);
FIELD(table, second, 64, 8);
FIELD(table, shardings, 72, 4);
FIELD(table, rule, 76, 4);
FIELD(table, ids_per_bag, 80, 8);
FIELD(table, min_partition, 88, 8);
FIELD(table, is_weighted, 96, 8);
FIELD(table, batch_sizes, 104, 8);
FIELD(table, homes, 112, 8);
FIELD(table, cache_rows, 120, 8);
FIELD(table, open_ids, 128, 8);

SIZE(planner_options, 136);
FIELD(planner_options, ranks, 0, 4);
FIELD(planner_options, ranks_per_host, 4, 4);
FIELD(planner_options, on_gpu, 8, 8);
FIELD(planner_options, micro_batch, 16, 8);
FIELD(planner_options, accumulation, 24, 8);
FIELD(planner_options, memory_bytes, 32, 8);
FIELD(planner_options, dense_bytes, 40, 8);
FIELD(planner_options, reservation, 48, 8);
FIELD(planner_options, forward_wire, 56, 4);
FIELD(planner_options, backward_wire, 60, 4);
FIELD(planner_options, forward_scale, 64, 4);
FIELD(planner_options, backward_scale, 68, 4);
FIELD(planner_options, host_memory_bytes, 72, 8);
FIELD(planner_options, offloaded_bytes, 80, 8);
FIELD(planner_options, disk_bytes, 88, 8);

SIZE(tables_options, 232);
FIELD(tables_options, plan, 0, 8);
FIELD(tables_options, planner, 8, 136);
FIELD(tables_options, capacity, 144, 8);
FIELD(tables_options, seed, 152, 8);
FIELD(tables_options, gives_sums, 160, 8);
FIELD(tables_options, folder, 168, 8);

SIZE(cache_report, 56);
FIELD(cache_report, ids, 0, 8);
FIELD(cache_report, misses, 8, 8);
FIELD(cache_report, rows, 16, 8);

SIZE(id_counts, 72);
FIELD(id_counts, held, 0, 8);
FIELD(id_counts, hits, 8, 8);
FIELD(id_counts, admissions, 16, 8);
FIELD(id_counts, evictions, 24, 8);
FIELD(id_counts, misses, 32, 8);

SIZE(lookup_options, 72);
FIELD(lookup_options, evaluation, 0, 8);

SIZE(bags, 96);
FIELD(bags, keys, 0, 8);
FIELD(bags, key_count, 8, 8);
FIELD(bags, samples, 16, 8);
FIELD(bags, lengths, 24, 8);
FIELD(bags, offsets, 32, 8);
FIELD(bags, ids, 40, 8);
FIELD(bags, id_count, 48, 8);
FIELD(bags, weights, 56, 8);
FIELD(bags, batch_sizes, 64, 8);

SIZE(rows, 32);
FIELD(rows, data, 0, 8);
FIELD(rows, rows, 8, 8);
FIELD(rows, width, 16, 8);
FIELD(rows, pitch, 24, 8);

SIZE(parameter_group, 64);
FIELD(parameter_group, patterns, 0, 8);
FIELD(parameter_group, sets, 8, 8);
FIELD(parameter_group, lr, 16, 8);
FIELD(parameter_group, weight_decay, 24, 8);

SIZE(sparse_options, 144);
FIELD(sparse_options, rule, 0, 4);
FIELD(sparse_options, decay, 4, 4);
FIELD(sparse_options, lr, 8, 8);
FIELD(sparse_options, weight_decay, 16, 8);
FIELD(sparse_options, beta1, 24, 8);
FIELD(sparse_options, beta2, 32, 8);
FIELD(sparse_options, eps, 40, 8);
FIELD(sparse_options, only, 48, 8);
FIELD(sparse_options, in_backward, 56, 8);
FIELD(sparse_options, groups, 64, 8);
FIELD(sparse_options, group_count, 72, 8);

SIZE(clip, 48);
FIELD(clip, max_norm, 0, 8);
FIELD(clip, norm, 8, 4);
FIELD(clip, error_if_nonfinite, 12, 4);

SIZE(parameter, 104);
FIELD(parameter, id, 0, 8);
FIELD(parameter, shard, 8, 8);
FIELD(parameter, count, 16, 8);
FIELD(parameter, weights, 24, 8);
FIELD(parameter, gradient, 32, 8);
FIELD(parameter, state, 40, 32);

SIZE(updater_options, 128);
FIELD(updater_options, state_names, 0, 8);
FIELD(updater_options, state_count, 8, 8);
FIELD(updater_options, clip, 16, 48);

SIZE(scaler_options, 88);
FIELD(scaler_options, initial_scale, 0, 4);
FIELD(scaler_options, growth_factor, 4, 4);
FIELD(scaler_options, backoff_factor, 8, 8);
FIELD(scaler_options, growth_interval, 16, 8);

SIZE(ema_options, 88);
FIELD(ema_options, decay, 0, 8);
FIELD(ema_options, every, 8, 8);
FIELD(ema_options, biased, 16, 4);
FIELD(ema_options, offload_to_host, 20, 4);

SIZE(file, 24);
FIELD(file, name, 0, 8);
FIELD(file, data, 8, 8);
FIELD(file, bytes, 16, 8);

SIZE(save_options, 88);
FIELD(save_options, files, 0, 8);
FIELD(save_options, file_count, 8, 8);
FIELD(save_options, staging_bytes, 16, 8);

SIZE(load_options, 104);
FIELD(load_options, strict, 0, 4);
FIELD(load_options, verify_first, 4, 4);
FIELD(load_options, rename, 8, 8);
FIELD(load_options, context, 16, 8);
FIELD(load_options, drop, 24, 8);
FIELD(load_options, staging_bytes, 32, 8);

SIZE(load_report, 64);
FIELD(load_report, missing, 0, 8);
FIELD(load_report, missing_count, 8, 8);
FIELD(load_report, unexpected, 16, 8);
FIELD(load_report, unexpected_count, 24, 8);

SIZE(adamw_piece, 144);
FIELD(adamw_piece, count, 0, 8);
FIELD(adamw_piece, weights, 8, 8);
FIELD(adamw_piece, gradient, 16, 8);
FIELD(adamw_piece, gradient_scale, 24, 8);
FIELD(adamw_piece, exp_avg, 32, 8);
FIELD(adamw_piece, exp_avg_sq, 40, 8);
FIELD(adamw_piece, copy, 48, 8);
FIELD(adamw_piece, copy_dtype, 56, 4);
FIELD(adamw_piece, update, 64, 8);
FIELD(adamw_piece, lr, 72, 8);
FIELD(adamw_piece, weight_decay, 80, 8);
FIELD(adamw_piece, beta1, 88, 8);
FIELD(adamw_piece, beta2, 96, 8);
FIELD(adamw_piece, eps, 104, 8);

SIZE(export_options, 104);
FIELD(export_options, files_from, 0, 8);
FIELD(export_options, files, 8, 8);
FIELD(export_options, file_count, 16, 8);
FIELD(export_options, aliases, 24, 4);
FIELD(export_options, replaces_other_model, 28, 4);
FIELD(export_options, staging_bytes, 32, 8);
FIELD(export_options, max_file_bytes, 40, 8);

SIZE(run_options, 80);
FIELD(run_options, last, 0, 4);
FIELD(run_options, higher_is_better, 4, 4);
FIELD(run_options, best_by, 8, 8);

SIZE(stored_tensor, 56);
FIELD(stored_tensor, name, 0, 8);
FIELD(stored_tensor, shape, 8, 8);
FIELD(stored_tensor, ndim, 16, 4);
FIELD(stored_tensor, dtype, 20, 4);
// NOLINTEND(bugprone-sizeof-expression)
