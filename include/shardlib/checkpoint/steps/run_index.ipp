#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/steps/run_index.hpp>
#include <shardlib/storage/staging_folder.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY RunIndex::RunIndex(Path folder, KeepOptions keep)
    : folder_{std::move(folder)}, keep_{std::move(keep)} {
  if (folder_.empty()) throw UsageError("the run folder's path is empty. Use \".\" for this one.");
  if (keep_.last < 0) throw UsageError("cannot keep ", keep_.last, " checkpoints. Use 0 for all.");
}

SHARDLIB_BODY Path RunIndex::path_of(Index step) const {
  if (step < 0) throw UsageError("there is no step ", step, ". Use 0 or more.");
  return folder_ / concat(prefix, step);
}

SHARDLIB_BODY void RunIndex::prepare() {
  revalidate(folder_);
  if (is_checkpoint(folder_)) {
    throw FileError(quote_path(folder_),
                    " is a checkpoint, not a run folder. Give the folder that ", "holds the ",
                    prefix, "N folders.");
  }
  for (Path const& made : make_folders(folder_)) sync_folder(made / "..");
  seen_ = steps();
}

SHARDLIB_BODY void RunIndex::hold(Family& job) {
  if (lock_ && lock_->is_held()) return;
  lock_.reset();
  make_folders(folder_);
  auto const take = [&]() -> std::shared_ptr<void> {
    std::shared_ptr<FileLock> lock = FileLock::try_to_take(folder_ / ".shardlib.lock");
    if (!lock)
      throw FileError("another job is saving to ", quote_path(folder_),
                      ". End that job, or give this one a folder of its own.");
    for (Index const step : steps()) {
      if (!seen_.contains(step)) foreign_.insert(step);
    }
    clear_leftovers(folder_, [](std::string_view name) { return step_of(name).has_value(); });
    return lock;
  };
  lock_ = std::static_pointer_cast<FileLock>(
      job.share("the hold on " + resolved(folder_).native(), take));
}

SHARDLIB_BODY void RunIndex::require_own(Index step) const {
  if (!foreign_.contains(step) || !is_present(path_of(step))) return;
  throw FileError(quote_path(path_of(step)),
                  " has been saved by another job since this one started. Resume from it, or use "
                  "another folder.");
}

SHARDLIB_BODY std::optional<Index> RunIndex::newest() {
  std::set<Index> const all = steps();
  if (!lock_) seen_ = all;
  if (all.empty()) return std::nullopt;
  Path const path = path_of(*all.rbegin());
  try {
    require_all_files(path);
  } catch (FileError const& error) {
    throw FileError("the newest checkpoint, ", quote_path(path),
                    ", cannot be used: ", error.message(),
                    " To go on from an earlier one, move it out of the folder.");
  }
  return *all.rbegin();
}

SHARDLIB_BODY std::optional<Index> RunIndex::best(bool sound_only) const {
  std::vector<std::pair<double, Index>> scored;
  for (Index const step : steps()) {
    if (auto const score = score_of(step)) scored.emplace_back(*score, step);
  }
  std::ranges::sort(scored, std::greater{});
  for (auto const& [score, step] : scored) {
    if (!sound_only || passes(require_all_files, path_of(step))) return step;
  }
  return std::nullopt;
}

SHARDLIB_BODY void RunIndex::require_score(AnyGroup const& group, State const& state) const {
  if (keep_.best_by.empty()) return;
  std::vector<ListedValue> const values = state.list({group}).values;
  auto const found = std::ranges::find(values, keep_.best_by, &HeldValue::name);
  if (found == values.end()) {
    throw UsageError("the state has no value ", quote(keep_.best_by),
                     " to find the best checkpoint by. Add it, or correct `best_by`.");
  }
  if (std::string const text = found->text(); !number_in(text)) {
    throw UsageError("the value ", quote(keep_.best_by), " is ", quote(text.substr(0, 80)),
                     ", which is not a number. Name one as `best_by`.");
  }
}

SHARDLIB_BODY void RunIndex::prune(Index just_saved, bool is_proven) const {
  scores_.erase(just_saved);
  if (keep_.last == 0) return;
  std::set<Index> all = steps();
  all.erase(all.upper_bound(just_saved), all.end());
  if (std::ssize(all) <= keep_.last) return;
  std::optional<Index> const best_step = best(true);
  int kept = 0;
  // The update just before the first overflow is the one that spoiled the weights, so one more
  // stays.
  int healthy_to_keep = is_proven && seems_healthy(just_saved) ? 0 : 2;
  for (auto step = all.rbegin(); step != all.rend(); ++step) {
    Path const path = path_of(*step);
    constexpr int always_checked = 8;
    bool const is_trusted = kept >= always_checked && found_whole_.contains(*step);
    if (foreign_.contains(*step) || (!is_trusted && !passes(require_all_files, path))) continue;
    found_whole_.insert(*step);
    bool const is_last_healthy = healthy_to_keep > 0 && seems_healthy(*step);
    healthy_to_keep -= is_last_healthy ? 1 : 0;
    if (++kept <= keep_.last || *step == best_step || is_last_healthy) continue;
    if (!is_symlink(path) && passes(require_only_checkpoint, path)) unpublish(path);
  }
}

SHARDLIB_BODY bool RunIndex::seems_healthy(Index step) const {
  return std::ranges::none_of(read_manifest(path_of(step)).values, [](auto const& value) {
    return value.first.ends_with(".optional.overflows");
  });
}

SHARDLIB_BODY std::optional<Index> RunIndex::step_of(std::string_view name) {
  Index step = -1;
  if (name.starts_with(prefix))
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
  return step >= 0 && name == concat(prefix, step) ? std::optional{step} : std::nullopt;
}

SHARDLIB_BODY std::optional<double> RunIndex::number_in(std::string const& text) {
  try {
    return parse_value<double>(text);
  } catch (FileError const&) {
    return std::nullopt;
  }
}

SHARDLIB_BODY void RunIndex::require_all_files(Path const& path) {
  Path const folder = is_present(path) ? path : readable_path(path);
  for (auto const& [name, file] : read_manifest(folder).files) require_listed(folder / name, file);
}

SHARDLIB_BODY bool RunIndex::passes(void (*check)(Path const&), Path const& path) {
  try {
    check(path);
    return true;
  } catch (FileError const&) {
    return false;
  }
}

SHARDLIB_BODY std::set<Index> RunIndex::steps() const {
  std::set<Index> steps;
  for (std::string const& name : list_folder(folder_)) {
    // A save that was killed between its two renames has left the old one aside.
    bool const is_aside = name.ends_with(replaced_suffix);
    if (auto const step = step_of(is_aside ? owner_of_leftover(name).value_or("") : name))
      steps.insert(*step);
  }
  return steps;
}

SHARDLIB_BODY std::optional<double> RunIndex::score_of(Index step) const {
  if (!lock_) return read_score(step);
  auto const known = scores_.find(step);
  return known != scores_.end() ? known->second : scores_[step] = read_score(step);
}

SHARDLIB_BODY std::optional<double> RunIndex::read_score(Index step) const {
  if (keep_.best_by.empty() ||
      !passes([](Path const& path) { read_manifest(path); }, path_of(step)))
    return std::nullopt;
  Values const values = read_manifest(path_of(step)).values;
  auto const found = values.find(keep_.best_by);
  if (found == values.end() || found->second.ends_with("nan")) return std::nullopt;
  std::optional<double> const number = number_in(found->second);
  return number && !keep_.higher_is_better ? std::optional{-*number} : number;
}

}  // namespace shardlib::detail
