#pragma once

#include <shardlib/checkpoint/format/row_formats.hpp>
#include <shardlib/embedding/tables.hpp>
#include <shardlib/kernels/row_codec.hpp>

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kg/data/triples_file.hpp"
#include "kg/model/scorer.hpp"

namespace kg {

struct Options {
  std::filesystem::path data;
  /// If it is unset, a usual header gives the columns, or else they are head, relation and tail.
  std::optional<Columns> columns;
  Config config;
  Objective objective;
  std::uint64_t seed = 0;
  double init_scale = 0.001;

  Index epochs = 30;
  Index global_batch = 1024;
  Index micro_batch = 256;
  double lr = 0.2;
  double relation_lr = 0.02;
  /// The greatest norm of a step's gradient. Zero is no limit.
  double clip = 0;

  /// How many ranks to start. If it is unset, they are a launcher's.
  std::optional<int> ranks;
  std::chrono::seconds timeout{600};
  /// What the planner may choose from; by default, all.
  std::vector<sl::TableSharding> shardings;
  sl::Wire wire = sl::Wire::fp32;
  std::filesystem::path plan;
  std::filesystem::path saved_plan;
  /// If set, the entities are in files there; with `memory_bytes`, only if they do not fit.
  std::filesystem::path table_folder;
  std::optional<Index> cache_rows;
  /// What the planner may use on each rank; by default, what is free.
  std::optional<std::uint64_t> memory_bytes;

  std::filesystem::path checkpoint_folder;
  Index save_every = 1000;
  int keep_last = 0;
  bool resumes = false;
  bool allows_new_data = false;
  std::filesystem::path export_folder;
  /// If it is unset, the entities are exported as they are.
  std::optional<sl::RowFormat> export_rows;
  bool overwrites = false;
  std::filesystem::path trace;
  bool prints_json = false;

  /// The flags that give the weights their meaning, as an export's config.json.
  std::string model_json;
  /// The flags that ranks must share, and that no library call compares.
  std::string description;
  /// The flags that decide the result, a line for each.
  std::string settings;
};

/// Returns nothing if it has printed the help.
std::optional<Options> parse_options(int argc, char const* const* argv);

}  // namespace kg
