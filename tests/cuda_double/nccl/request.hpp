// One call of a collective, a send or a receive, and the rules that it must keep.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cuda_double/engine/memory.hpp"
#include "cuda_double/engine/stream.hpp"

namespace cuda_double {

enum class Kind { all_gather, reduce_scatter, all_reduce, broadcast, send, receive };

/// What ranks must agree on. It heads every message.
struct Signature {
  Kind kind{};
  std::size_t count = 0;
  ncclDataType_t type{};
  ncclRedOp_t op = ncclSum;
  int root = 0;

  bool operator==(Signature const&) const = default;

  [[nodiscard]] bool is_collective() const { return kind != Kind::send && kind != Kind::receive; }
  [[nodiscard]] bool reduces() const {
    return kind == Kind::reduce_scatter || kind == Kind::all_reduce;
  }
  /// The size of `count` elements.
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] char const* name() const;
  [[nodiscard]] std::string describe() const;
};

struct Request {
  Signature signature;
  int peer = 0;  ///< Of a send or a receive.
  std::span<std::byte const> input{};
  std::span<std::byte> output{};
  std::shared_ptr<Stream> stream{};
};

using Requests = std::vector<Request>;

/// Works out how much of each buffer `rank` uses.
[[nodiscard]] Request make_request(Signature const& signature, void const* input, void* output,
                                   int peer, int rank, int ranks);

// Each returns what is wrong, or an empty string.
[[nodiscard]] std::string check_arguments(Request const& request, int ranks);
[[nodiscard]] std::string check_buffers(Request const& request, int rank, int device,
                                        Memory& memory);
[[nodiscard]] std::string check_group(Requests const& group, int rank);

}  // namespace cuda_double
