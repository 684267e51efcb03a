#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/descriptor.h"
#include "wire/codec.h"

namespace pushmesh::store {

/// A file that is read or written from start to end. Errors are unavailable, and name the path.
class File {
 public:
  /// Throws unless it is a regular file or a folder: reading a pipe could wait for ever.
  static File open(const std::string& path);
  /// Throws if it exists.
  static File create(const std::string& path);

  /// For try_lock(). If it is `exclusive` it is created, for all users, unless it exists.
  static File open_for_locks(const std::string& path, bool exclusive);

  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Fills all of `room`.
  void read(std::span<std::byte> room);
  void write(Bytes bytes);
  /// Waits until it is on disk.
  void sync();

  /// Locks the byte at `offset` until this is destroyed, against other threads, processes and
  /// hosts. Returns false if another has it.
  [[nodiscard]] bool try_lock(std::uint64_t offset, bool exclusive);

 private:
  File(const std::string& path, int mode, const char* verb);
  [[noreturn]] void fail_to(const char* verb) const;

  std::string path_;
  Descriptor descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace pushmesh::store
