#pragma once

#include <shardlib/checkpoint/torch/archive.hpp>
#include <shardlib/checkpoint/torch/numpy_scalar.hpp>
#include <shardlib/core/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>

// Nested dictionaries and lists as flat names, in which the keys are joined with dots.

namespace shardlib::detail {

inline constexpr int max_nesting = 64;
/// A longer text, or a longer list of plain values, is passed over.
inline constexpr std::size_t max_plain_text_bytes = std::size_t{1} << 20;
inline constexpr std::size_t max_plain_list = 65'536;
/// Shared storages and strides of zero let tensors outgrow their file, up to this many times its
/// size and these bytes more. Otherwise a few bytes could keep `verify` or `merge` busy for ever.
inline constexpr std::uint64_t max_tensor_growth = 64;
inline constexpr std::uint64_t free_tensor_bytes = std::uint64_t{1} << 30;

inline bool is_utf8(std::string_view text) try {
  json_string(text);
  return true;
} catch (UsageError const&) {
  return false;
}

template <class Number>
std::string number_text(Number number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), &digits.back(), number).ptr};
}
inline std::string number_text(bool truth) { return truth ? "true" : "false"; }

/// A number, a bool or a string, as `value` would save it.
inline std::optional<std::string> plain_text(Pickled object) {
  using Kind = Pickle::Kind;
  std::string_view const text = object.text();
  if (object.is(Kind::boolean)) return number_text(object.is_true());
  if (object.is(Kind::integer)) return number_text(object.integer());
  if (object.is(Kind::text) && text.size() <= max_plain_text_bytes && is_utf8(text))
    return std::string{text};
  if (object.is(Kind::real)) return number_text(object.real());
  if (std::optional<NumPyScalar> const scalar = numpy_scalar(object))
    return std::visit([](auto number) { return number_text(number); }, *scalar);
  std::uint64_t seed = 0;  // these take a ninth byte for their sign
  if (!object.is(Kind::large_integer) || text.size() != sizeof(seed) + 1 || text.back() != 0)
    return std::nullopt;
  std::memcpy(&seed, text.data(), sizeof(seed));
  return number_text(seed);
}

/// Names the contents of one or more archives, within one set of limits.
class Flattener {
 public:
  explicit Flattener(std::string const& subject) : subject_{subject}, expansion_{subject} {}

  [[nodiscard]] ExpansionLimit& expansion() { return expansion_; }

  /// Throws unless the name is new, and within the limits.
  void claim(std::string const& name) {
    require_short_name(subject_, name);
    if (names_.size() == max_entries) {
      throw FileError(subject_, " has more than the limit of ", max_entries,
                      " tensors and values. Save it in several parts.");
    }
    if (!is_utf8(name))
      throw FileError(subject_, " has the name ", quote(name), ", which is not UTF-8. Rename it.");
    if (names_.insert(name).second) return;
    throw FileError(subject_, " has two entries that are both called ", quote(name),
                    " once their keys are joined with dots. Rename one before it is saved.");
  }

  /// Adds all that an archive of so many bytes holds. `name` is that of its outermost object.
  void add(TorchArchive& archive, Index bytes, std::optional<std::string> const& name,
           FileHeader& header) {
    archive_ = &archive;
    header_ = &header;
    is_whole_file_ = !name;
    expansion_.allow_for(archive.pickle());
    tensor_bytes_left_ += max_tensor_growth * static_cast<std::uint64_t>(bytes);
    visit(archive.root(), name.value_or("data"), name ? *name + '.' : "", 0);
  }

 private:
  using Kind = Pickle::Kind;

