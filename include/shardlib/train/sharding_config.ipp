#pragma once

#include <shardlib/train/setting.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <algorithm>
#include <iterator>
#include <set>

namespace shardlib {

SHARDLIB_BODY Strategy parse_strategy(std::string_view name) {
  return detail::Setting{"sharding_strategy", name}.choice<Strategy>(
      {{"full_shard", Strategy::full_shard},
       {"shard_grad_op", Strategy::shard_grad_op},
       {"no_shard", Strategy::no_shard},
       {"hybrid_shard", Strategy::hybrid_shard}});
}

SHARDLIB_BODY Norm parse_norm(std::string_view name) {
  return detail::Setting{"the norm", name}.choice<Norm>({{"l1 p1 p1_norm 1", Norm::l1},
                                                         {"l2 p2 p2_norm 2", Norm::l2},
                                                         {"max max_norm inf", Norm::max}});
}

SHARDLIB_BODY std::vector<UnitSpec> ShardingConfig::units(ModelInfo const& model) const {
  if (wrap == WrapKind::none) return {};
  std::vector<std::string> const kinds = marked_kinds(model);
  if (wrap == WrapKind::by_kind) return wrap::ByKind{kinds}.units(model);
  return wrap::BySize{.min_elements = min_num_params, .only = kinds}.units(model);
}

SHARDLIB_BODY std::vector<std::string> ShardingConfig::marked_kinds(ModelInfo const& model) const {
  std::set<std::string> known;
  for (ModelInfo::Mark const& mark : model.marks()) known.insert(mark.kind);
  auto const plain = [](std::string_view name) {
    return detail::lower_case(name.substr(name.rfind('.') + 1));
  };
  std::vector<std::string> kinds;
  for (std::string const& wanted : block_classes) {
    std::size_t const before = kinds.size();
    std::ranges::copy_if(known, std::back_inserter(kinds),
                         [&](auto const& kind) { return plain(kind) == plain(wanted); });
    if (kinds.size() > before) continue;
    throw UsageError("block_classes has ", detail::quote(wanted),
                     ", but no module is of that kind. ",
                     known.empty() ? "Call Model::mark for each."
                                   : "Use some of " + printable(detail::join(known)) + '.');
  }
  return kinds;
}

}  // namespace shardlib
