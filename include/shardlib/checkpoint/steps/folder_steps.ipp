#pragma once

#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>

#include <string>

namespace shardlib::detail {

SHARDLIB_BODY void agree_on_side_files(HostChannel const& host, SideFiles const& files,
                                       SideFiles const& nested_files) {
  std::string description;
  host.together("the side files", [&] {
    std::uint64_t bytes = 0;
    auto const add = [&](std::string const& name, std::string const& content, bool may_nest) {
      bool const is_nested =
          may_nest && stays_inside(name) && !is_plain_name(name) && !name.ends_with('/');
      if (name.starts_with('.') ||
          (!is_nested && (!is_plain_name(name) || name == manifest_name || name == index_name ||
                          name.ends_with(safetensors_suffix)))) {
        throw UsageError("a side file cannot be called ", quote(name), ". Use a name with no '/' ",
                         "that is not hidden, a safetensors file's, an index's or a manifest's.");
      }
      require_side_files_fit(name, bytes += content.size());
      description += concat(json_string(name), " with the checksum ", checksum_of(content), '\n');
    };
    for (auto const& [name, content] : files) add(name, content, false);
    for (auto const& [name, content] : nested_files) add(name, content, true);
  });
  host.agree("the side files", description);
}

SHARDLIB_BODY void run_to_the_end(HostChannel const& host, Callback<void()> work) {
  auto const meet = [&] { host.together("the tidying after a write", [] {}); };
  try {
    work();
  } catch (...) {
    ignoring_errors(meet);
    throw;
  }
  meet();
}

}  // namespace shardlib::detail
