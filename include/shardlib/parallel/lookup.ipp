#pragma once

#include <shardlib/kernels/token_lookup.hpp>
#include <shardlib/parallel/lookup.hpp>

namespace shardlib {

template <class Place>
SplitLookup<Place>::SplitLookup(Group<Place> const& group, SplitVocabulary const& vocabulary,
                                SplitLookupOptions const& options)
    : vocabulary_{group.host(), vocabulary, "a SplitLookup",
                  detail::concat(
                      "width ", options.width, "\npadding_id ",
                      options.padding_id ? detail::concat(*options.padding_id) : "none")},
      options_{options} {
  if (options.width < 1)
    throw UsageError("a SplitLookup has a width of ", options.width, ". Give its table's.");
  if (options.padding_id && !vocabulary_.ids_of(0).has(*options.padding_id)) {
    throw UsageError("the padding_id is ", *options.padding_id, ". Give one from 0 to ",
                     vocabulary.size - 1, ", or none.");
  }
  chains_.reserve(group, lookup_bytes(vocabulary_.widest, group.size()));
}

template <class Place>
void SplitLookup<Place>::check(detail::GrainArguments const& tables,
                               detail::Argument const& ids) const {
  vocabulary_.require_room("a lookup", ids.count);
  for (int k = 0; k < tables.size(); ++k) {
    detail::require_count("a lookup's table, or its gradient,", tables[k].count,
                          vocabulary_.runs[k].size() * options_.width,
                          "a row for each of this rank's or this grain's ids");
  }
  if (!on_gpu) vocabulary_.require_known(detail::as_ids(ids), ids.count);
}

template <class Place>
void SplitLookup<Place>::require_rows(detail::Argument const& rows,
                                      detail::Argument const& ids) const {
  detail::require_count("a lookup's output, or its gradient,", rows.count,
                        ids.count * options_.width, "a row for each token");
}

template <class Place>
void SplitLookup<Place>::look_up(detail::GrainArguments const& tables, detail::Argument const& ids,
                                 detail::GrainArguments const& outputs,
                                 StreamRef<Place> stream) const {
  check(tables, ids);
  for (detail::Argument const& output : outputs) {
    require_rows(output, ids);
    detail::require_apart("a lookup's output", output, tables);
  }
  detail::require_each_apart("a lookup's output", outputs, {ids});
  detail::Tiles const tiles{options_.width, detail::written_tile(on_gpu)};
  for (int k = 0; k < tables.size(); ++k) {
    detail::Loops<Place>::for_each_row(
        stream, ids.count * tiles.per_row,
        detail::LookUpTokens{vocabulary_.ids_of(k), detail::as_ids(ids), tiles,
                             detail::as_floats(tables[k]), detail::as_floats(outputs[k])});
  }
}

template <class Place>
void SplitLookup<Place>::add_up(detail::Argument const& ids, detail::Argument const& gradient,
                                detail::GrainArguments const& table_gradients,
                                TableGradientOptions const& options, StreamRef<Place> stream) {
  check(table_gradients, ids);
  require_rows(gradient, ids);
  detail::require_each_apart("the gradient of a lookup's table", table_gradients, {gradient, ids});
  constexpr Index linking_threads = on_gpu ? 1024 : 1;
  detail::Tiles const tiles{options_.width, detail::written_tile(on_gpu)};
  for (int k = 0; k < table_gradients.size(); ++k) {
    detail::Argument const& table = table_gradients[k];
    detail::HeldIds const own = vocabulary_.ids_of(k);
    if (!options.accumulate) Place::zero(table.data, table.bytes(), stream);
    if (own.held.empty()) continue;
    chains_.use(stream, [&](std::byte* memory) {
      auto* const words = reinterpret_cast<std::int32_t*>(memory);
      detail::TokenChains const chains{words, words + own.held.size()};
      Place::zero(chains.first_of_row, detail::bytes_of(own.held.size(), DType::int32), stream);
      shardlib::for_each(
          stream, linking_threads,
          detail::LinkTokens{own, detail::as_ids(ids), ids.count, options_.padding_id.value_or(-1),
                             linking_threads, chains, detail::as_floats(table)});
      detail::Loops<Place>::for_each_row(
          stream, ids.count * tiles.per_row,
          detail::AddTokenGradients{own, detail::as_ids(ids), tiles, chains,
                                    detail::as_floats(gradient), detail::as_floats(table)});
    });
  }
}

}  // namespace shardlib
