#pragma once

#include <shardlib/kernels/row_codec.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Queues the encoding of `rows` rows of `width` floats, into `encoded_row_bytes` for each. The
/// bytes are aligned to 4, and both are in the placement's memory.
template <class Stream>
void encode_rows(RowCodec codec, float const* values, std::byte* bytes, Index rows, Index width,
                 Stream const& stream) {
  if (codec.wire == Wire::fp32) {
    return Stream::Place::copy(bytes, values, bytes_of(rows * width, DType::float32), stream);
  }
  shardlib::for_each(stream, rows,
                     CodeRows{codec, true, const_cast<float*>(values),
                              reinterpret_cast<std::uint8_t*>(bytes), width});
}

/// Queues the inverse of `encode_rows`, given the same codec, rows and width.
template <class Stream>
void decode_rows(RowCodec codec, std::byte const* bytes, float* values, Index rows, Index width,
                 Stream const& stream) {
  if (codec.wire == Wire::fp32) {
    return Stream::Place::copy(values, bytes, bytes_of(rows * width, DType::float32), stream);
  }
  auto* const coded = reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(bytes));
  shardlib::for_each(stream, rows, CodeRows{codec, false, values, coded, width});
}

/// The rows that answer one request, or their gradients.
struct Parcel {
  int peer;
  Index rows;
  Index width;
  /// Every replica of a table gets the gradients, but only a rank's own answers it.
  bool is_answered;
  /// Its offset in the buffer in bytes, as of the last `lay_out`.
  Index at = 0;
};

/// One side of the exchange of rows: its parcels, peer by peer, and the bytes that they travel in.
template <class Place>
class WireBuffer {
 public:
  /// The parcels come in the order of the peers, and then of their routes.
  std::vector<Parcel> parcels;

  /// Gives each parcel its place, and grows the buffer to hold them all.
  void lay_out(Group<Place> const& group, RowCodec codec, bool is_forward,
               StreamRef<Place> stream) {
    counts_.assign(static_cast<std::size_t>(group.size()), 0);
    total_ = 0;
    for (Parcel& parcel : parcels) {
      Index const rows = is_forward && !parcel.is_answered ? 0 : parcel.rows;
      Index const bytes =
          round_up(rows * encoded_row_bytes(codec, parcel.width), Index{access_bytes});
      parcel.at = std::exchange(total_, total_ + bytes);
      counts_[static_cast<std::size_t>(parcel.peer)] += bytes;
    }
    bytes_.reserve(group, total_, stream);
  }

  [[nodiscard]] std::byte* data_of(Parcel const& parcel) const { return bytes_.data() + parcel.at; }

  /// Collective. Sends each parcel into its peer's `other`. Both must have been laid out alike.
  void send_to(WireBuffer const& other, Group<Place> const& group, StreamRef<Place> stream) const {
    group.all_to_all(used(), counts_, other.used(), other.counts_, stream);
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_.bytes(); }

 private:
  [[nodiscard]] std::span<std::byte> used() const {
    return {bytes_.data(), static_cast<std::size_t>(total_)};
  }

  /// The bytes for each peer.
  std::vector<Index> counts_;
  Index total_ = 0;
  Scratch<std::byte, Place> bytes_;
};

}  // namespace shardlib::detail
