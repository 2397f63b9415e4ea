#pragma once

#include <shardlib/core/error.hpp>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// A Python pickle as inert data. Where Python would import a name or call it, this only records the
// name and the arguments.

namespace shardlib::detail {

inline constexpr std::size_t max_pickle_bytes = std::size_t{256} << 20;
inline constexpr std::size_t max_pickle_objects = 32'000'000;
/// Python writes a long list or dictionary a thousand items at a time, so only a tuple needs many.
inline constexpr std::size_t max_pickle_stack = 1'000'000;

/// Objects refer to each other by number, so they may be shared or form cycles, and destroying them
/// needs no recursion. See `unpickle`.
struct Pickle {
  using Id = std::uint32_t;
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    large_integer,  // its text is its bytes, the lowest first
    real,
    text,
    bytes,
    // The rest have items.
    tuple,
    list,
    set,
    dictionary,     // keys and values in turn
    name,           // a module, and a name in it
    persistent_id,  // one item, which names something outside the pickle
    instance,       // the slots below, and then keys and values in turn
  };
  /// The first items of an instance.
  enum Slot : std::uint8_t { callee, arguments, state, appended, slots };

  struct Object {
    Kind kind = Kind::none;
    std::uint32_t text_bytes = 0;
    /// A number's bits, a text's place in `source`, or the place of the items in `lists`.
    std::uint64_t payload = 0;
  };

  static constexpr Id none = 0;

  std::string source;
  std::deque<Object> objects{Object{}};
  std::deque<std::vector<Id>> lists{};
  Id root = none;
};

/// The integer whose two's complement is the lowest `bytes` of the bits. The others must be zero.
inline Index sign_extended(std::uint64_t bits, std::size_t bytes) {
  std::uint64_t const sign = bytes == 0 ? 0 : std::uint64_t{1} << (8 * bytes - 1);
  return static_cast<Index>((bits ^ sign) - sign);
}

/// One object of a pickle. Asking it for what it lacks gives nothing or None, so a caller can reach
/// for a value first and check once.
class Pickled {
 public:
  using Kind = Pickle::Kind;

  Pickled(Pickle const& pickle, Pickle::Id id) : pickle_{&pickle}, id_{id} {}

  [[nodiscard]] Pickle::Id id() const { return id_; }
  [[nodiscard]] Kind kind() const { return object().kind; }
  [[nodiscard]] bool is(Kind other) const { return kind() == other; }
  [[nodiscard]] bool is_sequence() const { return is(Kind::tuple) || is(Kind::list); }

  [[nodiscard]] bool is_true() const { return is(Kind::boolean) && object().payload != 0; }
  /// @pre It is of that kind.
  [[nodiscard]] Index integer() const { return static_cast<Index>(object().payload); }
  [[nodiscard]] double real() const { return std::bit_cast<double>(object().payload); }

  /// An integer that is not negative.
  [[nodiscard]] std::optional<Index> count() const {
    return is(Kind::integer) && integer() >= 0 ? std::optional{integer()} : std::nullopt;
  }

  [[nodiscard]] std::string_view text() const {
    if (object().text_bytes == 0) return {};
    return std::string_view{pickle_->source}.substr(object().payload, object().text_bytes);
  }

  [[nodiscard]] std::size_t size() const { return items().size(); }
  [[nodiscard]] Pickled operator[](std::size_t i) const {
    return {*pickle_, i < size() ? items()[i] : Pickle::none};
  }

  /// The name's last part, if it is a name in that module.
  [[nodiscard]] std::string_view name_in(std::string_view module) const {
    return is(Kind::name) && (*this)[0].text() == module ? (*this)[1].text() : std::string_view{};
  }

  [[nodiscard]] Pickled callee() const { return slot(Pickle::callee); }
  [[nodiscard]] Pickled arguments() const { return slot(Pickle::arguments); }
  [[nodiscard]] Pickled state() const { return slot(Pickle::state); }

  /// The attribute of an instance that has only a few, as a dataclass does.
  [[nodiscard]] Pickled field(std::string_view name) const {
    constexpr std::size_t most_fields = 32;
    // A class with __slots__ has them in the second of two dictionaries.
    Pickled const fields = state().is(Kind::tuple) ? state()[1] : state();
    for (std::size_t i = 0; i < std::min(fields.size(), 2 * most_fields); i += 2) {
      if (fields[i].text() == name) return fields[i + 1];
    }
    return {*pickle_, Pickle::none};
  }

 private:
  [[nodiscard]] Pickle::Object const& object() const { return pickle_->objects[id_]; }
  [[nodiscard]] std::span<Pickle::Id const> items() const {
    if (kind() < Kind::tuple) return {};
    return pickle_->lists[object().payload];
  }
  [[nodiscard]] Pickled slot(Pickle::Slot which) const {
    return is(Kind::instance) ? (*this)[which] : Pickled{*pickle_, Pickle::none};
  }

  Pickle const* pickle_;
  Pickle::Id id_;
};

/// Bounds the work of following references. A few bytes that share one object again and again can
/// stand for a tree of any size.
class ExpansionLimit {
 public:
  static constexpr std::size_t free_bytes = std::size_t{16} << 20;
  static constexpr std::size_t bytes_per_byte = 16;
  static constexpr std::size_t most_bytes = std::size_t{1} << 30;

  explicit ExpansionLimit(std::string subject) : subject_{std::move(subject)} {}

  void allow_for(Pickle const& pickle) {
    allowed_ = std::min(allowed_ + bytes_per_byte * pickle.source.size(), most_bytes);
  }

  /// Counts about the memory that one result takes.
  void spend(std::size_t bytes) {
    spent_ += bytes;
    if (spent_ <= allowed_) return;
    throw FileError(subject_, " expands to names and values past the limit of ",
                    describe_bytes(allowed_), " for its size. Save the tensors without the rest.");
  }

 private:
  std::string subject_;
  std::size_t allowed_ = free_bytes;
  std::size_t spent_ = 0;
};

}  // namespace shardlib::detail
