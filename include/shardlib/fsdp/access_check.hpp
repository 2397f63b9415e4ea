#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/fsdp/plan.hpp>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

// These are null unless the program has AddressSanitizer, however this file was compiled.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming,
// readability-redundant-declaration)
extern "C" {
__attribute__((weak, visibility("default"))) void __asan_poison_memory_region(
    void const volatile* addr, std::size_t size);
__attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(
    void const volatile* addr, std::size_t size);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming,
// readability-redundant-declaration)

namespace shardlib::detail {

/// Lends the engine private copies of flat buffers, so that an access which shared memory would let
/// pass is caught. See `ShardingOptions::check_access`.
template <class Place>
class AccessCheck {
 public:
  static bool is_wanted(ShardingOptions const& options) {
    return options.check_access ||
           (Place::memory == Memory::host && __asan_poison_memory_region != nullptr);
  }

  AccessCheck(Group<Place> const& group, ShardingPlan const& plan, DType dtype)
      : group_{group}, plan_{plan} {
    auto const make = [&](FlatLayout const& layout, DType element) {
      return Loan{
          local_buffer<std::byte>(group, static_cast<Index>(bytes_of(layout.size(), element)))};
    };
    for (UnitLayout const& unit : plan.units) {
      units_.push_back({make(unit.trained, dtype), make(unit.frozen, dtype),
                        make(unit.typed, DType::uint8), make(unit.trained, dtype)});
    }
    group.synchronize(group.stream());
  }
  AccessCheck(AccessCheck const&) = delete;
  AccessCheck& operator=(AccessCheck const&) = delete;
  ~AccessCheck() {
    for (UnitLoans const& unit : units_) {
      for (Loan const* const loan : {&unit.trained, &unit.frozen, &unit.typed, &unit.gradients})
        mark(*loan, __asan_unpoison_memory_region);
    }
  }

  Gathered lend_weights(std::size_t unit, Gathered real, StreamRef<Place> stream) {
    return {lend(units_[unit].trained, real.trained, stream),
            lend(units_[unit].frozen, real.frozen, stream),
            lend(units_[unit].typed, real.typed, stream)};
  }

  /// Returns whether the weights are as they were lent.
  [[nodiscard]] bool take_weights(std::size_t unit, StreamRef<Place> stream) {
    bool is_intact = true;
    for (Loan* const loan : {&units_[unit].trained, &units_[unit].frozen, &units_[unit].typed}) {
      if (!loan->end_hold()) continue;
      is_intact &= on_host(*loan, loan->copy.data(), stream) == on_host(*loan, loan->real, stream);
      retire(*loan, stream);
    }
    return is_intact;
  }

  [[noreturn]] void refuse_write(std::size_t unit) const {
    throw UsageError("the engine has written to the weights of unit ",
                     quote(plan_.units[unit].name()),
                     ", which other ranks share or the next gather replaces. Write to the shards, "
                     "between `begin_access` and `end_write`.");
  }

  void* lend_gradients(std::size_t unit, void* real, StreamRef<Place> stream) {
    return lend(units_[unit].gradients, real, stream);
  }

  void take_gradients(std::size_t unit, StreamRef<Place> stream) {
    Loan& loan = units_[unit].gradients;
    if (!loan.end_hold()) return;
    Place::copy(const_cast<void*>(loan.real), loan.copy.data(), loan.copy.bytes(), stream);
    retire(loan, stream);
  }

 private:
  /// The private copy of one flat buffer, and the buffer that it stands for.
  struct Loan {
    Buffer<std::byte, Place> copy;
    void const* real = nullptr;
    int holds = 0;

    /// Returns whether that was the last hold.
    bool end_hold() { return std::exchange(holds, std::max(holds - 1, 0)) == 1; }
  };
  struct UnitLoans {
    Loan trained;
    Loan frozen;
    Loan typed;
    Loan gradients;
  };

  static void mark(Loan const& loan, void (*sanitizer)(void const volatile*, std::size_t)) {
    if (Place::memory == Memory::host && sanitizer != nullptr)
      sanitizer(loan.copy.data(), loan.copy.bytes());
  }

  void* lend(Loan& loan, void const* real, StreamRef<Place> stream) const {
    if (loan.holds++ == 0) {
      loan.real = real;
      mark(loan, __asan_unpoison_memory_region);
      Place::copy(loan.copy.data(), real, loan.copy.bytes(), stream);
    }
    if (Place::memory == Memory::device) group_.synchronize(stream);
    return loan.copy.data();
  }

  /// Sets every bit of a copy that is given back, which is a NaN in every floating dtype.
  void retire(Loan const& loan, StreamRef<Place> stream) {
    host_.assign(loan.copy.bytes(), '\xff');
    Place::copy(loan.copy.data(), host_.data(), host_.size(), stream);
    group_.synchronize(stream);
    mark(loan, __asan_poison_memory_region);
  }

  [[nodiscard]] std::string on_host(Loan const& loan, void const* data,
                                    StreamRef<Place> stream) const {
    std::string bytes(loan.copy.bytes(), '\0');
    read_back(group_, bytes.data(), data, bytes.size(), stream);
    return bytes;
  }

  Group<Place> group_;
  ShardingPlan const& plan_;
  std::vector<UnitLoans> units_;
  std::string host_;
};

}  // namespace shardlib::detail
