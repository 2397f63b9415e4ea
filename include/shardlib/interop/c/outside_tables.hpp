#pragma once

#include <shardlib/interop/c/tables.hpp>

#include <memory>
#include <vector>

// For a framework that updates the rows of tables with its own optimizers, as PyTorch does.

namespace shardlib::detail::c {

using TablesObject = Object<shardlib_tables>;

inline Shard const& block_of(TablesObject const& own, std::size_t block) {
  std::size_t const blocks = own.tables.row_shards().size();
  if (block < blocks) return own.tables.shards()[block];
  throw UsageError("there is no block ", block, ". This rank has ", blocks, '.');
}

inline RowGradient kept_gradient(TablesObject const& own, std::size_t block) {
  block_of(own, block);
  if (!own.claim) {
    throw UsageError(
        "the tables keep no gradients for the caller. Call shardlib_tables_keep_gradients first.");
  }
  if (own.tables.status()->access == SourceStatus::Access::none) {
    throw UsageError(
        "the tables' gradients are not complete. Call shardlib_tables_begin_access first.");
  }
  RowGradient kept = own.tables.row_gradient(block);
  kept.count = own.tables.count_touched_rows(block);
  return kept;
}

/// The memory of a tensor that the caller has made for a result.
template <class T>
T* room_in(DLTensor const* tensor, Shape const& shape, char const* name) {
  AnyView const view = checked_view<Place>(*required(tensor, name), name);
  require_dtype(name, view.dtype, dtype_of<T>);
  if (view.shape != shape)
    throw ShapeError(name, " has the shape ", view.shape, ". Make it ", shape, '.');
  return static_cast<T*>(view.data);
}

inline DLManagedTensor* lend_rows(shardlib_rows const& rows,
                                  std::shared_ptr<LookupObject> const& owner) {
  return lend({rows.data, Shape{rows.rows, rows.width}, DType::float32}, owner->tables->device,
              owner);
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_tables_shard_to_dlpack(shardlib_tables tables, size_t block, shardlib_shard* shard,
                                    DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(tables);
    required(shard, "shard");
    required(tensor, "tensor");
    Shard const& own = block_of(*owner, block);
    DLDevice const device =
        own.memory == Place::memory ? owner->device : dlpack_device<HostPlace>();
    *tensor = lend({own.data, Shape{own.part.size()}, own.dtype}, device, owner);
    *shard = owner->listed[block];
  });
}

int shardlib_tables_keep_gradients(shardlib_tables tables) {
  return with(tables, [](TablesObject& own) {
    for (Table const& table : own.tables.tables().all()) {
      if (!table.open_ids) continue;
      throw UsageError(
          "the table ", quote(table.name),
          " has open ids, so its rows change hands where "
          "the caller's optimizer cannot see it. Use shardlib_optimizer_create_sparse.");
    }
    std::vector<TensorInfo const*> all;
    for (Shard const& shard : own.tables.shards()) all.push_back(shard.tensor);
    if (!own.claim) static_cast<void>(own.claim.emplace(own.tables.claim(all, nullptr)));
  });
}

int shardlib_tables_count_touched_rows(shardlib_tables tables, size_t block, int64_t* count) {
  return with(tables, [&](TablesObject const& own) {
    *required(count, "count") = kept_gradient(own, block).count;
  });
}

int shardlib_tables_copy_gradient(shardlib_tables tables, size_t block, DLTensor const* rows,
                                  DLTensor const* gradient, void* stream) {
  return with(tables, [&](TablesObject const& own) {
    RowGradient const kept = kept_gradient(own, block);
    Index const width = block_of(own, block).box.sizes[1];
    auto* const numbers = room_in<Index>(rows, Shape{kept.count}, "rows");
    auto* const sums = room_in<float>(gradient, Shape{kept.count, width}, "gradient");
    if (kept.count == 0) return;
    CallStream const ordered{own.tables.group(), stream};
    Place::copy(numbers, kept.rows, bytes_of(kept.count, DType::int64), ordered.get());
    Loops<Place>::for_each_row(ordered.get(), kept.count, WriteRowSums{kept.sums, sums, width});
  });
}

int shardlib_tables_clear_gradients(shardlib_tables tables, void* stream) {
  return with_source(tables, stream, [](auto& source, auto on) { source.clear_gradients(on); });
}

int shardlib_lookup_output_to_dlpack(shardlib_lookup lookup, DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(lookup);
    required(tensor, "tensor");
    *tensor = lend_rows(rows_of(owner->output, nullptr, "shardlib_lookup_forward"), owner);
  });
}

int shardlib_lookup_gradient_to_dlpack(shardlib_lookup lookup, DLManagedTensor** tensor) {
  return guarded([&] {
    auto const owner = object_of(lookup);
    required(tensor, "tensor");
    *tensor =
        lend_rows(rows_of(owner->gradient, nullptr, "shardlib_lookup_acquire_gradients"), owner);
  });
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
