#pragma once

#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/save_job.hpp>

#include <algorithm>
#include <cstdio>
#include <exception>

namespace shardlib {

SHARDLIB_BODY BackgroundSaver::BackgroundSaver(AnyGroup group) : group_{std::move(group)} {}

SHARDLIB_BODY BackgroundSaver::~BackgroundSaver() {
  if (!job_) return;
  join(std::chrono::seconds{std::uncaught_exceptions() > 0 ? 1 : 60});
  if (!failure_ && (is_published_ || group_.rank() != 0)) return;
  std::fprintf(stderr, "shardlib: the background save to %s did not finish: %s\n",
               detail::quote_path(folder_).c_str(),
               failure_ ? failure_->message.c_str() : "other ranks' files are missing.");
}

SHARDLIB_BODY void BackgroundSaver::save(std::filesystem::path const& folder, State const& state,
                                         SaveOptions const& options, std::function<void()> then) {
  wait();
  try {
    detail::run_to_the_end(group_.host(), [&] {
      auto job = std::make_unique<detail::SaveJob>(group_, folder, state, options);
      group_.host().together("the memory for a snapshot", [&] { reserve(job->snapshot_bytes()); });
      job->snapshot(group_, static_cast<std::byte*>(snapshot_.get()));
      job_ = std::move(job);
    });
  } catch (...) {
    job_.reset();
    throw;
  }
  folder_ = folder;
  then_ = std::move(then);
  start();
}

SHARDLIB_BODY bool BackgroundSaver::is_done() {
  if (!job_) return true;
  auto const all = group_.host().all_gather("the progress of a save", progress_.load());
  bool const has_failed = std::ranges::count(all, Progress::failed) > 0;
  if (!has_failed && std::ranges::count(all, Progress::running) > 0) return false;
  wait();
  return true;
}

SHARDLIB_BODY void BackgroundSaver::wait() {
  if (!job_) return;
  join(std::chrono::seconds{0});
  HostChannel const host = group_.host();
  detail::run_to_the_end(host, [&] {
    std::unique_ptr<detail::SaveJob> const job = std::move(job_);
    host.together("the writing of a checkpoint", [&] {
      if (failure_) failure_->raise();
    });
    host.together("the commit of a checkpoint", [&] {
      if (group_.rank() == 0 && !is_published_) publish(*job);
    });
  });
}

SHARDLIB_BODY void BackgroundSaver::reserve(std::size_t bytes) {
  if (bytes <= snapshot_bytes_) return;
  snapshot_.reset();
  snapshot_bytes_ = 0;
  snapshot_ = group_.allocate_on_host(bytes);
  snapshot_bytes_ = bytes;
}

SHARDLIB_BODY void BackgroundSaver::start() {
  failure_.reset();
  is_published_ = false;
  give_up_at_ = Clock::time_point::max();
  progress_ = Progress::running;
  recording_failure([&] { thread_ = std::thread{[this] { recording_failure([&] { work(); }); }}; });
}

SHARDLIB_BODY void BackgroundSaver::recording_failure(Callback<void()> step) {
  try {
    step();
  } catch (...) {
    failure_ = detail::Failure::current();
    progress_ = Progress::failed;
  }
}

SHARDLIB_BODY void BackgroundSaver::work() {
  job_->write_snapshot();
  if (group_.rank() != 0) {
    detail::File::create(receipt(*job_, group_.rank()));
  } else if (await_receipts()) {
    publish(*job_);
  }
  progress_ = Progress::done;
}

SHARDLIB_BODY std::filesystem::path BackgroundSaver::receipt(detail::SaveJob const& job, int rank) {
  return job.folder() / detail::concat(receipt_prefix, rank);
}

SHARDLIB_BODY bool BackgroundSaver::await_receipts() const {
  // NFS would remember for a minute that a name was absent, but it lists a folder afresh.
  auto const is_receipt = [](std::string const& name) { return name.starts_with(receipt_prefix); };
  while (std::ranges::count_if(detail::list_folder(job_->folder()), is_receipt) <
         group_.size() - 1) {
    if (Clock::now() >= give_up_at_.load()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{5 + group_.size() / 16});
  }
  return true;
}

SHARDLIB_BODY void BackgroundSaver::publish(detail::SaveJob& job) {
  detail::revalidate(job.folder());
  for (int rank = 1; rank < group_.size(); ++rank) {
    if (::unlink(receipt(job, rank).c_str()) != 0) detail::fail_to("remove", receipt(job, rank));
  }
  job.commit();
  is_published_ = true;
  job.tidy();
  if (then_) then_();
}

SHARDLIB_BODY void BackgroundSaver::join(std::chrono::seconds patience) {
  give_up_at_ = Clock::now() + patience;
  if (thread_.joinable()) thread_.join();
}

}  // namespace shardlib
