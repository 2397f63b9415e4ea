#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/checkpoint/torch/unpickle.hpp>

#include <algorithm>
#include <array>
#include <string>

#include "checkpoint/torch_fixtures.hpp"
#include "fuzz/target.hpp"

// Pickles, files from torch.save and distributed checkpoints, each followed as far as the values.

namespace fuzz {

namespace py = test::py;

inline void run_pickle(std::string_view input) {
  accepts<sl::FileError>("the input", [&] {
    sl::detail::Pickle const pickle = sl::detail::unpickle(std::string{input}, "the input");
    require(pickle.objects.size() <= 3 * input.size(), "objects are paid for with bytes");
    for (sl::detail::Pickle::Id id = 0; id < pickle.objects.size(); ++id) {
      sl::detail::Pickled const object{pickle, id};
      require(input.find(object.text()) != std::string_view::npos, "a text is of the input");
      for (std::size_t i = 0; i < object.size(); ++i)
        require(object[i].id() < pickle.objects.size(), "an item exists");
    }
  });
}

inline Seeds pickle_seeds() {
  using namespace py;
  using namespace std::string_literals;
  std::string const matrix = tensor(1, {2, 2}, {1, 3});
  std::string const parameter =
      concat(name("torch._utils", "_rebuild_parameter"), tuple(matrix + "\x88}"), 'R');
  std::string const untyped =
      concat(name("torch._utils", "_rebuild_tensor_v3"),
             tuple(concat(tuple(text("storage") + 'N' + text("0")), "QK\0K\2\x85K\1\x85NN"s,
                          name("torch", "complex32"))),
             'R');
  std::string const ordered = concat(name("collections", "OrderedDict"), ")Rq\0K\1"s, untyped, 's');
  std::string const scalars = concat(
      numpy_scalar("f8", bytes("12345678")), numpy_scalar("i2", latin1("\xc3\xbf\xc2\x80"), "core"),
      numpy_scalar("f2", bytes("12")), numpy_scalar("b1", latin1("\1"), "core", "|"));
  // Two objects share a tensor, and so do a dictionary's item and its attributes.
  std::string const holders = concat(instance("Loss", matrix + "q\0"s), instance("Other", "h\0"s),
                                     instance("Dict", "h\0"s), "K\1h\0s"s);
  return {pickled(matrix), pickled(tuple(scalars)), pickled(tuple(holders)),
          pickled(dictionary(concat(text("a"), parameter, text("b"), ordered, text("c"), "h\0"s))),
          pickled(concat("]\x94(G12345678\x8f(K\1\x90", instance("Other", "C\1x"), "h\0e"s))};
}

/// Files that open can be read, unless a value is damaged. Strides of zero can make a tensor far
/// larger than its file, so this reads only the two ends.
inline void read_ends(fs::path const& path) {
  sl::TensorFiles const files{path};
  files.verify_headers();
  sl::detail::FileReader reader{sl::detail::tensor_index_of(files)};
  std::array<std::uint64_t, 64> values{};
  sl::Index elements = 0;
  for (sl::StoredTensor const& tensor : files.tensors()) {
    sl::Index const count = tensor.shape.numel();
    sl::Index const some = std::min(count, std::ssize(values));
    for (sl::Range const range : {sl::Range{0, some}, {count - some, count}})
      reader.read(tensor, range, tensor.dtype, values.data());
    elements += count;
  }
  if (elements < 1 << 16) files.verify();
}

/// Few mutations keep an archive's lengths right, so an input that is a pickle gets one around it.
inline void run_torch_file(std::string_view input) {
  static Scratch const folder{"torch"};
  std::string const content{input};
  put(folder / "a.pt",
      input.starts_with('\x80') ? test::torch_file(content, {0, 1, 2, 3, 4, 5}) : content);
  accepts<sl::FileError>(folder.path(), [&] { read_ends(folder / "a.pt"); });
}

inline Seeds torch_file_seeds() {
  Seeds seeds = pickle_seeds();
  seeds.push_back(test::torch_file(seeds.front(), {0, 1, 2, 3, 4, 5}));
  return seeds;
}

/// The input is the metadata, or else the one file that sound metadata names.
inline void run_distributed(std::string_view input) {
  static Scratch const folder{"distributed"};
  static test::DistributedFiles const sound{2};
  put(folder / ".metadata", input.starts_with('\x80') ? input : sound.metadata);
  put(folder / "f", input.starts_with('\x80') ? sound.data : input);
  accepts<sl::FileError>(folder.path(), [&] { read_ends(folder.path()); });
}

inline Seeds distributed_seeds() {
  test::DistributedFiles const sound{2};
  return {sound.metadata, sound.data};
}

}  // namespace fuzz
