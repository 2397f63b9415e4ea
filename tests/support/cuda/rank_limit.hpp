#pragma once

namespace test {

/// Called before each launch. If the variable SHARDLIB_TEST_MAX_RANKS is below `ranks`, it says how
/// far the program got and ends it: with status 77, or with 1 if a check has failed.
///
/// Leaving out only the launch would fail the checks that read its results.
void stop_if_over_rank_limit(int ranks);

}  // namespace test
