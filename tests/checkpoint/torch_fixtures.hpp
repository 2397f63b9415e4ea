#pragma once

#include <zlib.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/fixtures.hpp"

// PyTorch's formats, written by hand, so that a test can write what PyTorch never would.

namespace test {

using ZipEntries = std::vector<std::pair<std::string, std::string>>;

inline std::string low_bytes(std::uint64_t number, std::size_t count) {
  return raw<std::uint64_t>({number}).substr(0, count);
}

inline std::string zip_of(ZipEntries const& entries) {
  std::string body;
  std::string directory;
  for (auto const& [name, content] : entries) {
    auto const crc = ::crc32_z(0, reinterpret_cast<Bytef const*>(content.data()), content.size());
    std::string const facts = low_bytes(20, 2) + low_bytes(0, 8) + low_bytes(crc, 4) +
                              low_bytes(content.size(), 4) + low_bytes(content.size(), 4) +
                              low_bytes(name.size(), 4);
    directory += sl::detail::concat("PK\1\2", low_bytes(20, 2), facts, std::string(10, '\0'),
                                    low_bytes(body.size(), 4), name);
    body += sl::detail::concat("PK\3\4", facts, name, content);
  }
  std::string const count = low_bytes(entries.size(), 2);
  return sl::detail::concat(body, directory, "PK\5\6", low_bytes(0, 4), count, count,
                            low_bytes(directory.size(), 4), low_bytes(body.size(), 6));
}

/// Each of these gives the opcodes that leave one object on the stack.
namespace py {

using sl::detail::concat;

inline std::string integer(sl::Index value) { return concat("\x8a\x08", raw<sl::Index>({value})); }
inline std::string text(std::string const& value) {
  return concat('X', low_bytes(value.size(), 4), value);
}
inline std::string name(std::string const& module, std::string const& last) {
  return concat('c', module, '\n', last, '\n');
}
inline std::string tuple(std::string const& items) { return concat('(', items, 't'); }
inline std::string dictionary(std::string const& items) { return concat("}(", items, 'u'); }

inline std::string integers(std::vector<sl::Index> const& values) {
  std::string items;
  for (sl::Index const value : values) items += integer(value);
  return tuple(items);
}

inline std::string instance(std::string const& type, std::string const& state) {
  return concat(name("any", type), ")\x81", state, 'b');
}

/// A tensor of floats in the storage "0".
inline std::string tensor(sl::Index offset, std::vector<sl::Index> const& sizes,
                          std::vector<sl::Index> const& strides) {
  std::string const storage =
      tuple(text("storage") + name("torch", "FloatStorage") + text("0") + text("cpu") + integer(0));
  return concat(
      name("torch._utils", "_rebuild_tensor_v2"),
      tuple(concat(storage, 'Q', integer(offset), integers(sizes), integers(strides), "\x89}")),
      'R');
}

inline std::string bytes(std::string const& value) {
  return concat('B', low_bytes(value.size(), 4), value);
}

/// How protocol 2 writes bytes. `utf8` has a character for each.
inline std::string latin1(std::string const& utf8) {
  return concat(name("_codecs", "encode"), tuple(text(utf8) + text("latin1")), 'R');
}

/// `core` is "core" in NumPy 1.
inline std::string numpy_scalar(std::string const& code, std::string const& content,
                                std::string const& core = "_core", std::string const& order = "<") {
  std::string const dtype =
      concat(name("numpy", "dtype"), tuple(text(code)), 'R', tuple(integer(3) + text(order)), 'b');
  return concat(name(concat("numpy.", core, ".multiarray"), "scalar"), tuple(dtype + content), 'R');
}

inline std::string pickled(std::string const& object) { return concat("\x80\2", object, '.'); }

}  // namespace py

inline std::string torch_file(std::string const& pickle, std::vector<float> const& storage) {
  return zip_of({{"a/data.pkl", pickle}, {"a/data/0", raw(storage)}});
}

/// A distributed checkpoint of the vector "w". Chunk i holds i and -i, and lies in the file "f".
struct DistributedFiles {
  explicit DistributedFiles(sl::Index chunks) {
    using namespace py;
    std::string listed;
    std::string places;
    auto const place = [&](std::string const& index, std::string const& archive) {
      places += instance("MetadataIndex", dictionary(index));
      places += instance("_StorageInfo",
                         dictionary(concat(text("relative_path"), text("f"), text("offset"),
                                           integer(std::ssize(data)), text("length"),
                                           integer(std::ssize(archive)))));
      data += archive;
    };
    place(text("fqn") + text("step"), torch_file(pickled(integer(7)), {}));
    for (sl::Index i = 0; i < chunks; ++i) {
      auto const value = static_cast<float>(i);
      listed += instance(
          "ChunkStorageMetadata",
          dictionary(concat(text("offsets"), integers({2 * i}), text("sizes"), integers({2}))));
      place(concat(text("fqn"), text("w"), text("offset"), integers({2 * i})),
            torch_file(pickled(tensor(0, {2}, {1})), {value, -value}));
    }
    std::string const fields =
        concat(text("properties"), instance("TensorProperties", tuple(name("torch", "float32"))),
               text("size"), integers({2 * chunks}), text("chunks"), tuple(listed));
    std::string const entries =
        concat(text("w"), instance("TensorStorageMetadata", dictionary(fields)), text("step"),
               instance("BytesStorageMetadata", "}"));
    metadata = pickled(
        instance("Metadata", dictionary(concat(text("state_dict_metadata"), dictionary(entries),
                                               text("storage_data"), dictionary(places)))));
  }

  std::string metadata;
  std::string data;
};

}  // namespace test
