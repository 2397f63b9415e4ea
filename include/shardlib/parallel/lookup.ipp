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
  if (options.padding_id && !vocabulary_.ids.has(*options.padding_id)) {
    throw UsageError("the padding_id is ", *options.padding_id, ". Give one from 0 to ",
                     vocabulary.size - 1, ", or none.");
  }
  chains_.reserve(group, lookup_bytes(vocabulary_.widest, group.size()));
}

template <class Place>
void SplitLookup<Place>::check(detail::Argument const& table, detail::Argument const& ids,
                               detail::Argument const& rows) const {
  vocabulary_.require_room("a lookup", ids.count);
  detail::require_count("a lookup's table, or its gradient,", table.count,
                        vocabulary_.share * options_.width, "a row for each of this rank's ids");
  detail::require_count("a lookup's output, or its gradient,", rows.count,
                        ids.count * options_.width, "a row for each token");
  if (!on_gpu) vocabulary_.require_known(detail::as_ids(ids), ids.count);
}

template <class Place>
void SplitLookup<Place>::look_up(detail::Argument const& table, detail::Argument const& ids,
                                 detail::Argument const& output, StreamRef<Place> stream) const {
  check(table, ids, output);
  detail::require_apart("a lookup's output", output, {table, ids});
  detail::Tiles const tiles{options_.width, detail::written_tile(on_gpu)};
  detail::Loops<Place>::for_each_row(
      stream, ids.count * tiles.per_row,
      detail::LookUpTokens{vocabulary_.ids, detail::as_ids(ids), tiles, detail::as_floats(table),
                           detail::as_floats(output)});
}

template <class Place>
void SplitLookup<Place>::add_up(detail::Argument const& ids, detail::Argument const& gradient,
                                detail::Argument const& table_gradient,
                                TableGradientOptions const& options, StreamRef<Place> stream) {
  check(table_gradient, ids, gradient);
  detail::require_apart("the gradient of a lookup's table", table_gradient, {gradient, ids});
  if (!options.accumulate) Place::zero(table_gradient.data, table_gradient.bytes(), stream);
  Index const rows = vocabulary_.ids.held.size();
  if (rows == 0) return;
  chains_.use(stream, [&](std::byte* memory) {
    constexpr Index linking_threads = on_gpu ? 1024 : 1;
    auto* const words = reinterpret_cast<std::int32_t*>(memory);
    detail::TokenChains const chains{words, words + rows};
    detail::Tiles const tiles{options_.width, detail::written_tile(on_gpu)};
    Place::zero(chains.first_of_row, detail::bytes_of(rows, DType::int32), stream);
    shardlib::for_each(stream, linking_threads,
                       detail::LinkTokens{vocabulary_.ids, detail::as_ids(ids), ids.count,
                                          options_.padding_id.value_or(-1), linking_threads, chains,
                                          detail::as_floats(table_gradient)});
    detail::Loops<Place>::for_each_row(
        stream, ids.count * tiles.per_row,
        detail::AddTokenGradients{vocabulary_.ids, detail::as_ids(ids), tiles, chains,
                                  detail::as_floats(gradient), detail::as_floats(table_gradient)});
  });
}

}  // namespace shardlib