  /// `prefix` comes before the keys of what the object contains.
  void visit(Pickled object, std::string const& name, std::string const& prefix, int depth) {
    require_short_name(subject_, name);
    expansion_.spend(sizeof(std::string) + name.size() + object.text().size());
    if (depth > max_nesting) {
      throw FileError(subject_, " nests deeper than the limit of ", max_nesting, ", or has a ",
                      "container that holds itself, at ", quote(name.substr(0, 80)),
                      ". Save the tensors without it.");
    }
    auto const descend = [&](Pickled item, std::string const& key) {
      visit(item, prefix + key, prefix + key + '.', depth + 1);
    };
    Pickled const items = without_size_class(object);
    expansion_.spend(items.size());
    if (std::optional<std::string> text = plain_text(object)) {
      claim(name);
      header_->notes.emplace(name, std::move(*text));
    } else if (std::optional<TorchArchive::Tensor> tensor = archive_->tensor(object, name)) {
      add_tensor(std::move(*tensor));
    } else if (items.is_sequence() && !is_long_and_plain(items)) {
      for (std::size_t i = 0; i < items.size(); ++i) descend(items[i], concat(i));
    } else if (std::optional<std::size_t> const first = first_key(object)) {
      if (has_tensors_beside_items(object, *first)) {
        if (depth == 0 && is_whole_file_ && *first == object.size()) refuse(object, name);
        pass_over(name, "the attributes of " + describe_object(object), true);
      }
      for (std::size_t i = *first; i < object.size(); i += 2)
        descend(object[i + 1], key_text(object[i]));
    } else {
      bool const holds_tensors = archive_->holds_tensors(object, &expansion_);
      if (holds_tensors && ((depth == 0 && is_whole_file_) || is_distributed_tensor(object)))
        refuse(object, name);
      pass_over(name, describe_object(object), holds_tensors);
    }
  }

  static bool is_long_and_plain(Pickled items) {
    if (items.size() <= max_plain_list) return false;
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (items[i].kind() >= Kind::tuple && !numpy_scalar(items[i])) return false;
    }
    return true;
  }

  static std::string key_text(Pickled key) {
    return key.is(Kind::text) ? std::string{key.text()} : concat(key.integer());
  }

  /// Where the keys start among the items, if the object is a dictionary of any class whose keys
  /// are strings or integers.
  static std::optional<std::size_t> first_key(Pickled object) {
    bool const is_ordered = object.callee().name_in("collections") == "OrderedDict";
    bool const is_subclass =
        object.is(Kind::instance) && (is_ordered || object.size() > Pickle::slots);
    if (!is_subclass && !object.is(Kind::dictionary)) return std::nullopt;
    std::size_t const first = is_subclass ? std::size_t{Pickle::slots} : 0;
    for (std::size_t i = first; i < object.size(); i += 2) {
      if (!object[i].is(Kind::text) && !object[i].is(Kind::integer)) return std::nullopt;
    }
    return first;
  }

  bool has_tensors_beside_items(Pickled dictionary, std::size_t slots) {
    for (std::size_t i = 0; i < slots; ++i) {
      if (archive_->holds_tensors(dictionary[i], &expansion_)) return true;
    }
    return false;
  }

  [[noreturn]] void refuse(Pickled object, std::string const& name) const {
    TorchArchive::refuse_object(object, {name, archive_->subject()});
  }

  void pass_over(std::string const& name, std::string what, bool holds_tensors) {
    claim(name);
    if (holds_tensors) {
      what += ", with tensors inside";
      header_->unread.push_back(name);
    }
    expansion_.spend(what.size());
    header_->passed_over.emplace(name, std::move(what));
  }

  void add_tensor(TorchArchive::Tensor tensor) {
    StoredPiece& piece = tensor.piece;
    claim(piece.name);
    expansion_.spend(sizeof(piece));
    std::uint64_t const bytes = bytes_of(piece.box.numel(), stored_as(piece).dtype);
    if (bytes > tensor_bytes_left_) {
      TensorLabel{piece.name, subject_}.refuse(concat(
          "takes the tensors past the limit of ", max_tensor_growth, " times the file's size",
          ", by repeating its values. Save it without expand(), or make it contiguous()"));
    }
    tensor_bytes_left_ -= bytes;
    if (bytes > 0) header_->storages.emplace(tensor.storage.bytes.begin, tensor.storage);
    header_->pieces.push_back(std::move(piece));
  }

  std::string subject_;
  ExpansionLimit expansion_;
  std::uint64_t tensor_bytes_left_ = free_tensor_bytes;
  std::set<std::string> names_;
  TorchArchive* archive_ = nullptr;
  FileHeader* header_ = nullptr;
  bool is_whole_file_ = false;
};

inline FileHeader read_torch_file(File const& file) {
  auto const bytes = static_cast<Index>(file.size());
  TorchArchive archive{file, {0, bytes}, quote_path(file.path())};
  FileHeader header{archive.checksum(), bytes};
  Flattener{archive.subject()}.add(archive, bytes, std::nullopt, header);
  std::ranges::sort(header.pieces, {}, &StoredPiece::name);
  return header;
}

}  // namespace shardlib::detail
