#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/shard_writer.hpp>
#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/format/safetensors_reader.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "fuzz/target.hpp"

// Safetensors files, indexes and manifests, each followed as far as the values.

namespace fuzz {

using sl::detail::piece_to_store;
using sl::detail::StoredPiece;

/// A matrix by columns, a vector by rows, a scalar and an empty tensor, on two ranks.
inline std::vector<StoredPiece> pieces_of_rank(sl::Index rank) {
  std::vector pieces{piece_to_store("w", sl::DType::float32, {{0, 2 * rank}, {3, 2}}),
                     piece_to_store("seen", sl::DType::int64, {{rank}, {1}})};
  if (rank == 1) return pieces;
  pieces.push_back(piece_to_store("scale", sl::DType::bfloat16, {}));
  pieces.push_back(piece_to_store("none", sl::DType::uint8, sl::Box::whole({0, 5})));
  return pieces;
}

inline void write_shard(fs::path const& path, sl::Index rank) {
  std::vector<StoredPiece> const pieces = pieces_of_rank(rank);
  sl::detail::ShardWriter writer{path, pieces};
  std::array<std::byte, 64> const zeros{};
  for (StoredPiece const& piece : pieces) {
    sl::DType const dtype = sl::detail::stored_as(piece).dtype;
    writer.write(piece.name, {0, piece.box.numel()}, dtype, zeros.data());
  }
  writer.finish();
}

/// Files that pass their checks can be read whole, and written again as `merge` would.
inline void read_everything(sl::TensorFiles const& files, std::uint64_t bytes_on_disk) {
  files.verify();
  sl::detail::SafetensorsHeader merged;
  for (sl::StoredTensor const& tensor : files.tensors()) {
    sl::Index const count = tensor.shape.numel();
    require(sl::detail::bytes_of(count, tensor.dtype) <= bytes_on_disk, "a tensor is on disk");
    sl::DType const dtype =
        sl::detail::is_floating(tensor.dtype) ? sl::DType::float64 : tensor.dtype;
    std::vector<std::byte> values(sl::detail::bytes_of(count, dtype));
    for (sl::Range const range : {sl::Range{0, count}, {count / 3, count - count / 3}}) {
      sl::detail::FileReader{sl::detail::tensor_index_of(files)}.read(tensor, range, dtype,
                                                                      values.data());
    }
    if (tensor.name != sl::detail::metadata_key)
      merged.tensors.push_back(sl::detail::to_store(tensor));
  }
  static Scratch const folder{"merged"};
  auto const layout = sl::detail::lay_out(std::move(merged));
  fs::resize_file(put(folder / "merged", layout.prefix), layout.file_bytes);
  auto const read_back = [&] {
    sl::TensorFiles const again{folder / "merged"};
    for (sl::StoredTensor const& tensor : again.tensors())
      require(tensor.format_shape == files.at(tensor.name).format_shape, "shapes read back");
  };
  require(accepts<sl::FileError>("", read_back), "what is merged can be opened");
}

/// Puts the length before a header, and after it the zeros that its offsets ask for.
inline void put_with_frame(fs::path const& path, std::string_view header) {
  constexpr sl::Index most_bytes = 1 << 16;
  put(path, test::safetensors(std::string{header}));
  sl::Index end = 0;
  accepts<sl::FileError>(path.native(), [&] {
    for (auto const& tensor : sl::detail::parse_entries(path.native(), header).tensors)
      end = std::max(end, tensor.bytes.end);
  });
  if (end > 0) fs::resize_file(path, std::min(end, most_bytes));
}

/// The input is a file. Few mutations keep a file's lengths right, so one that starts with a brace
/// is instead the headers of up to three, parted by zero bytes.
inline void run_safetensors(std::string_view input) {
  static Scratch const folder{"safetensors"};
  std::array const names{"a.safetensors", "b.safetensors", "c.safetensors"};
  for (char const* const name : names) fs::remove(folder / name);
  if (input.starts_with('{')) {
    auto const headers = split(input, '\0', names.size());
    for (std::size_t i = 0; i < headers.size(); ++i) put_with_frame(folder / names[i], headers[i]);
  } else {
    put(folder / names[0], input);
  }
  std::uint64_t bytes = 0;
  for (auto const& entry : fs::directory_iterator{folder.path()}) bytes += entry.file_size();
  for (fs::path const& path : {folder / names[0], fs::path{folder.path()}}) {
    accepts<sl::FileError>(folder.path(), [&] { read_everything(sl::TensorFiles{path}, bytes); });
  }
}

inline Seeds safetensors_seeds() {
  Scratch const folder{"seeds"};
  write_shard(folder / "shard", 0);
  Seeds seeds{test::content_of(folder / "shard")};
  auto const text_of = [](sl::detail::SafetensorsHeader const& header) {
    return sl::detail::lay_out(header).prefix.substr(sl::detail::length_bytes);
  };
  for (auto const& [name, bits, dtype] : sl::detail::format_dtypes) {
    std::vector<std::string> pieces;
    for (sl::Index const rank : {0, 1}) {
      auto header = sl::detail::shard_header(pieces_of_rank(rank));
      std::erase_if(header.metadata, [](auto const& entry) {
        return entry.first.starts_with(sl::detail::checksum_prefix);  // as PyTorch writes them
      });
      if (!dtype && bits == 8) header.tensors[0] = {"w", {3, 2}, dtype, name, {0, 6}};
      if (bits == 4) header.tensors[0] = {"w", {3, 4}, dtype, name, {0, 6}};
      if (rank == 0) header.tensors.push_back({"x", {2, 4}, dtype, name, {0, bits}});
      pieces.push_back(text_of(header));
    }
    seeds.push_back(pieces[0] + '\0' + pieces[1]);
  }
  seeds.push_back(text_of(sl::detail::plain_header({{"step", "3"}})));
  return seeds;
}

/// The input is the index of a model that has a link to a file outside it.
inline void run_index(std::string_view input) {
  static Scratch const cache{"index"};
  fs::path const model = cache / "model";
  if (!fs::exists(model)) {
    put(model / "a.safetensors", test::file_with({test::scalar("a", 1), test::scalar("b", 2)}));
    put(model / "sub/c.safetensors", test::file_with({test::scalar("c", 3)}));
    fs::create_symlink(put(cache / "blob", test::file_with({test::scalar("d", 4)})), model / "d");
  }
  fs::path const index = put(model / test::index_file, input);
  accepts<sl::FileError>(model.native(), [&] {
    for (auto const& [file, names] : sl::detail::read_index(index)) {
      fs::path const path = (model / file).lexically_normal();
      require(path.native().starts_with(model.native() + '/'), "a file is inside the folder");
    }
    sl::TensorFiles const files{model};
    require(files.file_count() <= 3, "a file is read once, however its path is spelt");
    read_everything(files, sizeof(float));
  });
}

inline Seeds index_seeds() {
  return {test::index_with(R"("a": "a.safetensors", "b": "a.safetensors")"),
          test::index_with(R"("a": "./a.safetensors", "c": "sub/c.safetensors", "d": "d")")};
}

/// Writes the files of a checkpoint, and returns its manifest.
inline std::string write_checkpoint(Scratch const& folder) {
  using sl::detail::stored_as;
  sl::detail::Manifest manifest{.ranks = 2, .values = {{"step", "12"}, {"note", "\"é\"\n"}}};
  for (sl::Index const rank : {0, 1}) {
    std::string const name = sl::detail::shard_file_name(rank, 0, 1);
    write_shard(folder / name, rank);
    sl::detail::FileSet file;
    auto const& header = file.header(file.add(folder / name));
    manifest.files[name] = {rank, header.file_bytes, header.checksum};
  }
  put(folder / "config.json", "{}");
  manifest.files["config.json"] = {{}, 2, sl::detail::checksum_of("{}")};
  manifest.tensors["w"] = {stored_as("w", {3, 4}, sl::DType::float32), {{0, 2}, 1, 2, 2}};
  manifest.tensors["seen"] = {stored_as("seen", {2}, sl::DType::int64), {{0, 2}, -1, 1, 1}};
  manifest.tensors["seen"].tensor.per_rank = true;
  manifest.tensors["scale"] = {stored_as("scale", {}, sl::DType::bfloat16), {{0, 1}}};
  manifest.tensors["none"] = {stored_as("none", {0, 5}, sl::DType::uint8), {{0, 1}}};
  return manifest_json(manifest);
}

/// The input is the manifest of those files. It is tried as it is, and with its checksum mended.
inline void run_manifest(std::string_view input) {
  static Scratch const folder{"manifest"};
  [[maybe_unused]] static std::string const original = write_checkpoint(folder);
  auto const open_under = [&](std::string_view text) {
    put(folder / sl::detail::manifest_name, text);
    accepts<sl::FileError>(folder.path(),
                           [&] { read_everything(sl::TensorFiles{folder.path()}, 64); });
  };
  open_under(input);

  using sl::detail::parse_manifest;
  sl::detail::Manifest manifest;
  auto const parse = [&] { manifest = sl::detail::parse_unverified_manifest(input, "it").first; };
  if (!accepts<sl::FileError>("it", parse)) return;
  for (auto const& [name, file] : manifest.files) {
    require(fs::path{name}.filename() == name && name != "..", "a file is in the folder");
  }
  std::string const mended = manifest_json(manifest);
  require(manifest_json(parse_manifest(mended, "it")) == mended, "a manifest reads back");
  if (mended != input) open_under(mended);
}

inline Seeds manifest_seeds() { return {write_checkpoint(Scratch{"seeds"})}; }

}  // namespace fuzz
