#pragma once

#include <utility>
#include <vector>

#include "lm/engine/batch.hpp"
#include "lm/engine/device.hpp"

namespace lm::gpt {

/// One position of a batch, as the device reads it.
struct Slot {
  static constexpr std::int32_t none = -1;

  Token input;
  Token target;
  /// Slots with the same input form a chain. One thread sums it, so no atomics are needed.
  std::int32_t next_alike;
  bool starts_chain;
};

/// Turns batches into slots, on the host.
class SlotWriter {
 public:
  SlotWriter(Index capacity, int vocabulary)
      : slots_(capacity), first_with_input_(vocabulary, Slot::none) {}

  /// The result lasts until the next call.
  /// @pre The batch fits, and its tokens are in the vocabulary.
  std::span<Slot const> write(Batch const& batch) {
    std::span const slots = std::span{slots_}.first(batch.targets());
    for (auto row = static_cast<std::int32_t>(slots.size()) - 1; row >= 0; --row) {
      Index const at = row + row / batch.positions;
      Token const input = batch.tokens[at];
      std::int32_t const next = std::exchange(first_with_input_[input], row);
      slots[row] = {input, batch.tokens[at + 1], next, true};
      if (next != Slot::none) slots[next].starts_chain = false;
    }
    for (Slot const& slot : slots) first_with_input_[slot.input] = Slot::none;
    return slots;
  }

 private:
  std::vector<Slot> slots_;
  std::vector<std::int32_t> first_with_input_;
};

template <class T>
struct Embed {
  Slot const* slots;
  T const* token_table;
  T const* position_table;
  float* output;
  Index positions;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [token = token_table + Index{slots[row].input} * width,
            position = position_table + divide(row, positions).remainder * width,
            out = output + row * width](int column) {
      out[column] = token[column] + position[column];
    };
  }
};

/// Adds to the table's gradient, which may already hold the output layer's.
template <class T>
struct TokenTableBackward {
  Slot const* slots;
  float const* gradient;
  T* table_gradient;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, row, out = table_gradient + Index{slots[row].input} * width](int column) {
      if (!slots[row].starts_chain) return;
      float sum = out[column];
      for (Index at = row; at != Slot::none; at = slots[at].next_alike) {
        sum += gradient[at * width + column];
      }
      out[column] = T(sum);
    };
  }
};

}  // namespace lm::gpt
