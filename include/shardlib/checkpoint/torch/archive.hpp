#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/torch/tensor_type.hpp>
#include <shardlib/checkpoint/torch/unpickle.hpp>
#include <shardlib/checkpoint/torch/zip.hpp>

#include <optional>
#include <string>
#include <utility>
#include <vector>

// What `torch.save` writes: a zip archive of one folder, which holds the pickle `data.pkl` and each
// storage as `data/KEY`. The pickle rebuilds a tensor from a storage, an offset, sizes and strides.

namespace shardlib::detail {

/// The class of an object, or else its kind, in a few words.
inline std::string describe_object(Pickled object) {
  using Kind = Pickle::Kind;
  auto const dotted = [](Pickled name) {
    constexpr std::size_t most = 100;
    return printable(concat(name[0].text().substr(0, most), '.', name[1].text().substr(0, most)));
  };
  if (object.callee().is(Kind::name)) return dotted(object.callee());
  switch (object.kind()) {
    case Kind::name:
      return dotted(object);
    case Kind::none:
      return "None";
    case Kind::large_integer:
      return "an integer of over 64 bits";
    case Kind::text:
      return "a text that is too long, or not UTF-8";
    case Kind::bytes:
      return "bytes";
    case Kind::set:
      return "a set";
    case Kind::tuple:
    case Kind::list:
      return concat("a list of ", object.size(), " values");
    case Kind::dictionary:
      return "a dictionary whose keys are not all strings or integers";
    case Kind::persistent_id:
      return "a storage";
    default:
      return "an object";
  }
}

inline bool is_distributed_tensor(Pickled object) {
  std::string const what = describe_object(object);
  return what.find("DTensor") != std::string::npos ||
         what.find("ShardedTensor") != std::string::npos;
}

class TorchArchive {
 public:
  struct Tensor {
    StoredPiece piece;
    ZipEntry storage;
  };

  /// Reads the directory and the pickle of the archive that fills `bytes` of a file.
  TorchArchive(File const& file, Range bytes, std::string subject)
      : subject_{std::move(subject)}, directory_{read_zip_directory(file, bytes, subject_)} {
    if (!directory_.stored.empty()) {
      std::string const& any = directory_.stored.begin()->first;
      folder_ = any.substr(0, any.find('/') + 1);
      require_short_name(subject_, folder_);
    }
    ZipEntry const& pickle = find_pickle(file);
    require_pickle_fits(subject_, static_cast<std::uint64_t>(pickle.bytes.size()));
    pickle_ = unpickle(contents_of(file, pickle), subject_);
    is_searched_.resize(pickle_.objects.size());
  }

  [[nodiscard]] std::string const& subject() const { return subject_; }
  [[nodiscard]] Pickle const& pickle() const { return pickle_; }
  [[nodiscard]] Pickled root() const { return {pickle_, pickle_.root}; }

  /// It covers the values too, through their CRCs.
  [[nodiscard]] std::string checksum() const {
    std::string text = checksum_of(pickle_.source);
    for (auto const& [name, entry] : directory_.stored) text += concat(' ', entry.crc);
    return checksum_of(text);
  }

  /// The dense tensor that an object rebuilds, or nothing if it is anything else.
  std::optional<Tensor> tensor(Pickled object, std::string_view name) {
    TensorLabel const label{name, subject_};
    Pickled function = object.callee();
    Pickled arguments = object.arguments();
    // A tensor may be wrapped as a Parameter, as a subclass, and for the device that it was on.
    for (int wrappers = 0; wrappers < 4; ++wrappers) {
      std::string_view const rebuilds = function.name_in("torch._utils");
      if (rebuilds == "_rebuild_tensor" || rebuilds == "_rebuild_tensor_v2")
        return locate(arguments, torch_dtype(arguments[0][0][1], label), arguments[6], label);
      if (rebuilds == "_rebuild_tensor_v3")
        return locate(arguments, torch_dtype(arguments[6], label), arguments[7], label);
      if (function.name_in("torch._tensor").starts_with("_rebuild_from_type")) {
        if (holds_tensors(arguments[3])) refuse_object(arguments[1], label);
        function = arguments[0];
        arguments = arguments[2];
      } else if (rebuilds.starts_with("_rebuild_parameter") ||
                 rebuilds == "_rebuild_device_tensor_from_cpu_tensor") {
        if (holds_tensors(arguments[3])) refuse_object(function, label);
        function = arguments[0].callee();
        arguments = arguments[0].arguments();
      } else {
        if (rebuilds.starts_with("_rebuild_")) refuse_object(function, label);
        break;
      }
    }
    return std::nullopt;
  }

  /// Whether passing the object over would lose tensors. What leads to none is searched only once.
  /// The rest may be searched again for each object that shares it, which `limit` pays for.
  bool holds_tensors(Pickled object, ExpansionLimit* limit = nullptr) {
    std::vector<Pickle::Id> met;
    std::size_t steps = 0;
    auto const meet = [&](Pickled item) {
      if (!is_searched_[item.id()]) met.push_back(item.id());
      is_searched_[item.id()] = true;
      ++steps;
    };
    meet(object);
    for (std::size_t done = 0; done < met.size(); ++done) {
      Pickled const next{pickle_, met[done]};
      if (next.is(Pickle::Kind::persistent_id) ||
          next.name_in("torch._utils").starts_with("_rebuild_")) {
        for (Pickle::Id const id : met) is_searched_[id] = false;
        if (limit != nullptr) limit->spend(steps);
        return true;
      }
      for (std::size_t i = 0; i < next.size(); ++i) meet(next[i]);
    }
    return false;
  }

