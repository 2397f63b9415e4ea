/* The numbers and layouts of c.h, which programs in other languages copy. It only has to compile.
 */

#include <shardlib/interop/c.h>

/* C99 has no static_assert, but refuses an array of negative size. */
#define PIN(condition) extern char pinned[(condition) ? 1 : -1]
#define SIZE(type, bytes) PIN(sizeof(shardlib_##type) == (bytes))
#define FIELD(type, field, offset, bytes)             \
  PIN(offsetof(shardlib_##type, field) == (offset) && \
      sizeof(((shardlib_##type*)0)->field) == (bytes))

PIN(SHARDLIB_VERSION >= 1000);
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

/* For 64-bit Linux. The `reserved` words are left out, since later fields take their place. */

SIZE(group, 8);
FIELD(group, id, 0, 8);

SIZE(allocator, 24);
FIELD(allocator, context, 0, 8);
FIELD(allocator, allocate, 8, 8);
FIELD(allocator, deallocate, 16, 8);

SIZE(group_options, 104);
FIELD(group_options, timeout_ms, 0, 8);
FIELD(group_options, check_calls, 8, 4);
FIELD(group_options, allocator, 16, 24);

SIZE(message, 24);
FIELD(message, peer, 0, 4);
FIELD(message, data, 8, 8);
FIELD(message, bytes, 16, 8);

SIZE(transport, 88);
FIELD(transport, rank, 0, 4);
FIELD(transport, size, 4, 4);
FIELD(transport, context, 8, 8);
FIELD(transport, exchange, 16, 8);

SIZE(tensor, 8);
FIELD(tensor, id, 0, 8);

SIZE(model, 8);
FIELD(model, id, 0, 8);

SIZE(model_add_options, 96);
FIELD(model_add_options, init, 0, 4);
FIELD(model_add_options, first, 8, 8);
FIELD(model_add_options, second, 16, 8);
FIELD(model_add_options, role, 24, 4);

SIZE(fsdp, 8);
FIELD(fsdp, id, 0, 8);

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

SIZE(optimizer, 8);
FIELD(optimizer, id, 0, 8);

SIZE(optimizer_options, 120);
FIELD(optimizer_options, kind, 0, 4);
FIELD(optimizer_options, decayed_ndim, 4, 4);
FIELD(optimizer_options, lr, 8, 8);
FIELD(optimizer_options, weight_decay, 16, 8);
FIELD(optimizer_options, beta1, 24, 8);
FIELD(optimizer_options, beta2, 32, 8);
FIELD(optimizer_options, eps, 40, 8);
FIELD(optimizer_options, momentum, 48, 8);

SIZE(step_report, 96);
FIELD(step_report, updates, 0, 8);
FIELD(step_report, loss, 8, 8);
FIELD(step_report, grad_norm, 16, 8);
FIELD(step_report, skipped, 24, 4);

SIZE(state, 8);
FIELD(state, id, 0, 8);
