#pragma once

#include <shardlib/tensor/mover.hpp>

namespace shardlib::detail {

/// Moves one tensor at a time, for callers that do not yet plan for all.
class Redistributor {
 public:
  Redistributor(AnyGroup const& group, std::size_t staging_bytes) : mover_{group, staging_bytes} {}
  void run(std::string const& name, Shape const& shape, DType from_dtype, std::vector<Piece> from,
           DType to_dtype, std::vector<Piece> to) {
    mover_.move({{name, shape, from_dtype, std::move(from)}},
                {{name, shape, to_dtype, std::move(to)}});
  }

 private:
  Mover mover_;
};

}  // namespace shardlib::detail
