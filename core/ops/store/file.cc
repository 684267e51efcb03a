#include "ops/store/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/status.h"

namespace pushmesh::store {

File::File(const std::string& path, int mode, const char* verb) : path_(path) {
  const std::string action = fmt::format("cannot {} {}", verb, path);
  descriptor_ = Descriptor(::open(path.c_str(), mode | O_CLOEXEC | O_NONBLOCK, 0666), action);
  struct stat facts{};
  if (fstat(descriptor_.get(), &facts) != 0) {
    fail_to(verb);
  }
  if (!S_ISREG(facts.st_mode) && !S_ISDIR(facts.st_mode)) {
    fail(Code::unavailable, "{}: it is not a regular file", action);
  }
  size_ = static_cast<std::uint64_t>(facts.st_size);
}

File File::open(const std::string& path) { return {path, O_RDONLY, "open"}; }

File File::create(const std::string& path) { return {path, O_WRONLY | O_CREAT | O_EXCL, "create"}; }

File File::open_for_locks(const std::string& path, bool exclusive) {
  if (!exclusive) {
    return open(path);
  }
  // Whoever may write the folder needs it, and it never has any contents. Only its owner can do
  // this.
  File file(path, O_RDWR | O_CREAT | O_NOFOLLOW, "open");
  if (file.size() == 0) {
    fchmod(file.descriptor_.get(), 0666);
  }
  return file;
}

void File::fail_to(const char* verb) const {
  const int error = errno;
  fail_system(fmt::format("cannot {} {}", verb, path_), error);
}

void File::read(std::span<std::byte> room) {
  while (!room.empty()) {
    const ssize_t count = ::read(descriptor_.get(), room.data(), room.size());
    if (count == 0) {
      fail(Code::unavailable, "{} shrank while it was being read", path_);
    }
    if (count > 0) {
      room = room.subspan(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      fail_to("read");
    }
  }
}

void File::write(Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_.get(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    } else if (errno != EINTR) {
      fail_to("write");
    }
  }
}

void File::sync() {
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (fsync(descriptor_.get()) != 0 && errno != EINVAL) {
    fail_to("write");
  }
}

bool File::try_lock(std::uint64_t offset, bool exclusive) {
  struct flock range{.l_type = static_cast<short>(exclusive ? F_WRLCK : F_RDLCK),
                     .l_whence = SEEK_SET,
                     .l_start = static_cast<off_t>(offset),
                     .l_len = 1};
  if (fcntl(descriptor_.get(), F_OFD_SETLK, &range) == 0) {
    return true;
  }
  if (errno != EAGAIN && errno != EACCES) {
    fail_to("lock");
  }
  return false;
}

}  // namespace pushmesh::store
