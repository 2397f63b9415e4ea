#pragma once

namespace shardlib::detail {

template <class Signature>
class Callback;

/// A borrowed callable, for erased calls that must not allocate.
template <class Result, class... Arguments>
class Callback<Result(Arguments...)> {
 public:
  template <class Function>
  Callback(Function const& function)
      : function_{&function}, call_{[](void const* erased, Arguments... arguments) -> Result {
          return static_cast<Result>((*static_cast<Function const*>(erased))(arguments...));
        }} {}

  Result operator()(Arguments... arguments) const { return call_(function_, arguments...); }

 private:
  void const* function_;
  Result (*call_)(void const*, Arguments...);
};

}  // namespace shardlib::detail
