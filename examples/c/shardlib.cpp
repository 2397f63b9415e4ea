// The one C++ file of a C program, or of a library that another language loads.
#include <shardlib/interop/c_implementation.hpp>
