#pragma once

#include <shardlib/checkpoint/torch/pickle.hpp>

#include <cstring>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Call this before reading a pickle into memory. `subject` names what holds it.
inline void require_pickle_fits(std::string_view subject, std::uint64_t bytes) {
  if (bytes <= max_pickle_bytes) return;
  throw FileError(subject, " has a pickle of ", bytes, " bytes, past the limit of ",
                  describe_bytes(max_pickle_bytes), ". Save it in several parts.");
}

/// Pickle's stack machine, for the opcodes that Python writes in protocols 2 to 5. Each consumes
/// input and does work in proportion to it, and none recurses.
class Unpickler {
 public:
  Unpickler(std::string source, std::string_view subject)
      : pickle_{std::move(source)}, subject_{subject} {}

  Pickle run() && {
    require_pickle_fits(subject_, pickle_.source.size());
    std::uint64_t const protocol = next_opcode() == Opcode::proto ? number(1) : 0;
    if (protocol < 2 || protocol > 5) {
      throw FileError(subject_, " has no pickle of protocol 2 to 5. Check that it is the right ",
                      "file, and save it with the default `pickle_protocol`.");
    }
    for (Opcode opcode{}; (opcode = next_opcode()) != Opcode::stop;) execute(opcode);
    pickle_.root = pop();
    if (!stack_.empty() || !marks_.empty()) refuse("it stops in the middle of an object");
    return std::move(pickle_);
  }

 private:
  using Id = Pickle::Id;
  using Kind = Pickle::Kind;

  /// The names are those of Python's `pickletools`.
  enum class Opcode : std::uint8_t {
    mark = '(',
    empty_tuple = ')',
    stop = '.',
    pop = '0',
    pop_mark = '1',
    binbytes = 'B',
    short_binbytes = 'C',
    binfloat = 'G',
    binint = 'J',
    binint1 = 'K',
    binint2 = 'M',
    none = 'N',
    binpersid = 'Q',
    reduce = 'R',
    binunicode = 'X',
    empty_list = ']',
    append = 'a',
    build = 'b',
    global = 'c',
    appends = 'e',
    binget = 'h',
    long_binget = 'j',
    binput = 'q',
    long_binput = 'r',
    setitem = 's',
    tuple = 't',
    setitems = 'u',
    empty_dict = '}',
    proto = 0x80,
    newobj = 0x81,
    tuple1 = 0x85,
    tuple2 = 0x86,
    tuple3 = 0x87,
    newtrue = 0x88,
    newfalse = 0x89,
    long1 = 0x8a,
    long4 = 0x8b,
    short_binunicode = 0x8c,
    binunicode8 = 0x8d,
    binbytes8 = 0x8e,
    empty_set = 0x8f,
    additems = 0x90,
    frozenset = 0x91,
    newobj_ex = 0x92,
    stack_global = 0x93,
    memoize = 0x94,
    frame = 0x95,
    bytearray8 = 0x96,
  };

  void execute(Opcode opcode) {
    // clang-format off
    switch (opcode) {
      case Opcode::none:             return push(Pickle::none);
      case Opcode::newfalse:         return push_number(Kind::boolean, 0);
      case Opcode::newtrue:          return push_number(Kind::boolean, 1);
      case Opcode::binint1:          return push_number(Kind::integer, number(1));
      case Opcode::binint2:          return push_number(Kind::integer, number(2));
      case Opcode::binint:           return push_signed(4);
      case Opcode::long1:            return push_signed(number(1));
      case Opcode::long4:            return push_signed(number(4));
      case Opcode::binfloat:         return push_number(Kind::real, __builtin_bswap64(number(8)));
      case Opcode::short_binunicode: return push_text(Kind::text, number(1));
      case Opcode::binunicode:       return push_text(Kind::text, number(4));
      case Opcode::binunicode8:      return push_text(Kind::text, number(8));
      case Opcode::short_binbytes:   return push_text(Kind::bytes, number(1));
      case Opcode::binbytes:         return push_text(Kind::bytes, number(4));
      case Opcode::binbytes8:
      case Opcode::bytearray8:       return push_text(Kind::bytes, number(8));

      case Opcode::empty_tuple:      return collect(Kind::tuple, 0);
      case Opcode::tuple1:           return collect(Kind::tuple, 1);
      case Opcode::tuple2:           return collect(Kind::tuple, 2);
      case Opcode::tuple3:           return collect(Kind::tuple, 3);
      case Opcode::tuple:            return collect(Kind::tuple, close_mark());
      case Opcode::empty_list:       return collect(Kind::list, 0);
      case Opcode::empty_dict:       return collect(Kind::dictionary, 0);
      case Opcode::empty_set:        return collect(Kind::set, 0);
      case Opcode::frozenset:        return collect(Kind::set, close_mark());
      case Opcode::append:           return extend(Kind::list, 1);
      case Opcode::appends:          return extend(Kind::list, close_mark());
      case Opcode::setitem:          return extend(Kind::dictionary, 2);
      case Opcode::setitems:         return extend(Kind::dictionary, close_mark());
      case Opcode::additems:         return extend(Kind::set, close_mark());

      case Opcode::global:           push_line(); push_line(); [[fallthrough]];
      case Opcode::stack_global:     return collect(Kind::name, 2);
      case Opcode::binpersid:        return collect(Kind::persistent_id, 1);
      case Opcode::newobj_ex:        collect(Kind::tuple, 2); [[fallthrough]];
      case Opcode::newobj:
      case Opcode::reduce:           return push_instance();
      case Opcode::build:            return set_state();

      case Opcode::binput:           return remember(number(1));
      case Opcode::long_binput:      return remember(number(4));
      case Opcode::memoize:          return remember(memo_.size());
      case Opcode::binget:           return recall(number(1));
      case Opcode::long_binget:      return recall(number(4));
      case Opcode::mark:             return open_mark();
      case Opcode::pop:              return static_cast<void>(pop());
      case Opcode::pop_mark:         return static_cast<void>(take(close_mark()));
      case Opcode::frame:            return static_cast<void>(number(8));
      default: refuse(concat("it has the opcode ", static_cast<int>(opcode), ", which is not read"));
    }
    // clang-format on
  }

