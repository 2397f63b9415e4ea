#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/torch_reader.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/safetensors_reader.hpp>
#include <shardlib/checkpoint/torch/flatten.hpp>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

// A folder of `torch.distributed.checkpoint`. Its pickled metadata gives each tensor's dtype, shape
// and chunks, and a range of a file for each chunk and for each other object. Every such range is
// an archive from `torch.save`. The classes have moved between modules, so only their fields count.

namespace shardlib::detail {

inline constexpr std::size_t max_chunks = 2'000'000;

/// Opens the archive that the metadata puts in these bytes.
inline TorchArchive open_part(File const& file, std::string const& name, Range bytes) {
  if (std::cmp_less(file.size(), bytes.end))
    refuse_cut_file(quote_path(file.path()), file.size(),
                    {.name = name, .shape = {}, .bytes = bytes});
  auto const sniffed = std::min(static_cast<std::size_t>(bytes.size()), sniffed_bytes);
  if (!is_zip(file.read_text(static_cast<std::uint64_t>(bytes.begin), sniffed))) {
    TensorLabel{name, quote_path(file.path())}.refuse(
        "is not in the format of torch.save. Copy the folder again if it is damaged, or else save "
        "it with the default planner and `serialization_format`");
  }
  return {file, bytes, concat(quote_path(file.path()), " at byte ", bytes.begin)};
}

inline ZipEntry open_chunk(File const& file, StoredPiece& chunk) {
  TorchArchive archive = open_part(file, chunk.name, chunk.bytes);
  std::optional<TorchArchive::Tensor> const found = archive.tensor(archive.root(), chunk.name);
  if (!found || found->piece.format_dtype != chunk.format_dtype ||
      found->piece.shape != chunk.shape) {
    TensorLabel{chunk.name, archive.subject()}.refuse(
        concat("is not the ", chunk.format_dtype, ' ', chunk.shape, " that the metadata lists. ",
               "Restore the folder, whose files may be of different saves"));
  }
  chunk.bytes = found->piece.bytes;
  chunk.strides = found->piece.strides;
  return found->storage;
}

class MetadataReader {
 public:
  explicit MetadataReader(Path const& folder)
      : folder_{folder},
        subject_{quote_path(folder / distributed_metadata_name)},
        names_{subject_} {}

  DistributedCheckpoint read() && {
    File const file = File::open(folder_ / distributed_metadata_name);
    require_pickle_fits(subject_, file.size());
    Pickle const pickle = unpickle(file.read_text(0, file.size()), subject_);
    names_.expansion().allow_for(pickle);
    result_.checksum = checksum_of(pickle.source);

    Pickled const metadata{pickle, pickle.root};
    Pickled const entries = metadata.field("state_dict_metadata");
    require_known(entries, metadata.field("version"));
    list_places(metadata.field("storage_data"));
    for (std::size_t i = 0; i < entries.size(); i += 2) {
      std::string const name{entries[i].text()};
      if (entries[i + 1].callee()[1].text() == "BytesStorageMetadata") {
        Place const place = take_place({name, subject_}, {});
        objects_[place.file].emplace_back(name, place.bytes);
      } else {
        add_tensor(name, entries[i + 1]);
      }
    }
    require_apart();
    for (auto const& [name, objects] : objects_) add_objects(std::string{name}, objects);
    std::ranges::sort(result_.tensors, {}, &StoredTensor::name);
    for (auto& [name, header] : result_.files)
      std::ranges::sort(header.pieces, {}, &StoredPiece::name);
    return std::move(result_);
  }

 private:
  using Kind = Pickle::Kind;
  /// A name, and the offsets of a chunk.
  using Key = std::pair<std::string_view, std::vector<Index>>;
  using Objects = std::vector<std::pair<std::string, Range>>;

  struct Place {
    std::string_view file;
    Range bytes;
  };

  void require_known(Pickled entries, Pickled version) const {
    if (!entries.is(Kind::dictionary)) {
      throw FileError(subject_, " is not the metadata of torch.distributed.checkpoint. Check that ",
                      "it is the right folder.");
    }
    if (version.is(Kind::none) || version.text().starts_with("1.")) return;
    throw FileError(subject_, " is of version ", quote(version.text().substr(0, 40)),
                    ", and only version 1 is read. Convert it with PyTorch's dcp_to_torch_save.");
  }

  static Key key_of(std::string_view name, Pickled offsets) {
    Pickled const items = without_size_class(offsets);
    Key key{name, {}};
    for (std::size_t i = 0; i < std::min<std::size_t>(items.size(), Shape::max_dimensions + 1); ++i)
      key.second.push_back(items[i].count().value_or(-1));
    return key;
  }

