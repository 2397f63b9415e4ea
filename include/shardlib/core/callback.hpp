#pragma once

#include <type_traits>

namespace shardlib {

template <class Signature>
class Callback;

/// A borrowed callable or function, for erased calls that must not allocate.
template <class Result, class... Arguments>
class Callback<Result(Arguments...)> {
 public:
  /// `function` must outlive this.
  template <class Function>
    requires(!std::is_same_v<std::remove_cvref_t<Function>, Callback>)
  Callback(Function&& function)
      : function_{const_cast<void*>(reinterpret_cast<void const*>(&function))},
        call_{call_as<std::remove_reference_t<Function>>} {}

  /// Calls the function.
  Result operator()(Arguments... arguments) const { return call_(function_, arguments...); }

 private:
  template <class Function>
  static Result call_as(void* function, Arguments... arguments) {
    return static_cast<Result>((*reinterpret_cast<Function*>(function))(arguments...));
  }

  void* function_;
  Result (*call_)(void*, Arguments...);
};

}  // namespace shardlib
