/** @file
 * The version of the library, for C and C++. CMake reads it from here. */
#ifndef SHARDLIB_CORE_VERSION_H
#define SHARDLIB_CORE_VERSION_H

/** @{
 * docs/compatibility.md says what later versions keep, and CHANGELOG.md what each changes. */
#define SHARDLIB_VERSION_MAJOR 0
#define SHARDLIB_VERSION_MINOR 1
#define SHARDLIB_VERSION_PATCH 0
/** @} */

/** For comparisons: 1.2.3 is 1002003. */
#define SHARDLIB_VERSION \
  (SHARDLIB_VERSION_MAJOR * 1000000 + SHARDLIB_VERSION_MINOR * 1000 + SHARDLIB_VERSION_PATCH)

#endif
