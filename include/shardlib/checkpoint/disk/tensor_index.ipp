#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/checkpoint/disk/torch_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/core/box_index.hpp>

#include <algorithm>
#include <set>

namespace shardlib::detail {

/// Throws unless the pieces hold each element of `box` once, in the tensor's dtype.
inline void require_tiling(FileSet const& files, Path const& folder, StoredTensor const& tensor,
                           Box const& box, std::span<StoredPiece const* const> pieces) {
  std::uint64_t marks = 0;
  std::uint64_t elements = 0;  // files can be made whose marks collide
  std::vector<Box> boxes;
  for (StoredPiece const* const piece : pieces) {
    require_part_of(files, tensor, *piece);
    boxes.push_back(intersection(piece->box, box));
    marks += tiling_mark(boxes.back());
    elements += static_cast<std::uint64_t>(boxes.back().numel());
  }
  if (marks == tiling_mark(box) && std::cmp_equal(elements, box.numel())) return;
  if (auto const both = BoxIndex{boxes}.find_overlap()) {
    throw FileError(quote_path(files.path(pieces[both->first]->file)), " and ",
                    quote_path(files.path(pieces[both->second]->file)), " both hold elements of ",
                    quote(tensor.name),
                    ". Remove one, add an index, or give the path of one file.");
  }
  throw FileError("the files in ", quote_path(folder), " lack some elements of ",
                  quote(tensor.name), " of shape ", tensor.shape,
                  ". A shard is missing: restore it, or save again.");
}

/// Grows a tensor's shape until it holds the box. With no manifest, it ends where its pieces do.
inline void reach(StoredTensor& tensor, Box const& box, Path const& file) {
  Shape whole = tensor.shape;
  for (int dim = 0; dim < std::min(whole.ndim(), box.sizes.ndim()); ++dim) {
    whole[dim] = std::max(whole[dim], extent_of(box, dim).end);
  }
  if (is_within_limits(whole)) {
    widen(tensor, whole);
    if (is_within_limits(tensor.format_shape)) return;
  }
  throw FileError(quote_path(file), " holds ", box, " of ", quote(tensor.name),
                  ", which takes that past the limit of 2^59 elements. Save it again.");
}

SHARDLIB_BODY TensorIndex::TensorIndex(Path const& path, bool every_file) try
    : path_{readable_path(path)} {
  std::error_code ignored;  // opening it says what is wrong
  if (is_directory(path_, ignored)) {
    if (is_checkpoint(path_)) {
      open_checkpoint();
      return;
    }
    if (is_distributed_checkpoint(path_)) {
      open_distributed();
      return;
    }
    open_folder(every_file);
  } else if (path_.native().ends_with(".index.json")) {
    open_indexed(path_);
  } else {
    open_alone(path_);
  }
  tensors_.reserve(pieces_.size());
  for (auto const& [name, pieces] : pieces_) {
    StoredTensor& tensor = tensors_.emplace_back(stored_as(*pieces.front()));
    if (tensor.is_too_deep) continue;
    for (StoredPiece const* const piece : pieces)
      reach(tensor, piece->box, files_.path(piece->file));
    require_tiling(files_, path_, tensor, Box::whole(tensor.shape), pieces);
  }
  for (std::size_t file = 0; file < files_.size(); ++file) take_notes(files_.header(file));
} catch (std::bad_alloc const&) {
  throw FileError("the headers of ", quote_path(path),
                  " do not fit in memory. Free some, or check that these are the right files.");
}

SHARDLIB_BODY std::string TensorIndex::identity() const {
  std::string text = canonical_text(manifest_);
  if (!metadata_checksum_.empty()) return checksum_of(text + metadata_checksum_);
  for (std::size_t i = 0; !has_manifest() && i < files_.size(); ++i)
    text += files_.header(i).checksum;
  if (has_manifest()) return checksum_of(text);
  // Plain files have no checksums, and two versions of one model have the same headers.
  constexpr std::size_t most_samples = 1024;
  constexpr Index sample_bytes = 64;
  for (std::size_t i = 0; i < tensors_.size(); i += ceil_div(tensors_.size(), most_samples)) {
    StoredPiece const& piece = *pieces_.at(tensors_[i].name).front();
    Range const bytes = piece.bytes;
    Index const count = std::min(bytes.size(), sample_bytes);
    auto const file = files_.open(piece.file);
    if (std::cmp_less(file->size(), bytes.end)) refuse_cut_file(*file, piece);
    text += file->read_text(static_cast<std::uint64_t>(bytes.begin + (bytes.size() - count) / 2),
                            static_cast<std::size_t>(count));
  }
  return checksum_of(text);
}

SHARDLIB_BODY std::vector<TensorIndex::Overlap> TensorIndex::locate(
    StoredTensor const& tensor, std::span<Piece const> wanted) const {
  require_within_limits(tensor, quote_path(path_));
  std::vector<Box> const boxes = boxes_in(wanted);
  BoxIndex const index{boxes};
  std::vector<Overlap> overlaps;
  std::vector<std::vector<StoredPiece const*>> covering(boxes.size());
  for (StoredPiece const* const stored : candidates(tensor, boxes)) {
    require_part_of(files_, tensor, *stored);
    std::vector<std::size_t> targets = index.meeting(stored->box);
    for (std::size_t const i : targets) covering[i].push_back(stored);
    if (targets.empty()) continue;
    if (is_from_pytorch()) files_.open_chunk(*stored);
    overlaps.push_back({stored, std::move(targets)});
  }
  for (std::size_t i = 0; i < boxes.size(); ++i)
    require_tiling(files_, path_, tensor, boxes[i], covering[i]);
  return overlaps;
}

SHARDLIB_BODY void TensorIndex::check_files() const {
  for (std::size_t file = 0; file < files_.size(); ++file) static_cast<void>(files_.header(file));
  for (auto const& [name, file] : manifest_.files) {
    if (!file.rank) require_listed(path_ / name, file);
  }
}

SHARDLIB_BODY void TensorIndex::check_pieces(StoredTensor const& tensor) const {
  Piece const whole{Box::whole(tensor.shape), nullptr, tensor.dtype};
  static_cast<void>(locate(tensor, {&whole, 1}));
}

SHARDLIB_BODY std::vector<StoredPiece const*> TensorIndex::candidates(
    StoredTensor const& tensor, std::span<Box const> boxes) const {
  if (!has_manifest()) return pieces_.at(tensor.name);
  std::set<std::pair<Index, Index>> spans;
  for (Box const& box : boxes) {
    if (box.numel() == 0) continue;
    Range const ranks = manifest_.tensors.at(tensor.name).layout.ranks_of(box, tensor.shape);
    spans.emplace(ranks.begin, ranks.end);
  }
  std::vector<StoredPiece const*> pieces;
  Index done = 0;
  for (auto const& [begin, end] : spans) {
    auto file = by_rank_.lower_bound(std::max(begin, done));
    for (; file != by_rank_.end() && file->first < end; ++file) {
      if (auto const* const piece = files_.find(file->second, tensor.name)) pieces.push_back(piece);
    }
    done = std::max(done, end);
  }
  return pieces;
}

SHARDLIB_BODY void TensorIndex::open_checkpoint() {
  manifest_ = read_manifest(path_);
  for (auto const& [name, file] : manifest_.files) {
    if (file.rank) by_rank_.emplace(*file.rank, files_.add(path_ / name, file));
  }
  tensors_.reserve(manifest_.tensors.size());
  for (auto const& [name, entry] : manifest_.tensors) tensors_.push_back(entry.tensor);
}

SHARDLIB_BODY void TensorIndex::open_distributed() {
  DistributedCheckpoint found = torch_reader_for(path_).read_distributed(path_);
  metadata_checksum_ = std::move(found.checksum);
  tensors_ = std::move(found.tensors);
  for (auto& [name, listed] : found.files) {
    FileHeader const& header = files_.add_chunks(path_ / name, std::move(listed));
    for (StoredPiece const& piece : header.pieces) pieces_[piece.name].push_back(&piece);
    take_notes(header);
  }
  for (StoredTensor const& tensor : tensors_)
    require_tiling(files_, path_, tensor, Box::whole(tensor.shape), pieces_[tensor.name]);
}

SHARDLIB_BODY void TensorIndex::take_notes(FileHeader const& header) {
  manifest_.values.insert(header.notes.begin(), header.notes.end());
  passed_over_.insert(header.passed_over.begin(), header.passed_over.end());
  for (std::string const& name : header.unread) unread_.emplace(name, header.passed_over.at(name));
}

SHARDLIB_BODY void TensorIndex::require_unread_dropped(Rename const& rename) const {
  for (auto const& [name, what] : unread_) {
    if (rename && !rename(name)) continue;
    throw FileError(describe_unread(name, what), " To merge the rest of ", quote_path(path_),
                    ", leave it out with --drop, or with a `rename` to nothing.");
  }
}

inline bool has_checksums(std::span<StoredPiece const> pieces) {
  return std::ranges::any_of(pieces, [](auto const& piece) { return !piece.checksums.empty(); });
}

SHARDLIB_BODY void TensorIndex::open_folder(bool every_file) {
  if (auto const index = find_index(path_)) return open_indexed(*index);
  std::vector<std::string> names{std::string{weights_name}};
  if (every_file || !is_present(path_ / weights_name)) names = list_weight_files(path_);
  for (std::string const& name : names) {
    auto const& pieces = files_.header(open_whole(path_ / name)).pieces;
    // Without its manifest, a checkpoint could lack a last shard and still look whole.
    if (has_checksums(pieces) && (name != weights_name || is_present(path_ / manifest_name)))
      read_manifest(path_);
  }
  // PyTorch numbers its files across ranks, and leaves out those that would be empty.
  if (!names.front().starts_with("shard-")) require_whole_series(path_, names);
}

SHARDLIB_BODY void TensorIndex::open_alone(Path const& path) {
  if (path.filename() == distributed_metadata_name || path.native().ends_with(distributed_suffix)) {
    throw FileError(quote_path(path), " is only one part of a distributed checkpoint. Give its ",
                    "folder.");
  }
  if (!has_checksums(files_.header(open_whole(path)).pieces) ||
      rank_of_shard_file(path.filename().native()) < 0)
    return;
  throw FileError(quote_path(path), " is only one shard of a checkpoint. Give its folder.");
}

SHARDLIB_BODY std::size_t TensorIndex::open_whole(Path const& path) {
  std::size_t const file = files_.add(path);
  for (StoredPiece const& piece : files_.header(file).pieces) pieces_[piece.name].push_back(&piece);
  return file;
}

SHARDLIB_BODY void TensorIndex::open_indexed(Path const& index) {
  // One file has any number of paths, and its header must not be kept for each.
  std::map<std::pair<dev_t, ino_t>, std::size_t> numbers;
  for (auto const& [file, names] : read_index(index)) {
    Path const path = index.parent_path() / file;
    auto const faulty = [&](std::string const& name, std::string_view fault) {
      return FileError("the index ", quote_path(index), " puts ", quote(name), " in ",
                       quote_path(path), fault, ". Download or copy the whole model again.");
    };
    if (!is_present(path)) throw faulty(names.front(), ", which is missing");
    auto const [known, is_new] = numbers.try_emplace(File::open(path).identity());
    if (is_new) known->second = files_.add(path);
    std::size_t const number = known->second;
    for (std::string const& name : names) {
      StoredPiece const* const piece = files_.find(number, name);
      if (piece == nullptr) throw faulty(name, ", which does not hold it");
      pieces_[piece->name].push_back(piece);
    }
  }
}

}  // namespace shardlib::detail
