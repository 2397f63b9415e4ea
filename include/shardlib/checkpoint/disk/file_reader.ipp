#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/disk/piece_reader.hpp>
#include <shardlib/tensor/cast.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void FileReader::read(StoredTensor const& tensor, std::span<Piece const> wanted) {
  for (Piece const& piece : wanted) require_readable_as(tensor, piece.dtype);
  for (TensorIndex::Overlap const& overlap : index_->locate(tensor, wanted)) {
    PieceReader reader{index_->files().open(overlap.stored->file), *overlap.stored, tensor.dtype};
    for (std::size_t const i : overlap.targets) {
      DType const dtype = wanted[i].dtype;
      for_each_common_run(
          overlap.stored->box, wanted[i].box, [&](Index from, Index to, Index count) {
            reader.read({from, from + count}, dtype, advance(wanted[i].data, to, dtype));
          });
    }
  }
}

SHARDLIB_BODY void FileReader::read(StoredTensor const& tensor, Range range, DType dtype,
                                    void* values) {
  require_readable_as(tensor, dtype);
  read(tensor, pieces_of_part({Box::whole(tensor.shape), values, dtype}, range));
}

SHARDLIB_BODY void FileReader::require_readable_as(StoredTensor const& tensor, DType wanted) const {
  if (can_cast(tensor.dtype, wanted)) return;
  throw FileError(quote(tensor.name), " in ", quote_path(index_->path()), " is stored as ",
                  tensor.format_dtype, ", which cannot be read as ", wanted, ". ", casting_rule,
                  ": read it as ", tensor.dtype, '.');
}

SHARDLIB_BODY void TensorIndex::read(StoredTensor const& tensor, Range range, DType dtype,
                                     void* values) const {
  FileReader{*this}.read(tensor, range, dtype, values);
}

}  // namespace shardlib::detail
