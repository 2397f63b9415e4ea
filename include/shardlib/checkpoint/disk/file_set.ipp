#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/checkpoint/disk/torch_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/safetensors_reader.hpp>

#include <algorithm>

namespace shardlib::detail {

inline std::string first_bytes(File const& file) {
  return file.read_text(0, std::min<std::uint64_t>(file.size(), sniffed_bytes));
}

inline std::string read_header_text(File const& file, std::string_view start) {
  return file.read_text(length_bytes, header_length(quote_path(file.path()), start, file.size()));
}

SHARDLIB_BODY void refuse_cut_file(File const& file, HeaderEntry const& tensor) {
  refuse_cut_file(quote_path(file.path()), file.size(), tensor);
}

inline File open_listed(Path const& path, Manifest::FileEntry const& listed) {
  if (!is_present(path)) {
    throw FileError(quote_path(path), " is missing, though the manifest lists it. Restore it, or ",
                    "use an earlier checkpoint.");
  }
  File file = File::open(path);
  if (std::cmp_equal(file.size(), listed.bytes)) return file;
  // The header can say which tensor is cut.
  if (listed.rank && std::cmp_less(file.size(), listed.bytes))
    parse_header(quote_path(path), read_header_text(file, first_bytes(file)), file.size());
  throw FileError(quote_path(path), " has ", file.size(), " bytes, but the manifest says ",
                  listed.bytes, ". Restore it, or use an earlier checkpoint.");
}

inline void require_checksum(Path const& path, std::string_view content,
                             Manifest::FileEntry const& listed) {
  if (checksum_of(content) == listed.checksum) return;
  throw FileError(quote_path(path),
                  " is damaged, or from another checkpoint: its checksum does not ",
                  "match the manifest's. Restore it, or use an earlier checkpoint.");
}

SHARDLIB_BODY void require_listed(Path const& path, Manifest::FileEntry const& listed) {
  File const file = open_listed(path, listed);
  if (!listed.rank) require_side_files_fit(path.native(), file.size());
  require_checksum(
      path,
      listed.rank ? read_header_text(file, first_bytes(file)) : file.read_text(0, file.size()),
      listed);
}

SHARDLIB_BODY std::size_t FileSet::add(Path path, std::optional<Manifest::FileEntry> listed) {
  entries_.push_back({std::move(path), std::move(listed)});
  return entries_.size() - 1;
}

SHARDLIB_BODY FileSet::Header const& FileSet::add_chunks(Path path, Header header) {
  for (StoredPiece& piece : header.pieces) piece.file = entries_.size();
  Entry& entry = entries_[add(std::move(path))];
  entry.has_closed_chunks = true;
  has_pytorch_file_ = true;
  return entry.header.emplace(std::move(header));
}

inline ZipEntry find_storage(FileHeader const& header, StoredPiece const& piece) {
  auto const after = header.storages.upper_bound(piece.bytes.begin);
  if (after == header.storages.begin()) return {};
  ZipEntry const& storage = std::prev(after)->second;
  return piece.bytes.end <= storage.bytes.end ? storage : ZipEntry{};
}

SHARDLIB_BODY ZipEntry FileSet::storage_of(StoredPiece const& piece) const {
  std::scoped_lock const lock{mutex_};
  std::optional<Header> const& header = entries_[piece.file].header;
  return header ? find_storage(*header, piece) : ZipEntry{};
}

SHARDLIB_BODY void FileSet::open_chunk(StoredPiece const& piece) const {
  std::scoped_lock const lock{mutex_};
  Entry& entry = entries_[piece.file];
  if (!entry.header || !entry.has_closed_chunks) return;
  std::vector<StoredPiece>& pieces = entry.header->pieces;
  open_chunk_locked(*entry.header, pieces[static_cast<std::size_t>(&piece - pieces.data())]);
}

SHARDLIB_BODY void FileSet::open_chunk_locked(Header& header, StoredPiece& piece) const {
  if (piece.box.numel() == 0 || !find_storage(header, piece).bytes.empty()) return;
  auto const file = open_locked(piece.file);
  ZipEntry const storage = torch_reader_for(file->path()).open_chunk(*file, piece);
  header.storages.emplace(storage.bytes.begin, storage);
}

inline FileHeader read_safetensors_header(File const& file, std::string_view start,
                                          std::optional<Manifest::FileEntry> const& listed) {
  std::string const text = read_header_text(file, start);
  if (listed) require_checksum(file.path(), text, *listed);
  SafetensorsHeader parsed = parse_header(quote_path(file.path()), text, file.size());
  Values notes = notes_in(parsed);
  return {checksum_of(text), static_cast<Index>(file.size()),
          pieces_in(quote_path(file.path()), std::move(parsed)), std::move(notes)};
}

SHARDLIB_BODY FileSet::Header const& FileSet::header(std::size_t number) const {
  std::scoped_lock const lock{mutex_};
  Entry& entry = entries_[number];
  if (entry.header) {
    for (std::size_t i = 0; entry.has_closed_chunks && i < entry.header->pieces.size(); ++i)
      open_chunk_locked(*entry.header, entry.header->pieces[i]);
    entry.has_closed_chunks = false;
    return *entry.header;
  }
  auto const file = open_locked(number);
  std::string const start = first_bytes(*file);
  bool const is_pytorchs = !entry.listed && is_zip(start);
  Header& made =
      entry.header.emplace(is_pytorchs ? torch_reader_for(entry.path).read_file(*file)
                                       : read_safetensors_header(*file, start, entry.listed));
  if (is_pytorchs) has_pytorch_file_ = true;
  for (StoredPiece& piece : made.pieces) piece.file = number;
  return made;
}

SHARDLIB_BODY std::shared_ptr<File const> FileSet::open(std::size_t number) const {
  std::scoped_lock const lock{mutex_};
  return open_locked(number);
}

SHARDLIB_BODY std::shared_ptr<File const> FileSet::open_locked(std::size_t number) const {
  Entry& entry = entries_[number];
  if (entry.file) return entry.file;
  if (open_.size() == max_open) {
    entries_[open_.front()].file.reset();
    open_.pop_front();
  }
  File file = entry.listed ? open_listed(entry.path, *entry.listed) : File::open(entry.path);
  if (entry.identity.value_or(file.identity()) != file.identity()) {
    throw FileError(quote_path(entry.path), " was replaced while it was being read. Try again.");
  }
  entry.identity = file.identity();
  open_.push_back(number);
  return entry.file = std::make_shared<File const>(std::move(file));
}

SHARDLIB_BODY void require_part_of(FileSet const& files, StoredTensor const& tensor,
                                   StoredPiece const& piece) {
  if (piece.format_dtype == tensor.format_dtype && piece.box.fits_in(tensor.shape)) return;
  throw FileError(quote_path(files.path(piece.file)), " holds ", piece.format_dtype, ' ', piece.box,
                  " of ", quote(tensor.name), ", which is ", tensor.format_dtype, ' ', tensor.shape,
                  " elsewhere. Keep the files of different models apart, or give the path of one.");
}

}  // namespace shardlib::detail
