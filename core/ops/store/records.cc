#include "ops/store/records.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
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

namespace {

/// Records in a piece, which stays in the cache between its copying and its checksum.
std::size_t piece_rows(const RowLayout& layout) {
  return (std::size_t{512} << 10) / (sizeof(Key) + layout.stride) + 1;
}

void write_section(const Shard& shard, const Sink& sink) {
  const std::size_t stride = shard.layout().stride;
  const std::size_t most = piece_rows(shard.layout());
  std::vector<Key> keys;
  std::vector<RowId> ids;
  std::vector<std::byte> piece;
  const auto flush = [&] {
    piece.resize(keys.size() * (sizeof(Key) + stride));
    Writer out(piece);
    shard.rows().sweep(ids, [&](std::size_t index, const std::byte* row) {
      out.fixed(keys[index]);
      out.raw({row, stride});
    });
    sink(piece);
    keys.clear();
    ids.clear();
  };
  for (const Index::Bucket& bucket : shard.rows().index().buckets()) {
    for (std::uint32_t slot = 0; slot < bucket.count; ++slot) {
      if (keys.size() == most) {
        flush();
      }
      keys.push_back(bucket.keys[slot]);
      ids.push_back(bucket.rows[slot]);
    }
  }
  flush();
}

}  // namespace

ShardEntry write_records(std::span<const NamedShard> shards, const Sink& sink) {
  ShardEntry entry;
  Checksum checksum;
  for (const auto& [table, shard] : shards) {
    if (shard->rows().size() != 0) {
      entry.sections.push_back({table, shard->rows().size()});
      write_section(*shard, [&](Bytes piece) {
        checksum.add(piece);
        sink(piece);
      });
    }
  }
  entry.checksum = checksum.finish();
  return entry;
}

Loader::Loader(const Manifest& manifest, std::uint32_t rank, std::uint32_t servers, Budget& budget)
    : manifest_(manifest), rank_(rank), servers_(servers) {
  for (const TableEntry& table : manifest.tables) {
    shards_.push_back(std::make_shared<Shard>(table.declaration, servers, budget, table.progress));
  }
}

bool Loader::needs(std::size_t writer) const {
  return Placement::overlap(rank_, servers_, writer, manifest_.shards.size());
}

bool Loader::read(std::size_t writer, const Source& source) {
  const ShardEntry& entry = manifest_.shards[writer];
  Checksum checksum;
  std::vector<std::byte> piece;
  for (const auto& [name, rows] : entry.sections) {
    const TableEntry& table = manifest_.table(name);
    const RowLayout layout(table.declaration);
    const std::uint64_t most = piece_rows(layout);
    for (std::uint64_t done = 0; done < rows; done += most) {
      piece.resize(std::min(most, rows - done) * (sizeof(Key) + layout.stride));
      source(piece);
      checksum.add(piece);
      keep_own(table, piece);
    }
  }
  return checksum.finish() == entry.checksum;
}

void Loader::keep_own(const TableEntry& table, Bytes records) {
  Shard& shard = *shards_[&table - manifest_.tables.data()];
  const Placement placement(table.name, shard.layout(), servers_);
  std::vector<Key> keys;
  std::vector<const std::byte*> rows;
  for (Reader in(records); in.left() != 0;) {
    const auto key = in.fixed<Key>();
    const Bytes row = in.raw(shard.layout().stride);
    if (placement.owner(key) == rank_) {
      keys.push_back(key);
      rows.push_back(row.data());
    }
  }
  shard.restore(keys, rows);
}

}  // namespace pushmesh::store
