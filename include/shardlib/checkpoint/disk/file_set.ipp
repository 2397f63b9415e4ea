#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/safetensors_reader.hpp>

#include <algorithm>

namespace shardlib::detail {

inline std::string read_header_text(File const& file) {
  std::uint64_t const size = file.size();
  std::string const start = file.read_text(0, std::min<std::uint64_t>(size, sniffed_bytes));
  return file.read_text(length_bytes, header_length(quote_path(file.path()), start, size));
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
    parse_header(quote_path(path), read_header_text(file), file.size());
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
  require_checksum(path, listed.rank ? read_header_text(file) : file.read_text(0, file.size()),
                   listed);
}

SHARDLIB_BODY std::size_t FileSet::add(Path path, std::optional<Manifest::FileEntry> listed) {
  entries_.push_back({std::move(path), std::move(listed)});
  return entries_.size() - 1;
}

SHARDLIB_BODY FileSet::Header const& FileSet::header(std::size_t number) const {
  std::scoped_lock const lock{mutex_};
  Entry& entry = entries_[number];
  if (entry.header) return *entry.header;
  auto const file = open_locked(number);
  std::string const text = read_header_text(*file);
  if (entry.listed) require_checksum(entry.path, text, *entry.listed);
  SafetensorsHeader parsed = parse_header(quote_path(entry.path), text, file->size());
  Values notes = notes_in(parsed);
  Header& made = entry.header.emplace(Header{checksum_of(text), static_cast<Index>(file->size()),
                                             pieces_in(quote_path(entry.path), std::move(parsed)),
                                             std::move(notes)});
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
