#pragma once

#include <shardlib/checkpoint/disk/crc_check.hpp>
#include <shardlib/checkpoint/disk/scale_finder.hpp>
#include <shardlib/checkpoint/disk/stored_tiles.hpp>
#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/tensor/mover.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// The executor that fills pieces from files. Both ends may have any strides. It reads straight
/// into a piece that lies as the file does, and otherwise through a staged tile. It checks every
/// checksum, converts dtypes, and applies the scales of block-scaled FP8.
class FileReader {
 public:
  using Copy = Callback<void(Piece const& to, Piece const& from)>;

  /// Its tiles take at most half of `staging_bytes`, or else one chunk. `scaled_tile` is as in
  /// `ScaleFinder`.
  explicit FileReader(TensorIndex const& index, std::size_t staging_bytes = default_staging_bytes,
                      std::optional<Shape> const& scaled_tile = {})
      : index_{&index},
        staging_bytes_{staging_bytes},
        scale_finder_{index, scaled_tile},
        crcs_{index} {}

  /// Throws for all that would stop these boxes from being read as `dtype`, but for damaged values.
  void check(StoredTensor const& tensor, std::span<Box const> boxes, DType dtype);

  /// One CRC of PyTorch's covers a whole storage, so no read checks it. This does.
  [[nodiscard]] CrcCheck& crcs() { return crcs_; }

  /// Reads the chunks that the boxes meet, if they have checksums, only to check them.
  void verify(StoredTensor const& tensor, std::span<Box const> boxes);
  /// Reads all of a stored piece, and checks any checksums or CRC. It reports each tile's bytes.
  void verify(StoredPiece const& stored, Callback<void(std::size_t bytes)> report);

  /// Fills pieces of a tensor, all of one dtype. `copy` takes a staged tile to a piece.
  void read(StoredTensor const& tensor, std::span<Piece const> wanted, Copy copy);
  /// The same, for pieces in host memory.
  void read(StoredTensor const& tensor, std::span<Piece const> wanted);
  /// Reads row-major elements of the whole tensor into host memory.
  void read(StoredTensor const& tensor, Range range, DType dtype, void* values);

 private:
  using Scales = ScaleFinder::Scales;

  /// The scales that reading as `dtype` applies, if any. It throws if the dtypes do not convert.
  [[nodiscard]] std::optional<Scales> conversion(StoredTensor const& tensor, DType dtype);

  /// Plans the tiles of the pieces that `overlap` names. Each staged element takes `element_bytes`.
  [[nodiscard]] TileRequest request_for(TensorIndex::Overlap const& overlap,
                                        std::span<Piece const> wanted,
                                        std::size_t element_bytes) const;
  void read_tiles(StoredPiece const& stored, TileRequest const& request, TileSink const& sink);

  void dequantize(Piece const& codes, Scales const& scales, Callback<void(Piece const&)> take);
  [[nodiscard]] std::vector<float> read_scales(StoredTensor const& scales, Box const& box) const;

  TensorIndex const* index_;
  std::size_t staging_bytes_;
  ScaleFinder scale_finder_;
  CrcCheck crcs_;
  std::vector<std::uint64_t> staged_;
  std::vector<float> dequantized_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/file_reader.ipp>
#endif