  /// Throws for an object with tensors inside, with the remedy for its class.
  [[noreturn]] static void refuse_object(Pickled object, TensorLabel const& label) {
    std::string const what = describe_object(object);
    auto const has = [&](std::string_view part) { return what.find(part) != std::string::npos; };
    if (has("_rebuild_sparse")) label.refuse("is a sparse tensor. Save its to_dense()");
    if (has("_rebuild_qtensor")) label.refuse("is a quantized tensor. Save its dequantize()");
    if (has("_rebuild_nested")) label.refuse("is a nested tensor. Save its unbind()");
    if (has("_rebuild_meta"))
      label.refuse("is on the meta device, so it has no values. Save it once it has some");
    if (is_distributed_tensor(object)) {
      label.refuse(
          "is one rank's part of a distributed tensor. Save the state with "
          "torch.distributed.checkpoint, or save whole tensors");
    }
    label.refuse(concat("is an object (", what, ") with tensors inside, which only Python can ",
                        "rebuild. Save its state_dict(), or plain tensors in dictionaries"));
  }

 private:
  [[nodiscard]] ZipEntry const* find(std::string_view name) const {
    auto const found = directory_.stored.find(concat(folder_, name));
    return found == directory_.stored.end() ? nullptr : &found->second;
  }

  /// Refuses the archives that are no plain `torch.save` of this byte order.
  [[nodiscard]] ZipEntry const& find_pickle(File const& file) const {
    if (find("constants.pkl") != nullptr) {
      throw FileError(subject_, " is a TorchScript program. Open it with torch.jit.load, and save ",
                      "its state_dict() with torch.save.");
    }
    if (!directory_.encoded.empty()) {
      throw FileError(subject_, " has the compressed or encrypted entry ",
                      quote(directory_.encoded),
                      ", which torch.save never writes. Unpack it if it is a zip of other files, ",
                      "or open it with torch.load and save it again.");
    }
    ZipEntry const* const order = find("byteorder");
    if (order != nullptr && (order->bytes.size() != 6 || contents_of(file, *order) != "little")) {
      throw FileError(subject_, " is not little-endian. Open it with torch.load on this machine, ",
                      "and save it again.");
    }
    if (ZipEntry const* const pickle = find("data.pkl")) return *pickle;
    throw FileError(subject_, " is a zip archive with no data.pkl, so it is not from torch.save. ",
                    "Check that it is the right file.");
  }

  [[nodiscard]] std::string contents_of(File const& file, ZipEntry const& entry) const {
    std::string text = file.read_text(static_cast<std::uint64_t>(entry.bytes.begin),
                                      static_cast<std::size_t>(entry.bytes.size()));
    if (entry.crc == 0 || entry.crc == extend_crc(0, text.data(), text.size())) return text;
    throw FileError(subject_, " is damaged: the CRC of bytes ", entry.bytes.begin, " to ",
                    entry.bytes.end, " does not match. Download or copy the file again.");
  }

  /// `arguments` starts with a storage, an offset, sizes and strides. `flags` are PyTorch's lazy
  /// negation and conjugation, which it names only when they are set.
  [[nodiscard]] Tensor locate(Pickled arguments, TorchDType const& dtype, Pickled flags,
                              TensorLabel const& label) const {
    if (flags.size() > 0) {
      label.refuse(
          "is a view that negates or conjugates its values. Call resolve_neg() and "
          "resolve_conj() on it before it is saved");
    }
    // A storage is ("storage", its class, its key, its device, its size).
    constexpr std::size_t longest_key = 256;  // PyTorch's are numbers
    std::string_view const key = arguments[0][0][2].text();
    ZipEntry const* const storage = key.size() > longest_key ? nullptr : find(concat("data/", key));
    if (!arguments[0].is(Pickle::Kind::persistent_id) || storage == nullptr)
      label.refuse_damage("its storage is missing");
    StoredPiece piece = unplaced_piece(arguments[2], dtype, label);
    Shape const& sizes = piece.box.sizes;
    Shape const strides = per_dimension(arguments[3], dtype, 0, label);
    if (strides.ndim() != sizes.ndim()) label.refuse_damage("its strides do not fit its shape");
    if (sizes.numel() == 0) return {std::move(piece), {}};

    Index const capacity = storage->bytes.size() / dtype.bytes();
    Index const first = arguments[1].count().value_or(capacity);
    Index last = first;
    for (int dim = 0; dim < sizes.ndim() && last < capacity; ++dim) {
      Index const steps = sizes[dim] - 1;
      if (steps == 0) continue;  // its stride means nothing, and may be anything
      last = strides[dim] > capacity / steps ? capacity : last + steps * strides[dim];
      piece.strides[dim] = dtype.is_pair ? 2 * strides[dim] : strides[dim];
    }
    if (last >= capacity) label.refuse_damage("it reaches past the end of its storage");
    if (dtype.is_pair) piece.strides[sizes.ndim() - 1] = 1;
    piece.bytes = {storage->bytes.begin + first * dtype.bytes(),
                   storage->bytes.begin + (last + 1) * dtype.bytes()};
    return {std::move(piece), *storage};
  }

  std::string subject_;
  ZipDirectory directory_;
  std::string folder_;
  Pickle pickle_;
  std::vector<bool> is_searched_;
};

}  // namespace shardlib::detail
