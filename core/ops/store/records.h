// Moves rows between shards and the records of a shard's file, a piece at a time. No I/O is here.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "ops/store/manifest.h"
#include "ops/store/shard.h"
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

/// Takes the next bytes of a file.
using Sink = std::function<void(Bytes)>;
/// Fills its argument with the next bytes of a file.
using Source = std::function<void(std::span<std::byte>)>;

struct NamedShard {
  std::string table;
  std::shared_ptr<const Shard> shard;
};

ShardEntry write_records(std::span<const NamedShard> shards, const Sink& sink);

/// One server's part of all the tables of a snapshot, as it is being read.
class Loader {
 public:
  /// For server `rank` of `servers`. `manifest` outlives it.
  Loader(const Manifest& manifest, std::uint32_t rank, std::uint32_t servers, Budget& budget);

  /// Whether the file of the snapshot's server `writer` can have rows for this server.
  [[nodiscard]] bool needs(std::size_t writer) const;

  /// Takes any bytes, as many as Manifest::size_of() says. Returns whether their checksum is right.
  [[nodiscard]] bool read(std::size_t writer, const Source& source);

  /// Parallel to the manifest's tables.
  std::vector<std::shared_ptr<Shard>> take() { return std::move(shards_); }

 private:
  void keep_own(const TableEntry& table, Bytes records);

  const Manifest& manifest_;
  std::uint32_t rank_;
  std::uint32_t servers_;
  std::vector<std::shared_ptr<Shard>> shards_;
};

}  // namespace pushmesh::store