  /// Steps over some input, and returns where that starts.
  std::size_t consume(std::uint64_t bytes) {
    if (bytes > pickle_.source.size() - at_) refuse("it ends too soon");
    return std::exchange(at_, at_ + bytes);
  }

  /// @pre There are at most 8 bytes.
  std::uint64_t number(std::size_t bytes) {
    std::uint64_t value = 0;
    std::memcpy(&value, pickle_.source.data() + consume(bytes), bytes);
    return value;
  }

  Opcode next_opcode() { return static_cast<Opcode>(number(1)); }

  Id make(Pickle::Object const& object) {
    if (pickle_.objects.size() == max_pickle_objects) refuse_count(max_pickle_objects, "objects");
    pickle_.objects.push_back(object);
    return static_cast<Id>(pickle_.objects.size() - 1);
  }

  Id make(Kind kind, std::vector<Id> items) {
    pickle_.lists.push_back(std::move(items));
    return make({kind, 0, pickle_.lists.size() - 1});
  }

  std::vector<Id>& items_of(Id id) { return pickle_.lists[pickle_.objects[id].payload]; }
  [[nodiscard]] Kind kind_of(Id id) const { return pickle_.objects[id].kind; }

  void require_room() const {
    if (stack_.size() + marks_.size() >= max_pickle_stack)
      refuse_count(max_pickle_stack, "unfinished objects");
  }

  void push(Id id) {
    require_room();
    stack_.push_back(id);
  }

  void require_operands(std::size_t count) const {
    if (count > stack_.size() - (marks_.empty() ? 0 : marks_.back()))
      refuse("an opcode lacks its operands");
  }

  [[nodiscard]] Id top() const {
    require_operands(1);
    return stack_.back();
  }

  Id pop() {
    Id const id = top();
    stack_.pop_back();
    return id;
  }

  std::vector<Id> take(std::size_t count) {
    require_operands(count);
    std::vector<Id> items{stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end()};
    stack_.resize(stack_.size() - count);
    return items;
  }

  void open_mark() {
    require_room();
    marks_.push_back(stack_.size());
  }

  /// Returns how many objects lie above the mark.
  std::size_t close_mark() {
    if (marks_.empty()) refuse("an opcode lacks its mark");
    std::size_t const count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void push_number(Kind kind, std::uint64_t bits) { push(make({kind, 0, bits})); }

  void push_signed(std::uint64_t bytes) {
    if (bytes > sizeof(Index)) return push_text(Kind::large_integer, bytes);
    push_number(Kind::integer, static_cast<std::uint64_t>(sign_extended(number(bytes), bytes)));
  }

  void push_text(Kind kind, std::uint64_t bytes) {
    push(make({kind, static_cast<std::uint32_t>(bytes), consume(bytes)}));
  }

  void push_line() {
    push_text(Kind::text, pickle_.source.find('\n', at_) - at_);
    consume(1);
  }

  void collect(Kind kind, std::size_t count) { push(make(kind, take(count))); }

  void push_instance() {
    std::vector<Id> slots = take(2);
    slots.resize(Pickle::slots, Pickle::none);
    push(make(Kind::instance, std::move(slots)));
  }

  void set_state() {
    Id const state = pop();
    if (kind_of(top()) != Kind::instance) refuse("it gives a state to what can have none");
    items_of(top())[Pickle::state] = state;
  }

  /// An instance can be extended too, because its class may derive from a container.
  void extend(Kind kind, std::size_t count) {
    std::vector<Id> const items = take(count);
    Id target = top();
    if (kind == Kind::dictionary && count % 2 != 0) refuse("a key has no value");
    if (kind_of(target) != Kind::instance && kind_of(target) != kind)
      refuse("it adds items to what can have none");
    if (kind_of(target) == Kind::instance && kind != Kind::dictionary) {
      Id& list = items_of(target)[Pickle::appended];
      if (list == Pickle::none) list = make(Kind::list, {});
      target = list;
    }
    items_of(target).insert(items_of(target).end(), items.begin(), items.end());
  }

  /// Python numbers what it remembers in order, and remembers each object once.
  void remember(std::uint64_t place) {
    if (place != memo_.size() || place > pickle_.objects.size()) refuse("its memo is out of order");
    memo_.push_back(top());
  }

  void recall(std::uint64_t place) {
    if (place >= memo_.size()) refuse("it refers to an object that it has not made");
    push(memo_[place]);
  }

  [[noreturn]] void refuse(std::string_view fault) const {
    throw FileError(subject_, " has a damaged pickle: at byte ", at_, ' ', fault,
                    ". Download or save it again.");
  }

  [[noreturn]] void refuse_count(std::size_t limit, std::string_view what) const {
    throw FileError(subject_, " has a pickle with more than the limit of ", limit, ' ', what,
                    ". Save it in several parts.");
  }

  Pickle pickle_;
  std::string_view subject_;
  std::size_t at_ = 0;
  std::vector<Id> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Id> memo_;
};

/// Parses a pickle, and calls nothing that it names.
/// @throws FileError that starts with `subject`.
inline Pickle unpickle(std::string source, std::string_view subject) {
  return Unpickler{std::move(source), subject}.run();
}

}  // namespace shardlib::detail
