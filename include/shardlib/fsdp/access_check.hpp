#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/fsdp/lent_unit.hpp>
#include <shardlib/fsdp/tensor_class.hpp>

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

  AccessCheck(Group<Place> const& group, std::span<TensorClass const> classes, DType dtype)
      : group_{group}, plan_{classes.front().plan}, units_(plan_.units.size()) {
    auto const make = [&](Index count, DType element) {
      return Loan{local_buffer<std::byte>(group, static_cast<Index>(bytes_of(count, element)))};
    };
    for (TensorClass const& each : classes) {
      for (std::size_t index = 0; UnitLayout const& unit : each.plan.units) {
        units_[index++].push_back({make(unit.trained.size(), dtype),
                                   make(unit.frozen.size(), dtype),
                                   make(unit.typed.size(), DType::uint8),
                                   make(each.sources * unit.trained.size(), dtype)});
      }
    }
    group.synchronize(group.stream());
  }
  AccessCheck(AccessCheck const&) = delete;
  AccessCheck& operator=(AccessCheck const&) = delete;
  ~AccessCheck() {
    for (std::vector<Loans> const& unit : units_) {
      for (Loans const& each : unit) {
        for (Loan const* const loan : {&each.trained, &each.frozen, &each.typed, &each.gradients})
          mark(*loan, __asan_unpoison_memory_region);
      }
    }
  }

  LentUnit lend_weights(std::size_t unit, LentUnit lent, StreamRef<Place> stream) {
    for (Loans& each : units_[unit]) {
      Gathered& real = &each == units_[unit].data() ? lent.buffers : lent.expert_buffers;
      real = {lend(each.trained, real.trained, stream), lend(each.frozen, real.frozen, stream),
              lend(each.typed, real.typed, stream)};
    }
    return lent;
  }

  /// Returns whether the weights are as they were lent.
  [[nodiscard]] bool take_weights(std::size_t unit, StreamRef<Place> stream) {
    bool is_intact = true;
    for (Loans& each : units_[unit]) {
      for (Loan* const loan : {&each.trained, &each.frozen, &each.typed}) {
        if (!loan->end_hold()) continue;
        is_intact &=
            on_host(*loan, loan->copy.data(), stream) == on_host(*loan, loan->real, stream);
        retire(*loan, stream);
      }
    }
    return is_intact;
  }

  [[noreturn]] void refuse_write(std::size_t unit) const {
    throw UsageError("the engine has written to the weights of unit ",
                     quote(plan_.units[unit].name()),
                     ", which other ranks share or the next gather replaces. Write to the shards, "
                     "between `begin_access` and `end_write`.");
  }

  LentUnit lend_gradients(std::size_t unit, LentUnit lent, StreamRef<Place> stream) {
    for (Loans& each : units_[unit]) {
      Gathered& real = &each == units_[unit].data() ? lent.buffers : lent.expert_buffers;
      real.trained = lend(each.gradients, real.trained, stream);
    }
    return lent;
  }

  void take_gradients(std::size_t unit, StreamRef<Place> stream) {
    for (Loans& each : units_[unit]) {
      Loan& loan = each.gradients;
      if (!loan.end_hold()) continue;
      Place::copy(const_cast<void*>(loan.real), loan.copy.data(), loan.copy.bytes(), stream);
      retire(loan, stream);
    }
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
  /// Those of one class of a unit.
  struct Loans {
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
  std::vector<std::vector<Loans>> units_;
  std::string host_;
};

}  // namespace shardlib::detail
