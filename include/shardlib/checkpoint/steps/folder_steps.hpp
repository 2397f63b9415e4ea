#pragma once

#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/comm/host_channel.hpp>

#include <map>
#include <string>

// What saving and exporting have in common.

namespace shardlib {

/// Small files by name, with their contents.
using SideFiles = std::map<std::string, std::string>;

namespace detail {

/// Collective.
inline void agree_on_side_files(HostChannel const& host, SideFiles const& files) {
  std::string description;
  host.together("the side files", [&] {
    std::uint64_t bytes = 0;
    for (auto const& [name, content] : files) {
      if (!is_plain_name(name) || name.starts_with('.') || name == manifest_name ||
          name == index_name || name.ends_with(safetensors_suffix)) {
        throw UsageError("a side file cannot be called ", quote(name), ". Use a name with no '/' ",
                         "that is not hidden, a safetensors file's, an index's or a manifest's.");
      }
      require_side_files_fit(name, bytes += content.size());
      description += concat(json_string(name), " with the checksum ", checksum_of(content), '\n');
    }
  });
  host.agree("the side files", description);
}

/// Collective. No rank returns or throws before every rank has ended `work` and so tidied up: the
/// first to go might end the job.
inline void run_to_the_end(HostChannel const& host, Callback<void()> work) {
  auto const meet = [&] { host.together("the tidying after a write", [] {}); };
  try {
    work();
  } catch (...) {
    ignoring_errors(meet);
    throw;
  }
  meet();
}

}  // namespace detail
}  // namespace shardlib
