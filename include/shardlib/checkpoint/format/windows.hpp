#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/shape.hpp>

#include <span>
#include <vector>

// Files of whole tensors are written front to back, through a buffer of a fixed size. This is how
// they are cut to fit it, which every rank works out alike.

namespace shardlib::detail {

/// A whole tensor on its way to a file.
struct StreamedTensor {
  /// Its position in the caller's list of tensors. A file may need one of those more than once.
  std::size_t source;
  Shape shape;
  /// The dtype that its writer gets it in.
  DType dtype;
  /// It is cut only after a multiple of `grain` elements, counted afresh after each `period`.
  Index grain = 1;
  Index period = Shape::max_elements;
};

/// The tensors of one file, in the order in which they are written.
using StreamedFile = std::vector<StreamedTensor>;

/// What a writer holds of one file at a time.
struct Window {
  struct Part {
    /// A position among the file's tensors.
    std::size_t tensor;
    Range elements;
    /// Where they lie in the buffer, in bytes.
    std::size_t offset;
  };

  std::size_t file;
  /// None is empty.
  std::vector<Part> parts{};
  std::size_t bytes = 0;
  bool ends_file = false;
};

/// Gives the windows of one writer's files in order, at least one for each.
class WindowCutter {
 public:
  /// The writer's files are those at the positions `own`. A window passes `bytes` only where one
  /// grain does.
  WindowCutter(std::span<StreamedFile const> files, Range own, std::size_t bytes)
      : files_{files.first(static_cast<std::size_t>(own.end))},
        bytes_{bytes},
        file_{static_cast<std::size_t>(own.begin)} {}

  [[nodiscard]] bool is_done() const { return file_ == files_.size(); }
  /// @pre It is not done.
  Window next();

  /// The bytes of the largest of the windows to come.
  [[nodiscard]] std::size_t most_bytes() const;

 private:
  std::span<StreamedFile const> files_;
  std::size_t bytes_;
  std::size_t file_;
  std::size_t tensor_ = 0;
  Index element_ = 0;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/windows.ipp>
#endif
