#pragma once

#include <utility>

namespace shardlib::detail {

/// The friend of public classes that only the library may construct.
struct Access {
  template <class T, class... Arguments>
  static T make(Arguments&&... arguments) {
    return T(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace shardlib::detail
