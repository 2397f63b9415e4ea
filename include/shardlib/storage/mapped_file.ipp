#pragma once

#include <shardlib/device/host_memory.hpp>
#include <shardlib/storage/mapped_file.hpp>

#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include <cstdlib>

namespace shardlib::detail {

inline Descriptor unnamed_file_in(Path const& folder) {
  Descriptor file{::open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600)};
  if (!file && errno == EOPNOTSUPP) {  // as on NFS
    std::string name = folder / ".shardlib-XXXXXX";
    file = Descriptor{::mkostemp(name.data(), O_CLOEXEC)};
    if (file) ::unlink(name.c_str());
  }
  if (!file) fail_to("create a file in", folder);
  return file;
}

/// Refuses a file system that cannot keep so many bytes on a disk for certain.
inline void require_disk(Path const& folder, std::size_t bytes, std::string_view what) {
  constexpr std::uint32_t zfs_magic = 0x2fc12fc1;
  struct statfs disk{};
  if (::statfs(folder.c_str(), &disk) != 0) fail_to("examine", folder);
  auto const kind = static_cast<std::uint32_t>(disk.f_type);
  if (kind == TMPFS_MAGIC || kind == RAMFS_MAGIC) {
    throw FileError(quote_path(folder), " is itself in memory, so a file of ", what,
                    " there would save none. Use a folder on a disk.");
  }
  if (kind == zfs_magic) {
    throw FileError(quote_path(folder), " is on ZFS, which cannot set room aside for ", what,
                    ". Use a folder on ext4, XFS or Btrfs.");
  }
  // A reservation that is bound to fail would fill the disk for everybody on its way.
  std::uint64_t const free = disk.f_bavail * static_cast<std::uint64_t>(disk.f_frsize);
  if (disk.f_blocks > 0 && bytes > free) {
    throw FileError(what, " needs ", describe_bytes(bytes), " on the disk of ", quote_path(folder),
                    ", which has ", describe_bytes(free),
                    " free. Free some space, or use another disk.");
  }
  // Past this limit the kernel would end the process with SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw FileError(what, " needs a file of ", describe_bytes(bytes),
                    ", but the file size limit is ", describe_bytes(limit.rlim_cur),
                    ". Raise it with `ulimit -f`.");
  }
}

SHARDLIB_BODY std::uint64_t room_for_dirty_pages() {
  // Writers wait from halfway between the two thresholds. A control group has its own, which are by
  // default 10% and 20% of its room.
  auto const threshold = [](char const* key) {
    return read_number("/proc/vmstat", key).value_or(0);
  };
  std::uint64_t const pages =
      (threshold("nr_dirty_threshold ") + threshold("nr_dirty_background_threshold ")) / 2;
  return std::min<std::uint64_t>(pages * page_bytes(), free_host_memory() / 100 * 15);
}

SHARDLIB_BODY MappedFile::MappedFile(Path const& folder, std::size_t bytes, std::string_view what)
    : folder_{folder}, bytes_{bytes} {
  make_folders(folder);
  require_disk(folder, bytes, what);
  file_ = unnamed_file_in(folder);
  // Btrfs would put each overwritten page in new room. Others refuse the flag, and need none.
  if (int flags = 0; ::ioctl(file_.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;
    ::ioctl(file_.get(), FS_IOC_SETFLAGS, &flags);
  }
  int code = EINTR;
  while (code == EINTR) code = ::posix_fallocate(file_.get(), 0, static_cast<off_t>(bytes));
  if (code != 0)
    fail_to(concat("reserve ", describe_bytes(bytes), " for ", what, " in"), folder, code);

  void* const mapped = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED && errno == ENOMEM) {
    throw OutOfMemoryError("the file of ", what, " needs ", describe_bytes(bytes),
                           " of address space, though not of memory. Raise `ulimit -v`, and limit "
                           "memory with `ulimit -d` or a control group.");
  }
  if (mapped == MAP_FAILED) fail_to("map a file in", folder);
  data_ = static_cast<std::byte*>(mapped);
  ::madvise(data_, bytes_, MADV_DONTDUMP);
  ::madvise(data_, bytes_, MADV_HUGEPAGE);
}

SHARDLIB_BODY MappedFile::~MappedFile() { ::munmap(data_, bytes_); }

SHARDLIB_BODY bool MappedFile::is_resident(std::size_t offset) const {
  unsigned char state = 1;
  ::mincore(data_ + offset - offset % page_bytes(), 1, &state);
  return (state & 1) != 0;
}

SHARDLIB_BODY void MappedFile::read_ahead(std::size_t offset, std::size_t bytes) const {
  std::size_t const before = offset % page_bytes();
  ::madvise(data_ + offset - before, before + bytes, MADV_WILLNEED);
}

SHARDLIB_BODY void MappedFile::expect_scattered_use() {
  Use const wanted = may_stay_dirty_ ? Use::in_memory : Use::on_disk;
  if (std::exchange(use_, wanted) == wanted) return;
  if (wanted == Use::in_memory) {
    ::madvise(data_, bytes_, MADV_HUGEPAGE);
    ::madvise(data_, bytes_, MADV_NORMAL);
    // From here on, a page that is not resident shows that the host is short of room.
    for (std::size_t at = 0, page = page_bytes(); at < bytes_; at += page)
      static_cast<void>(*reinterpret_cast<char const volatile*>(data_ + at));
    return;
  }
  ::madvise(data_, bytes_, MADV_NOHUGEPAGE);
  ::madvise(data_, bytes_, MADV_RANDOM);
  // A sweep leaves large pages, which would be written again and again, and so never leave.
  if (::fdatasync(file_.get()) != 0) write_error_ = errno;
  if (write_error_ != 0) return;
  ::madvise(data_, bytes_, MADV_DONTNEED);
  ::posix_fadvise(file_.get(), 0, 0, POSIX_FADV_DONTNEED);
}

SHARDLIB_BODY void MappedFile::expect_a_sweep() {
  if (std::exchange(use_, Use::sweep) != Use::on_disk) return;
  ::madvise(data_, bytes_, MADV_NORMAL);
  // The sweep will push changed pages out, and a failure must show before it reads them back.
  if (::fdatasync(file_.get()) != 0) write_error_ = errno;
}

SHARDLIB_BODY void MappedFile::require_intact() {
  // Any range gives the whole file's errors, and this one has no page to wait for.
  auto const past_end = static_cast<off_t>(bytes_ + huge_page_bytes);
  if (::sync_file_range(file_.get(), past_end, 1, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
      (errno == EIO || errno == ENOSPC || errno == EDQUOT))
    write_error_ = errno;
  if (write_error_ != 0) fail_to("keep a table's rows in", folder_, write_error_);
}

}  // namespace shardlib::detail