  void list_places(Pickled places) {
    for (std::size_t i = 0; i < places.size(); i += 2) {
      std::string_view const name = places[i].field("fqn").text();
      require_short_name(subject_, name);
      count_chunk(places_listed_, name);
      places_.emplace(key_of(name, places[i].field("offset")), places[i + 1]);
    }
  }

  void count_chunk(std::size_t& count, std::string_view name) {
    names_.expansion().spend(sizeof(StoredPiece) + name.size());
    if (++count <= max_chunks) return;
    throw FileError(subject_, " lists more than the limit of ", max_chunks,
                    " chunks. Convert it with PyTorch's dcp_to_torch_save.");
  }

  /// Each place serves once.
  Place take_place(TensorLabel const& label, std::optional<Pickled> offsets) {
    auto const found =
        places_.extract(offsets ? key_of(label.name, *offsets) : Key{label.name, {}});
    if (!found) label.refuse_damage("no file is listed for a part of it");
    Pickled const info = found.mapped();
    if (Pickled const transforms = info.field("transform_descriptors"); transforms.size() > 0) {
      label.refuse(concat("was written through the extension ",
                          quote(transforms[0].text().substr(0, 80)),
                          ". Save it with no `_extensions`"));
    }
    std::string_view const file = info.field("relative_path").text();
    require_short_name(subject_, file);
    if (!stays_inside(file)) {
      label.refuse(concat("lies in ", quote(file), ", which is not a path inside the folder. Save ",
                          "it with PyTorch's FileSystemWriter"));
    }
    Index const offset = info.field("offset").count().value_or(-1);
    Index const length = info.field("length").count().value_or(-1);
    if (std::min(offset, length) < 0 || std::max(offset, length) > Shape::max_elements)
      label.refuse_damage("its place in its file is not a range of bytes");
    names_.expansion().spend(file.size());
    taken_.push_back({file, {offset, offset + length}});
    return taken_.back();
  }

  void add_tensor(std::string const& name, Pickled entry) {
    names_.claim(name);
    TensorLabel const label{name, subject_};
    // The properties are a tuple that starts with the dtype.
    TorchDType const& dtype = torch_dtype(entry.field("properties").state()[0], label);
    result_.tensors.push_back(stored_as(unplaced_piece(entry.field("size"), dtype, label)));
    Pickled const chunks = entry.field("chunks");
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      count_chunk(chunks_listed_, name);
      StoredPiece piece = unplaced_piece(chunks[i].field("sizes"), dtype, label);
      if (piece.box.numel() == 0) continue;
      piece.box.offsets = per_dimension(chunks[i].field("offsets"), dtype, 0, label);
      if (piece.box.offsets.ndim() != piece.box.sizes.ndim() ||
          !piece.box.fits_in(result_.tensors.back().shape))
        label.refuse_damage("a chunk lies outside it");
      Place const place = take_place(label, chunks[i].field("offsets"));
      if (std::cmp_less(place.bytes.size(),
                        bytes_of(piece.box.numel(), result_.tensors.back().dtype)))
        label.refuse_damage("a chunk has fewer bytes than values");
      piece.bytes = place.bytes;
      result_.files[std::string{place.file}].pieces.push_back(std::move(piece));
    }
  }

  /// No byte is then read for two entries, however many there are.
  void require_apart() {
    std::ranges::sort(taken_, {},
                      [](Place const& place) { return std::pair{place.file, place.bytes.begin}; });
    auto const first = std::ranges::adjacent_find(taken_, [](Place const& a, Place const& b) {
      return a.file == b.file && a.bytes.end > b.bytes.begin;
    });
    if (first == taken_.end()) return;
    throw FileError(subject_, " puts two entries in the bytes ", first->bytes, " of ",
                    quote(first->file), ". Save it again, in the default `serialization_format`.");
  }

  /// What is not a tensor is read at once, because only its archive tells what it is.
  void add_objects(std::string const& file_name, Objects const& objects) {
    File const file = File::open(folder_ / file_name);
    FileHeader& header = result_.files[file_name];
    std::size_t const chunks = header.pieces.size();
    for (auto const& [name, bytes] : objects) {
      TorchArchive archive = open_part(file, name, bytes);
      names_.add(archive, bytes.size(), name, header);
    }
    for (StoredPiece const& piece : std::span{header.pieces}.subspan(chunks))
      result_.tensors.push_back(stored_as(piece));
  }

  Path folder_;
  std::string subject_;
  Flattener names_;
  DistributedCheckpoint result_{};
  std::map<Key, Pickled> places_;
  std::vector<Place> taken_;
  std::map<std::string_view, Objects> objects_;
  std::size_t places_listed_ = 0;
  std::size_t chunks_listed_ = 0;
};

inline DistributedCheckpoint read_distributed(Path const& folder) {
  return MetadataReader{folder}.read();
}

}  // namespace shardlib::detail
