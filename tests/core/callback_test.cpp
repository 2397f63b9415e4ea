#include <shardlib/core/callback.hpp>

#include "support/checks.hpp"

namespace {

int doubled(int value) { return 2 * value; }

int call_with_3_then_4(sl::Callback<int(int)> function) {
  sl::Callback<int(int)> const copy = function;
  function(3);
  return copy(4);
}

}  // namespace

TEST_CASE("a callback takes a function, a pointer to one and a mutable lambda") {
  CHECK(call_with_3_then_4(doubled) == 8);
  CHECK(call_with_3_then_4(&doubled) == 8);
  CHECK(call_with_3_then_4([sum = 0](int value) mutable { return sum += value; }) == 7);
}
