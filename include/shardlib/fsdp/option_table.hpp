#pragma once

#include <shardlib/fsdp/options.hpp>

#include <string>
#include <string_view>

// The one list of the fields of `ShardingOptions`. The ranks' agreement, the parser of settings and
// the C interface all walk it, so a new option needs only its declaration and a row here.

namespace shardlib::detail {

/// Who may set an option. What describes the engine is never taken from a settings file.
enum class SetBy : std::uint8_t { code, code_or_settings };

/// One row of the table.
template <class T>
struct Option {
  /// Without an alias, nvcc hands g++ a declaration that it warns about.
  using Member = T ShardingOptions::*;

  std::string_view name;
  Member member;
  SetBy set_by;
};

/// Calls `visit(Option<T>, field)` for each field of `fields` that has the name of an option.
/// `fields` is a `ShardingOptions`, or a C struct that mirrors some of it. `initial_values` has no
/// row, because a callback can be neither printed, parsed nor cast, and `data_axes` go with the
/// mesh.
template <class Fields, class Visit>
void for_each_option(Fields& fields, Visit visit) {
#define SHARDLIB_OPTION(name, set_by)                                                          \
  if constexpr (requires { fields.name; })                                                     \
  visit(Option<decltype(ShardingOptions::name)>{#name, &ShardingOptions::name, SetBy::set_by}, \
        fields.name)

  SHARDLIB_OPTION(strategy, code_or_settings);
  SHARDLIB_OPTION(shard_ranks, code_or_settings);
  SHARDLIB_OPTION(sync_module_states, code_or_settings);
  SHARDLIB_OPTION(seed, code);
  SHARDLIB_OPTION(buffer_dtype, code_or_settings);
  SHARDLIB_OPTION(forward_prefetch, code_or_settings);
  SHARDLIB_OPTION(backward_prefetch, code_or_settings);
  SHARDLIB_OPTION(limit_all_gathers, code_or_settings);
  SHARDLIB_OPTION(copying_gather, code);
  SHARDLIB_OPTION(overwrites_gradients, code);
  SHARDLIB_OPTION(gives_sums, code);
  SHARDLIB_OPTION(master_dtype, code_or_settings);
  SHARDLIB_OPTION(gradient_dtype, code_or_settings);
  SHARDLIB_OPTION(gather_codec, code_or_settings);
  SHARDLIB_OPTION(gradient_codec, code_or_settings);
  SHARDLIB_OPTION(ranks_per_host, code_or_settings);
  SHARDLIB_OPTION(host_copy, code_or_settings);
  SHARDLIB_OPTION(check_access, code);

#undef SHARDLIB_OPTION
}

/// An option of an enum type takes the enumerators from zero up to this one.
constexpr Strategy last_choice(Strategy /*type*/) { return Strategy::hybrid_shard; }
constexpr BackwardPrefetch last_choice(BackwardPrefetch /*type*/) { return BackwardPrefetch::off; }
constexpr BlockCodec last_choice(BlockCodec /*type*/) { return BlockCodec::int4; }
constexpr DType last_choice(DType /*type*/) { return DType::float16; }

/// The options that all ranks must share, a name and a value to a line.
inline SHARDLIB_NOINLINE std::string describe_options(ShardingOptions const& options) {
  // Under `sync_module_states` rank 0's seed and values serve all ranks, so others' may differ.
  bool const follows_rank_0 = options.sync_module_states;
  std::string text;
  for_each_option(options, [&](auto const& option, auto const& value) {
    if (!follows_rank_0 || option.name != "seed") text += concat(option.name, ' ', value, '\n');
  });
  for (std::string const& axis : options.data_axes) text += concat("data axis ", quote(axis), '\n');
  return text + concat("initial_values ", !follows_rank_0 && options.initial_values != nullptr);
}

}  // namespace shardlib::detail
