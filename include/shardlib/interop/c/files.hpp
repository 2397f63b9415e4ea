#pragma once

#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/interop/c/boundary.hpp>

#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_files> {
  static constexpr std::string_view name = "shardlib_files";

  explicit Object(char const* path) : files{path} {
    for (StoredTensor const& tensor : files.tensors()) {
      listed.push_back({tensor.name.c_str(),
                        tensor.shape.begin(),
                        tensor.shape.ndim(),
                        static_cast<int>(tensor.dtype),
                        {}});
    }
    for (auto const& [key, text] : files.values()) {
      value_names.push_back(key.c_str());
      value_texts.push_back(text.c_str());
    }
  }

  TensorFiles files;
  std::vector<shardlib_stored_tensor> listed;
  std::vector<char const*> value_names;
  std::vector<char const*> value_texts;
};

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_files_open(char const* path, shardlib_files* files) {
  return guarded([&] { create(*required(files, "files"), required(path, "path")); });
}

int shardlib_files_tensors(shardlib_files files, shardlib_stored_tensor const** tensors,
                           size_t* count) {
  return with(files, [&](auto& own) {
    required(count, "count");
    *required(tensors, "tensors") = own.listed.data();
    *count = own.listed.size();
  });
}

int shardlib_files_values(shardlib_files files, char const* const** names,
                          char const* const** texts, size_t* count) {
  return with(files, [&](auto& own) {
    required(texts, "texts");
    required(count, "count");
    *required(names, "names") = own.value_names.data();
    *texts = own.value_texts.data();
    *count = own.value_names.size();
  });
}

int shardlib_files_read(shardlib_files files, char const* name, int64_t first, int64_t count,
                        float* values) {
  return with(files, [&](auto& own) {
    if (first < 0 || count < 0 || first > Shape::max_elements || count > Shape::max_elements) {
      throw ShapeError("cannot read ", count, " elements from element ", first,
                       ". Give a range within the tensor.");
    }
    own.files.read(required(name, "name"), {first, first + count},
                   list_of(values, static_cast<std::size_t>(count), "values"));
  });
}

int shardlib_files_destroy(shardlib_files files) { return destroy(files); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
