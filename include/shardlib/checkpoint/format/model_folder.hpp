#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
