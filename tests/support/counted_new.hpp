#pragma once

namespace test {

/// How often this thread has called `new` outside the back end. It needs counted_new.cpp.
long allocations();

}  // namespace test
