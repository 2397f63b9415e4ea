#pragma once

#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/interop/c/states.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <exception>
#include <memory>
#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_transfer> {
  static constexpr std::string_view name = "shardlib_transfer";
  static constexpr std::string_view what = "an end of a transfer";

  /// The two ends are listed in this order on every rank, since each may have its own group.
  Object(Group<Place> const& on, shardlib_state const* from, shardlib_state const* to,
         MoveOptions const& options)
      : group{on}, transfer{on, take(from), take(to), options} {}

  /// An error among the ranks of one end is passed on to those of the other.
  Holdings take(shardlib_state const* end) {
    auto const state =
        together(group, what, [&] { return end == nullptr ? nullptr : object_of(*end); });
    Holdings holdings;
    std::exception_ptr error;
    try {
      if (state) holdings = holdings_of(state->group, state->entries);
    } catch (Error const&) {
      error = std::current_exception();
    }
    group.host().together(what, [&] {
      if (error) std::rethrow_exception(error);
    });
    if (state) sources.insert(sources.end(), state->sources.begin(), state->sources.end());
    return holdings;
  }

  Group<Place> group;
  /// It keeps alive what the transfer refers to.
  std::vector<std::shared_ptr<void const>> sources;
  Transfer<Place> transfer;
};

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_transfer_create(shardlib_group group, shardlib_state const* from,
                             shardlib_state const* to, size_t staging_bytes,
                             shardlib_transfer* transfer) {
  return with(group, [&](Group<Place> const& on) {
    MoveOptions options;
    if (staging_bytes != 0) options.staging_bytes = staging_bytes;
    create(*required(transfer, "transfer"), on, from, to, options);
  });
}

int shardlib_transfer_run(shardlib_transfer transfer, void* stream) {
  return with(transfer, [&](Object<shardlib_transfer>& own) {
    own.transfer.run(CallStream{own.group, stream}.get());
  });
}

int shardlib_transfer_destroy(shardlib_transfer transfer) { return destroy(transfer); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
