#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

namespace cuda_double {

/// The objects behind one kind of opaque handle. Handles are serial numbers and not addresses, so a
/// destroyed one is never mistaken for a newer object.
template <class Handle, class Object>
class Handles {
 public:
  Handle add(std::shared_ptr<Object> object) {
    next_ += 16;
    auto const handle = reinterpret_cast<Handle>(next_);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  [[nodiscard]] std::shared_ptr<Object> find(Handle handle) const {
    auto const found = objects_.find(handle);
    return found == objects_.end() ? nullptr : found->second;
  }

  bool remove(Handle handle) { return objects_.erase(handle) != 0; }

  [[nodiscard]] bool empty() const { return objects_.empty(); }
  [[nodiscard]] auto begin() const { return objects_.begin(); }
  [[nodiscard]] auto end() const { return objects_.end(); }

 private:
  std::map<Handle, std::shared_ptr<Object>> objects_;
  std::uintptr_t next_ = 0x100;  // Clear of the special streams' handles.
};

}  // namespace cuda_double
