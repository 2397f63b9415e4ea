#pragma once

#include <shardlib/kernels/code_rows.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/tensor/launches.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// The rows that answer one request, or their gradients.
struct Parcel {
  int peer;
  Index rows;
  Index width;
  /// Every replica of a table gets the gradients, but only a rank's own answers it.
  bool is_answered;
  /// Its offset in the buffer in bytes, and among the plain values in floats, as of `lay_out`.
  Index at = 0;
  Index plain_at = 0;
};

/// One side of the exchange of rows: its parcels, peer by peer, and the bytes that they travel in.
/// It works on the side stream.
template <class Place>
class WireBuffer {
 public:
  explicit WireBuffer(Group<Place> const& group) : group_{group}, side_{group.side_stream()} {}

  /// The parcels come in the order of the peers, and then of their routes.
  std::vector<Parcel> parcels;

  /// Gives each parcel its place, and grows the buffer to hold them all.
  void lay_out(RowCodec codec, bool is_forward) {
    codec_ = codec;
    counts_.assign(static_cast<std::size_t>(group_.size()), 0);
    total_ = plain_floats_ = 0;
    for (Parcel& parcel : parcels) {
      Index const rows = is_forward && !parcel.is_answered ? 0 : parcel.rows;
      Index const bytes = round_up(rows * encoded_row_bytes(codec, parcel.width), alignment);
      parcel.at = std::exchange(total_, total_ + bytes);
      parcel.plain_at =
          std::exchange(plain_floats_, plain_floats_ + round_up(rows * parcel.width, block_size));
      counts_[static_cast<std::size_t>(parcel.peer)] += bytes;
    }
    bytes_.reserve(group_, total_, side_);
  }

  /// Whether rows travel as they are, so that `floats_of` a parcel are its values.
  [[nodiscard]] bool is_plain() const { return codec_.wire == Wire::fp32; }
  [[nodiscard]] float* floats_of(Parcel const& parcel) const {
    return reinterpret_cast<float*>(bytes_.data() + parcel.at);
  }

  /// Fills a parcel with sums, at the next `flush`.
  void write(Parcel const& parcel, RowSums const& sums) {
    float* const values = is_plain()
                              ? floats_of(parcel)
                              : plain_.reserve(group_, plain_floats_, side_) + parcel.plain_at;
    sums_.add({sums, values, parcel.width}, parcel.rows);
    if (!is_plain()) code(parcel, /*encodes=*/true, values);
  }

  /// Decodes a parcel into `values`, at the next `flush`.
  void read(Parcel const& parcel, float* values) {
    if (!is_plain()) return code(parcel, /*encodes=*/false, values);
    RowSums const rows{floats_of(parcel), DType::float32, parcel.width, parcel.width,
                       nullptr,           nullptr,        nullptr,      0};
    sums_.add({rows, values, parcel.width}, parcel.rows);
  }

  void flush() {
    sums_.run(group_, side_);
    codes_.run(group_, side_);
  }

  /// Collective. Sends each parcel into its peer's `other`. Both must have been laid out alike.
  void send_to(WireBuffer const& other) const {
    group_.all_to_all(used(), counts_, other.used(), other.counts_, side_);
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_.bytes() + plain_.bytes(); }

 private:
  /// A processor's widest loads then stay within a cache line.
  static constexpr Index alignment = 64;

  void code(Parcel const& parcel, bool encodes, float* values) {
    auto* const codes = reinterpret_cast<std::uint8_t*>(bytes_.data() + parcel.at);
    CodeRows const formula{codec_, encodes, values, codes, parcel.rows, parcel.width};
    codes_.add(formula, formula.count());
  }

  [[nodiscard]] std::span<std::byte> used() const {
    return {bytes_.data(), static_cast<std::size_t>(total_)};
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  RowCodec codec_;
  /// The bytes for each peer.
  std::vector<Index> counts_;
  Index total_ = 0;
  Scratch<std::byte, Place> bytes_;
  /// The sums before they are encoded.
  Scratch<float, Place> plain_;
  Index plain_floats_ = 0;
  Launches<WriteRowSums, Place> sums_;
  Launches<CodeRows, Place> codes_;
};

}  // namespace shardlib::detail
