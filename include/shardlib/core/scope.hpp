#pragma once

#include <functional>
#include <utility>

namespace shardlib {

/// Keeps a mode on until it is destroyed. Its end never communicates and never throws. It must not
/// outlive the object that made it.
class [[nodiscard]] Scope {
 public:
  /// `end` runs once, in the destructor, and must not throw.
  explicit Scope(std::function<void()> end) : end_{std::move(end)} {}
  /// Takes the mode over, so that `other` ends nothing.
  Scope(Scope&& other) noexcept : end_{std::exchange(other.end_, nullptr)} {}
  Scope& operator=(Scope&&) = delete;
  ~Scope() {
    if (end_) end_();
  }

 private:
  std::function<void()> end_;
};

}  // namespace shardlib
