#pragma once

#include <shardlib/device/host_id.hpp>
#include <shardlib/embedding/block_store.hpp>
#include <shardlib/tensor/flat_storage.hpp>
#include <shardlib/tensor/init.hpp>

namespace shardlib::detail {

template <class Place>
BlockStore<Place>::BlockStore(Group<Place> const& group, Path folder)
    : group_{group}, side_{group.side_stream()}, folder_{std::move(folder)} {}

template <class Place>
BlockStore<Place>::~BlockStore() {
  finish_fetching();
}

template <class Place>
void BlockStore<Place>::require_possible(Table const& table, TableLayout const& layout) const {
  constexpr TableHome possible =
      Place::memory == Memory::device ? TableHome::host : TableHome::file;
  if (layout.home == TableHome::memory) return;
  if (layout.home != possible) {
    throw UsageError("the table ", quote(table.name), " has the home `", to_string(layout.home),
                     "`, which is for ", possible == TableHome::host ? "CPUs" : "GPUs",
                     ". Give it `", to_string(possible), "` or `memory`.");
  }
  if (layout.home == TableHome::file && folder_.empty()) {
    throw UsageError("the table ", quote(table.name),
                     " has its home in a file. Set TableOptions::folder to a folder on a disk.");
  }
}

template <class Place>
std::size_t BlockStore<Place>::bytes_for(Table const& table, TableLayout const& layout,
                                         Box const& box) {
  Index const rows = stored_rows(layout, box);
  if (layout.home == TableHome::memory)
    return bytes_of(Shape{rows, box.sizes[1]}.numel(), table.dtype);
  return RowCache<Place>::bytes_for(rows, layout.cache_rows, bytes_of(box.sizes[1], table.dtype));
}

template <class Place>
std::vector<Shard> BlockStore<Place>::add(Table const& table, TableLayout const& layout,
                                          std::uint64_t seed) {
  TensorInfo const& info = tables_.emplace_back(TensorInfo{table.name, {table.rows, table.width}});
  bool const is_away = layout.home != TableHome::memory;
  if (is_away && first_with_home_ == nullptr) first_with_home_ = &info;
  std::vector<Shard> shards;
  auto const list = [&](Box const& box, Index count, void* data) {
    shards.push_back({&info,
                      box,
                      {0, count},
                      data,
                      table.dtype,
                      is_away ? host_memory_of<Place> : Place::memory,
                      layout.is_primary(group_.rank())});
  };
  group_.host().together("the allocation of a table", [&] {
    for (Box const& box : layout.boxes({}, group_.rank(), group_.size()))
      list(box, box.numel(), add_block(table, layout, box));
  });
  if (shards.empty()) {
    blocks_.push_back({&info, 0, layout.home, {}, {{nullptr, table.width, table.dtype}}});
    list(Box::whole(info.shape), 0, nullptr);
  }
  if (layout.home == TableHome::file) {
    struct Files {
      std::uint64_t host;
      double bytes;
    } const own{host_id(), file_bytes()};
    host_share_ = 0;
    for (Files const& other : group_.host().all_gather("the files of tables", own))
      host_share_ += other.host == own.host ? other.bytes / std::max(own.bytes, 1.0) : 0;
    weigh_files();
  }
  if (layout.is_open) return shards;
  for (Shard const& shard : shards) {
    with_training_type(table.dtype, [&](auto zero) {
      initialise<decltype(zero)>(shard, TableInit::of(table), seed, group_.stream());
    });
  }
  return shards;
}

template <class Place>
void const* BlockStore<Place>::weights(std::size_t block) const {
  Block const& own = blocks_[block];
  std::span const arrays = own.cache ? own.cache->arrays() : std::span{own.arrays};
  return arrays.empty() ? nullptr : arrays.front().data;
}

template <class Place>
void BlockStore<Place>::fetch(std::span<WantedOfBlock> all) {
  if (all.empty()) return;
  finish_fetching();
  for (auto& [block, wanted] : all) blocks_[block].cache->fetch(wanted);
}

template <class Place>
void BlockStore<Place>::start_fetching(std::span<WantedOfBlock> all) {
  if constexpr (Place::memory == Memory::device) {
    fetch(all);
  } else if (!all.empty()) {
    finish_fetching();
    // With no policy given, the work waits for `finish_fetching` if no thread can be started.
    fetching_ = std::async([this, all] {
      for (auto& [block, wanted] : all) blocks_[block].cache->try_fetch(wanted, {});
    });
  }
}

template <class Place>
void BlockStore<Place>::finish_fetching() noexcept {
  if (fetching_.valid()) std::exchange(fetching_, {}).wait();
}

template <class Place>
void BlockStore<Place>::vacate() {
  finish_fetching();
  for (Block const& block : blocks_) {
    if (block.cache) block.cache->vacate();
  }
  are_homes_stale_ = false;
  for_each_file([](MappedFile& file) { file.expect_a_sweep(); });
}

template <class Place>
std::exception_ptr BlockStore<Place>::file_fault() {
  finish_fetching();
  try {
    for_each_file([](MappedFile& file) { file.require_intact(); });
  } catch (FileError const&) {
    return std::current_exception();
  }
  return nullptr;
}

template <class Place>
std::vector<RowArray> BlockStore<Place>::arrays_at_home(std::size_t block) const {
  Block const& own = blocks_[block];
  if (!own.cache) return own.arrays;
  std::vector<RowArray> arrays;
  for (RowHome const& home : own.cache->homes()) arrays.push_back(home.rows);
  return arrays;
}

template <class Place>
CacheReport BlockStore<Place>::report(std::size_t block) {
  finish_fetching();
  RowCache<Place> const* const cache = blocks_[block].cache.get();
  return cache == nullptr ? CacheReport{}
                          : CacheReport{cache->ids(), cache->misses(), cache->slots()};
}

template <class Place>
std::shared_ptr<void> BlockStore<Place>::add_state(std::size_t block, Index width, void* memory) {
  finish_fetching();
  Block& own = blocks_[block];
  if (!own.cache) {
    own.arrays.push_back({memory, width, DType::float32});
    return {memory, [&own](void* data) {
              std::erase_if(own.arrays, [&](RowArray const& each) { return each.data == data; });
            }};
  }
  RowHome home =
      make_home(own, width, DType::float32, "the optimizer state of " + quote(own.table->name));
  void* const rows = home.rows.data;
  own.cache->add(std::move(home));
  if (own.home == TableHome::file) weigh_files();
  return {rows, [this, &own](void* data) {
            finish_fetching();
            own.cache->remove(data);
          }};
}

template <class Place>
PlacedRows BlockStore<Place>::for_writing(std::size_t block, Index const* rows, Index count,
                                          StreamRef<Place> stream) {
  Block& own = blocks_[block];
  are_homes_stale_ |= has_home(block);
  if (!own.cache) return {rows, own.arrays};
  finish_fetching();
  WantedRows wanted{rows, count, own.places.reserve(group_, count, side_), false, true};
  own.cache->fetch(wanted);
  order_after(stream, side_, handed_over_);  // it works on the rows that the side stream fetches
  return {wanted.places, own.cache->arrays()};
}

template <class Place>
void BlockStore<Place>::begin_access(StreamRef<Place> stream) {
  if (first_with_home_ == nullptr && !before_access) return;
  vacate();
  if (Place::memory != Memory::device && first_with_home_ != nullptr) {
    group_.host().together("the files of tables", [&] {
      if (std::exception_ptr const fault = file_fault()) std::rethrow_exception(fault);
    });
  }
  if (before_access) before_access();
  order_after(stream, side_, handed_over_);  // it reads the rows that the side stream sends home
}

template <class Place>
void BlockStore<Place>::end_write(StreamRef<Place> stream) {
  if (first_with_home_ == nullptr && !after_write) return;
  if (are_homes_stale_) {
    throw UsageError("`end_write` has no `begin_access` since the last update, so the home of ",
                     quote(first_with_home_->name),
                     " lacked its newest rows. Call `begin_access`, and write again.");
  }
  order_after(side_, stream, handed_over_);  // the side stream fetches what it has written
  vacate();
  if (after_write) after_write();
}

template <class Place>
void* BlockStore<Place>::add_block(Table const& table, TableLayout const& layout, Box const& box) {
  Index const width = box.sizes[1];
  Block& block =
      blocks_.emplace_back(Block{&tables_.back(), stored_rows(layout, box), layout.home});
  if (layout.home == TableHome::memory) {
    block.memory =
        local_buffer<std::byte>(group_, static_cast<Index>(bytes_for(table, layout, box)));
    if (layout.is_open) Place::zero(block.memory.data(), block.memory.bytes(), group_.stream());
    return block.arrays.emplace_back(RowArray{block.memory.data(), width, table.dtype}).data;
  }
  RowHome const home = make_home(block, width, table.dtype, "the table " + quote(table.name));
  block.cache = std::make_unique<RowCache<Place>>(group_, block.rows, layout.cache_rows);
  block.cache->add(home);
  return home.rows.data;
}

template <class Place>
void BlockStore<Place>::for_each_file(Callback<void(MappedFile&)> visit) const {
  for (Block const& block : blocks_) {
    if (!block.cache || block.home != TableHome::file) continue;
    for (RowHome const& home : block.cache->homes()) visit(*home.file);
  }
}

template <class Place>
double BlockStore<Place>::file_bytes() const {
  double bytes = 0;
  for_each_file([&](MappedFile& file) { bytes += static_cast<double>(file.bytes()); });
  return bytes;
}

template <class Place>
void BlockStore<Place>::weigh_files() const {
  bool const fit = file_bytes() * host_share_ <= static_cast<double>(room_for_dirty_pages());
  for_each_file([&](MappedFile& file) { file.set_may_stay_dirty(fit); });
}

template <class Place>
RowHome BlockStore<Place>::make_home(Block const& block, Index width, DType dtype,
                                     std::string const& what) const {
  std::size_t const bytes = bytes_of(Shape{block.rows, width}.numel(), dtype);
  if (block.home == TableHome::file) {
    auto const file = std::make_shared<MappedFile>(folder_, bytes, what);
    return {{file->data(), width, dtype}, file, file.get()};
  }
  Allocation const memory = allocate(host_allocator_of<Place>(), bytes, nullptr);
  Cpu::zero(memory.get(), bytes, {});
  return {{memory.get(), width, dtype}, memory, nullptr};
}

}  // namespace shardlib::detail
