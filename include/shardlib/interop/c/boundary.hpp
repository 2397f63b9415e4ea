#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/core/error.hpp>
#include <shardlib/interop/c/arguments.hpp>

#include <array>
#include <cstdio>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

// What every C function does at its edge: exceptions become codes, and handles become objects.

namespace shardlib::detail::c {

inline thread_local std::array<char, 4096> last_error{};

static_assert(SHARDLIB_ERROR_NUMERIC == static_cast<int>(ErrorKind::numeric) + 1);

SHARDLIB_NOINLINE inline int guarded(Callback<void()> work) noexcept {
  auto const fail = [](ErrorKind kind, char const* message) {
    std::snprintf(last_error.data(), last_error.size(), "%s", message);
    return static_cast<int>(kind) + 1;
  };
  try {
    work();
    return SHARDLIB_OK;
  } catch (Error const& error) {
    return fail(error.kind(), error.message().data());
  } catch (std::bad_alloc const&) {
    return fail(ErrorKind::out_of_memory, "out of host memory. Use a smaller model or batch.");
  } catch (std::exception const& error) {
    return fail(ErrorKind::system, error.what());
  } catch (...) {
    return fail(ErrorKind::system, "a callback threw something that is not a std::exception.");
  }
}

/// Runs a caller's callback, and throws the error that it has passed on by returning its code.
inline void run_callback(std::string_view name, Callback<int()> call) {
  last_error.front() = 0;
  int const status = call();
  if (status == 0) return;
  if (last_error.front() == 0) throw RankError(name, " returned ", status, '.');
  bool const is_code = status > 0 && status <= SHARDLIB_ERROR_NUMERIC;
  Failure{is_code ? static_cast<ErrorKind>(status - 1) : ErrorKind::rank_failed, last_error.data()}
      .raise();
}

/// The objects behind all handles. It is the library's only global state, and is what lets a stale
/// handle be told from a live one.
class Handles {
 public:
  /// It is never destroyed, so that no group is torn down during exit.
  static Handles& all() {
    static auto* const handles = new Handles;
    return *handles;
  }

  std::uint64_t add(std::shared_ptr<void> object, std::string_view type) {
    std::lock_guard const lock{mutex_};
    entries_[++last_id_] = {std::move(object), type};
    return last_id_;
  }

  /// The result outlives the lock, so no object is destroyed under it.
  std::shared_ptr<void> find(std::uint64_t id, std::string_view type, bool ends_handle) {
    std::lock_guard const lock{mutex_};
    auto const entry = entries_.find(id);
    if (entry == entries_.end() || entry->second.type != type) {
      throw UsageError("this ", type, id == 0 ? " is null" : " was destroyed, or never made",
                       ". Use one that a call gave with SHARDLIB_OK, before it is destroyed.");
    }
    std::shared_ptr<void> object = entry->second.object;
    if (ends_handle) entries_.erase(entry);
    return object;
  }

 private:
  struct Entry {
    std::shared_ptr<void> object;
    std::string_view type;
  };

  std::mutex mutex_;
  /// Far from the small numbers that an unset variable tends to hold.
  std::uint64_t last_id_ = std::uint64_t{0x5d} << 40;
  std::unordered_map<std::uint64_t, Entry> entries_;
};

/// Specialised for each handle, with the handle's `name`.
template <class Handle>
struct Object;

template <class Handle>
std::shared_ptr<Object<Handle>> object_of(Handle handle) {
  return std::static_pointer_cast<Object<Handle>>(
      Handles::all().find(handle.id, Object<Handle>::name, false));
}

template <class Handle, class... Arguments>
void create(Handle& handle, Arguments&&... arguments) {
  handle.id =
      Handles::all().add(std::make_shared<Object<Handle>>(std::forward<Arguments>(arguments)...),
                         Object<Handle>::name);
}

template <class Handle>
int destroy(Handle handle) noexcept {
  return guarded([&] { Handles::all().find(handle.id, Object<Handle>::name, true); });
}

/// A C function that calls `work(Object<Handle>&)`.
template <class Handle, class Work>
int with(Handle handle, Work const& work) noexcept {
  return guarded([&] { work(*object_of(handle)); });
}

}  // namespace shardlib::detail::c

// NOLINTNEXTLINE(misc-definitions-in-headers)
char const* shardlib_last_error() { return shardlib::detail::c::last_error.data(); }
