#pragma once

#include <filesystem>
#include <functional>

#include "lm/app/program.hpp"

// How a run's model relates to the folder or the checkpoint that it starts from.

namespace lm {

/// The side files of a resumed run are the checkpoint's. --init adds only those that it lacks, and
/// only if the two agree on the rest.
/// @throws sl::UsageError if they disagree, and --init has files that no checkpoint keeps.
sl::SideFiles files_after_resume(Job const& job, std::filesystem::path const& checkpoint);

/// @throws sl::UsageError with a setting that the checkpoint's config.json, if any, has otherwise.
void require_same_arithmetic(Architecture const& model, std::filesystem::path const& checkpoint);

/// Collective. A run that resumes without --grains keeps those that it had.
/// @throws sl::UsageError if the other flags do not suit them.
void settle_grains(Options& options, Architecture const& model, sl::AnyGroup const& world);

/// These run a load. The library's errors advise a programmer, so they get a trainer's remedy.
void loading_init(std::function<void()> const& load);
void resuming(std::function<void()> const& load);

}  // namespace lm
