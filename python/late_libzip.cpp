// Stands for libzip in a wheel, and loads it at the first call. A machine without libzip then lacks
// only the reader of PyTorch's own files.

#include <shardlib/core/error.hpp>

#include <dlfcn.h>
#include <zip.h>

namespace {

void* open_libzip() {
  // Debian 12 numbers the same interface 4, and libzip's own builds number it 5.
  for (char const* const name : {"libzip.so.5", "libzip.so.4", SHARDLIB_LIBZIP}) {
    if (void* const library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw shardlib::FileError(
      "reading a file of torch.save needs libzip, which this machine lacks. Install libzip, or "
      "use a safetensors file.");
}

void* find_in_libzip(char const* name) {
  static void* const library = open_libzip();
  if (void* const function = ::dlsym(library, name)) return function;
  throw shardlib::FileError("this machine's libzip lacks ", name, ". Install 1.7 or later.");
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&(name))>(find_in_libzip(#name))

void zip_discard(zip_t* archive) { REAL(zip_discard)(archive); }

zip_int64_t zip_error_to_data(zip_error_t const* error, void* data, zip_uint64_t length) {
  return REAL(zip_error_to_data)(error, data, length);
}

int zip_fclose(zip_file_t* file) { return REAL(zip_fclose)(file); }

zip_file_t* zip_fopen_index(zip_t* archive, zip_uint64_t index, zip_flags_t flags) {
  return REAL(zip_fopen_index)(archive, index, flags);
}

zip_int64_t zip_fread(zip_file_t* file, void* data, zip_uint64_t length) {
  return REAL(zip_fread)(file, data, length);
}

zip_int64_t zip_get_num_entries(zip_t* archive, zip_flags_t flags) {
  return REAL(zip_get_num_entries)(archive, flags);
}

zip_t* zip_open_from_source(zip_source_t* source, int flags, zip_error_t* error) {
  return REAL(zip_open_from_source)(source, flags, error);
}

void zip_source_free(zip_source_t* source) { REAL(zip_source_free)(source); }

zip_source_t* zip_source_function_create(zip_source_callback serve, void* context,
                                         zip_error_t* error) {
  return REAL(zip_source_function_create)(serve, context, error);
}

zip_int64_t zip_source_seek_compute_offset(zip_uint64_t offset, zip_uint64_t size, void* data,
                                           zip_uint64_t length, zip_error_t* error) {
  return REAL(zip_source_seek_compute_offset)(offset, size, data, length, error);
}

int zip_stat_index(zip_t* archive, zip_uint64_t index, zip_flags_t flags, zip_stat_t* facts) {
  return REAL(zip_stat_index)(archive, index, flags, facts);
}
