#pragma once

#include <shardlib/core/text.hpp>

#include <cerrno>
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
  Error(ErrorKind kind, std::initializer_list<detail::TextPart> message);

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
  static Failure current();

  /// The same failure as other ranks should see it, unless it already says whose it is.
  [[nodiscard]] Failure on_rank(int rank) const;
  [[noreturn]] void raise() const;
};

/// Runs a destructor's work and drops what it throws. Such an error has broken the device or the
/// group for good, and the call that first met it has reported it.
template <class Work>
void ignoring_errors(Work work) noexcept {
  try {
    work();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

/// The error for a request that does not fit in the memory `where`.
OutOfMemoryError out_of_memory(std::string_view what, std::string_view where, std::uint64_t needed,
                               std::uint64_t free);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/core/error.ipp>
#endif
