/** @file
 * The version of the library, for C and C++. CMake reads it from here. */
#ifndef SHARDLIB_CORE_VERSION_H
#define SHARDLIB_CORE_VERSION_H

/** @{
 * A program that is written against one version works with all later ones. See
 * docs/compatibility.md. */
#define SHARDLIB_VERSION_MAJOR 0
#define SHARDLIB_VERSION_MINOR 1
#define SHARDLIB_VERSION_PATCH 0
/** @} */

/** For comparisons: 1.2.3 is 1002003. */
#define SHARDLIB_VERSION \
  (SHARDLIB_VERSION_MAJOR * 1000000 + SHARDLIB_VERSION_MINOR * 1000 + SHARDLIB_VERSION_PATCH)

#endif
