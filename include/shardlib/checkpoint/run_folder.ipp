#pragma once

#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/checkpoint/steps/run_index.hpp>

namespace shardlib {

SHARDLIB_BODY RunFolder::RunFolder(AnyGroup const& group, std::filesystem::path const& folder,
                                   KeepOptions const& keep)
    : group_{group}, index_{std::make_shared<detail::RunIndex>(folder, keep)}, saver_{group} {
  on_first([&] { index_->prepare(); });
}

SHARDLIB_BODY std::filesystem::path RunFolder::path_of(Index step) const {
  return index_->path_of(step);
}

SHARDLIB_BODY std::optional<Index> RunFolder::newest() {
  return ask([&] { return index_->newest(); });
}

SHARDLIB_BODY std::optional<Index> RunFolder::best() {
  return ask([&] { return index_->best(); });
}

SHARDLIB_BODY void RunFolder::hold() {
  on_first([&] { index_->hold(group_.lineage().family()); });
}

SHARDLIB_BODY void RunFolder::save(Index step, State const& state, SaveOptions const& options) {
  add(step, state, options, {});
}

SHARDLIB_BODY void RunFolder::save_in_background(Index step, State const& state,
                                                 SaveOptions const& options) {
  add(step, state, options, {.in_background = true});
}

SHARDLIB_BODY void RunFolder::add(Index step, State const& state, SaveOptions const& options,
                                  AddOptions const& how) {
  on_first([&] {
    index_->require_score(group_, state);
    index_->hold(group_.lineage().family());
    index_->require_own(step);
  });
  auto const prune = [this, step, how] { index_->prune(step, how.is_proven); };
  if (how.in_background) return saver_.save(path_of(step), state, options, prune);
  shardlib::save(group_, path_of(step), state, options);
  on_first(prune);
}

SHARDLIB_BODY void RunFolder::confirm(Index step) {
  on_first([&] { index_->prune(step, true); });
}

SHARDLIB_BODY bool RunFolder::is_done() { return saver_.is_done(); }

SHARDLIB_BODY void RunFolder::wait() { saver_.wait(); }

SHARDLIB_BODY void RunFolder::on_first(Callback<void()> work) {
  wait();
  group_.host().together(what, [&] {
    if (group_.rank() == 0) work();
  });
}

SHARDLIB_BODY std::optional<Index> RunFolder::ask(Callback<std::optional<Index>()> question) {
  Index answer = -1;
  on_first([&] { answer = question().value_or(-1); });
  answer = group_.host().all_gather(what, answer).front();
  return answer < 0 ? std::nullopt : std::optional{answer};
}

}  // namespace shardlib
