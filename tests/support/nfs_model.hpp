#pragma once

// What a client of NFS does at its worst, as nfs(5) allows it. A process is a host.
//
// - A name that has led to a folder still does, even after another host has renamed that.
// - A name that was absent stays so, even after another host has made it.
// - Both last until this host opens the folder that holds the name, or changes the name itself.
// - A lock holds on this host alone.

namespace test::nfs {

/// Applies to the paths under `root`, in all threads of this process. Null ends it.
void mount(char const* root);
bool is_mounted();

/// Where this host takes a path to lead, until the thread's next call but one. Null if it takes it
/// for absent.
char const* look_up(char const* path);
void note_opened(char const* path);
void note_changed(char const* path);

}  // namespace test::nfs
