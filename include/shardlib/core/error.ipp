#pragma once

#include <shardlib/core/error.hpp>

#include <exception>
#include <new>

namespace shardlib {

SHARDLIB_BODY SHARDLIB_NOINLINE Error::Error(ErrorKind kind,
                                             std::initializer_list<detail::TextPart> message)
    : std::runtime_error{std::string{prefix} + detail::TextPart::joined(message)}, kind_{kind} {}

namespace detail {

SHARDLIB_BODY SHARDLIB_NOINLINE Failure Failure::current() {
  try {
    throw;
  } catch (Error const& error) {
    return {error.kind(), std::string{error.message()}};
  } catch (std::bad_alloc const&) {
    return {ErrorKind::out_of_memory, "out of host memory. Use a smaller model or batch."};
  } catch (std::exception const& error) {
    return {ErrorKind::rank_failed, error.what()};
  } catch (...) {
    return {ErrorKind::rank_failed, "it threw something that is not a std::exception"};
  }
}

SHARDLIB_BODY Failure Failure::on_rank(int rank) const {
  if (message.starts_with("rank")) return *this;
  return {kind, concat("rank ", rank, " failed: ", message)};
}

SHARDLIB_BODY SHARDLIB_NOINLINE void Failure::raise() const {
  // clang-format off
    switch (kind) {
      case ErrorKind::usage:         throw UsageError(message);
      case ErrorKind::shape:         throw ShapeError(message);
      case ErrorKind::out_of_memory: throw OutOfMemoryError(message);
      case ErrorKind::file:          throw FileError(message);
      case ErrorKind::system:        throw SystemError(message);
      case ErrorKind::device:        throw DeviceError(message);
      case ErrorKind::mismatch:      throw MismatchError(message);
      case ErrorKind::timeout:       throw TimeoutError(message);
      case ErrorKind::transport:     throw TransportError(message);
      case ErrorKind::numeric:       throw NumericError(message);
      case ErrorKind::rank_failed:   break;
    }
  // clang-format on
  throw RankError(message);
}

SHARDLIB_BODY OutOfMemoryError out_of_memory(std::string_view what, std::string_view where,
                                             std::uint64_t needed, std::uint64_t free) {
  return OutOfMemoryError(what, " needs ", describe_bytes(needed), " of ", where, " memory, but ",
                          describe_bytes(free),
                          " are free. Use a smaller model, full sharding over more devices or "
                          "hosts, or a 16-bit parameter dtype.");
}

}  // namespace detail

}  // namespace shardlib
