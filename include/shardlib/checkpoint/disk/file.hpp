#pragma once

#include <shardlib/storage/file.hpp>
