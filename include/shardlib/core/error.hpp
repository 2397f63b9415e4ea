#pragma once

#include <shardlib/core/text.hpp>

#include <cerrno>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

namespace shardlib {

/// What went wrong, as a value. Each kind has its own alias of `ErrorOf`, such as `UsageError`.
enum class ErrorKind : std::uint8_t {
  usage,
  shape,
  out_of_memory,
  file,
  system,
  device,
  mismatch,
  timeout,
  rank_failed,
  transport,
  numeric,
};

/// The base of everything that shardlib throws. The kind lets an error keep its type when it
/// travels to another rank.
class Error : public std::runtime_error {
 public:
  /// The same on every rank that the error has travelled to.
  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

  /// `what()` without the library's name in front.
  [[nodiscard]] std::string_view message() const noexcept {
    return std::string_view{what()}.substr(prefix.size());
  }

 protected:
  /// Not public: make an `ErrorOf`.
  SHARDLIB_NOINLINE Error(ErrorKind kind, std::initializer_list<detail::TextPart> message)
      : std::runtime_error{std::string{prefix} + detail::TextPart::joined(message)}, kind_{kind} {}

 private:
  static constexpr std::string_view prefix = "shardlib: ";
  ErrorKind kind_;
};

/// The error of one kind. Its arguments are joined into the message.
template <ErrorKind Kind>
class ErrorOf : public Error {
 public:
  /// Takes strings, numbers and anything that has a `to_string`, and puts nothing between them.
  template <class... Rest>
  explicit ErrorOf(std::string_view first, Rest const&... rest) : Error{Kind, {first, rest...}} {}
};

/// An argument, or an order of calls, that the contract forbids. Nothing was changed, unless the
/// call says otherwise.
using UsageError = ErrorOf<ErrorKind::usage>;
/// Shapes or counts that do not fit each other.
using ShapeError = ErrorOf<ErrorKind::shape>;
/// An allocation or a plan that does not fit in the memory of the host or of a GPU.
using OutOfMemoryError = ErrorOf<ErrorKind::out_of_memory>;
/// A file that is missing, damaged or cannot be written.
using FileError = ErrorOf<ErrorKind::file>;
/// The operating system refused a thread, a process or a socket.
using SystemError = ErrorOf<ErrorKind::system>;
/// A GPU is absent, or its runtime reported an error.
using DeviceError = ErrorOf<ErrorKind::device>;
/// Ranks made different calls, or hold different models or options.
using MismatchError = ErrorOf<ErrorKind::mismatch>;
/// A wait passed the group's deadline.
using TimeoutError = ErrorOf<ErrorKind::timeout>;
/// Another rank threw, died or left.
using RankError = ErrorOf<ErrorKind::rank_failed>;
/// The communication library reported an error.
using TransportError = ErrorOf<ErrorKind::transport>;
/// Gradients are not finite, where that was asked to be an error or has gone on too long.
using NumericError = ErrorOf<ErrorKind::numeric>;

namespace detail {

/// An error as a value, which can be stored and sent.
struct Failure {
  ErrorKind kind = ErrorKind::rank_failed;
  std::string message;

  /// Describes the exception that is being handled.
  SHARDLIB_NOINLINE static Failure current() {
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

  /// The same failure as other ranks should see it, unless it already says whose it is.
  [[nodiscard]] Failure on_rank(int rank) const {
    if (message.starts_with("rank")) return *this;
    return {kind, concat("rank ", rank, " failed: ", message)};
  }

  [[noreturn]] SHARDLIB_NOINLINE void raise() const {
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
};

/// For destructors. What makes them fail has broken the device or the group for good, and the call
/// that first met it has reported it.
template <class Work>
void ignoring_errors(Work work) noexcept {
  try {
    work();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

/// The error for a request that does not fit in the memory `where`.
inline OutOfMemoryError out_of_memory(std::string_view what, std::string_view where,
                                      std::uint64_t needed, std::uint64_t free) {
  return OutOfMemoryError(what, " needs ", describe_bytes(needed), " of ", where, " memory, but ",
                          describe_bytes(free),
                          " are free. Use a smaller model, full sharding over more devices or "
                          "hosts, or a 16-bit parameter dtype.");
}

}  // namespace detail
}  // namespace shardlib
