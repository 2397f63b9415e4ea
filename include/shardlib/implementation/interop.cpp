// DLPack. The C interface has a file of its own: see interop/c_implementation.hpp.

#include <shardlib/interop/dlpack.ipp>
