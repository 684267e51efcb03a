#include "ops/store/folder.h"

#include <fnmatch.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <thread>

#include "ops/store/keys.h"

namespace pushmesh::store {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t token_digits = 16;
constexpr std::uint64_t largest_manifest = std::uint64_t{1} << 30;

bool is_absent(const std::string& path) {
  return access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

void make_folder(const std::string& path) {
  std::error_code error;
  if (fs::create_directories(path, error); error) {
    fail_system("cannot create " + path, error.value());
  }
}

/// The token in the name of a file that a save has made.
std::optional<std::uint64_t> token_in(const std::string& name) {
  if (name.find_first_not_of("0123456789abcdef") != token_digits ||
      fnmatch(".@(+([0-9]).shard|manifest)", name.c_str() + token_digits, FNM_EXTMATCH) != 0) {
    return std::nullopt;
  }
  return std::stoull(name.substr(0, token_digits), nullptr, 16);
}

}  // namespace

void check_snapshot_name(std::string_view name) {
  if (name.empty() || name.size() > 255) {
    fail(Code::invalid_argument, "a snapshot's name has 1 to 255 bytes, not {}", name.size());
  }
  if (name.front() == '.' || name.find_first_of({"/\0", 2}) != std::string_view::npos) {
    fail(Code::invalid_argument,
         "the snapshot name \"{}\" has a slash or a leading dot; it must name a folder directly "
         "inside the servers' snapshot_dir",
         name);
  }
}

Folder::Folder(const std::string& snapshot_dir, std::string_view name,
               const std::atomic<bool>& abandoned)
    : parent_(snapshot_dir),
      path_(fs::path(snapshot_dir) / name),
      manifest_path_(path_ + "/manifest"),
      abandoned_(abandoned) {
  check_snapshot_name(name);
}

std::string Folder::path_of(std::uint64_t token, std::string_view ending) const {
  return fmt::format("{}/{:0{}x}.{}", path_, token, token_digits, ending);
}

std::string Folder::shard_path(std::uint64_t token, std::size_t rank) const {
  return path_of(token, fmt::format("{}.shard", rank));
}

void Folder::check_wanted() const {
  if (abandoned_.load()) {
    fail(Code::cancelled, "it was given up");
  }
}

// One file serves all names, so that none is left behind by a failed save or a deleted snapshot.
bool Folder::try_lock(bool exclusive) {
  if (!lock_) {
    const std::string path = fs::path(parent_) / ".lock";
    if (exclusive) {
      make_folder(parent_);
    } else if (is_absent(path)) {
      return true;
    }
    lock_ = File::open_for_locks(path, exclusive);
  }
  // Older network file systems take offsets of 31 bits.
  return lock_->try_lock(hash_of(fs::path(path_).filename().native()) >> 34, exclusive);
}

void Folder::lock(bool exclusive) {
  while (!try_lock(exclusive)) {
    check_wanted();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::pair<ShardEntry, File> Folder::write_shard(std::uint64_t token, std::size_t rank,
                                                std::span<const NamedShard> shards) const {
  check_wanted();
  make_folder(path_);
  const std::string path = shard_path(token, rank);
  File file = File::create(path);
  try {
    ShardEntry entry = write_records(shards, [&](Bytes piece) {
      check_wanted();
      file.write(piece);
    });
    return {std::move(entry), std::move(file)};
  } catch (const std::exception&) {
    unlink(path.c_str());
    throw;
  }
}

void Folder::commit(const Manifest& manifest) const {
  for (std::size_t rank = 0; rank < manifest.shards.size(); ++rank) {
    if (is_absent(shard_path(manifest.token, rank))) {
      fail(Code::unavailable,
           "what server {} wrote is not in {}; all servers must share one snapshot_dir", rank,
           path_);
    }
    std::ignore = open_shard(manifest, rank);
  }
  const std::string draft = path_of(manifest.token, "manifest");
  File file = File::create(draft);
  file.write(encode_manifest(manifest));
  file.sync();
  // The shards' names must be on disk before the manifest that needs them.
  File folder = File::open(path_);
  folder.sync();
  check_wanted();
  std::error_code error;
  if (fs::rename(draft, manifest_path_, error); error) {
    fail_system("cannot replace " + manifest_path_, error.value());
  }
  folder.sync();
  File::open(parent_).sync();
}

void Folder::sweep(std::optional<std::uint64_t> spared) const {
  // Nothing goes while there is a manifest that cannot be read, perhaps that of a later release.
  attempt([&] {
    const bool empty = !has_snapshot();
    const std::uint64_t current = empty ? 0 : read_manifest().token;
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      const std::optional<std::uint64_t> token = token_in(entry.path().filename());
      if (token && token != spared && (empty || *token != current)) {
        unlink(entry.path().c_str());
      }
    }
    if (empty && !spared) {
      rmdir(path_.c_str());
    }
  });
}

bool Folder::has_snapshot() const { return !is_absent(manifest_path_); }

Manifest Folder::read_manifest() const {
  if (!has_snapshot()) {
    fail(Code::invalid_argument, "there is no snapshot in {}", path_);
  }
  File file = File::open(manifest_path_);
  if (file.size() > largest_manifest) {
    fail(Code::mismatch, "{} is too large to be a manifest", manifest_path_);
  }
  std::vector<std::byte> bytes(file.size());
  file.read(bytes);
  try {
    return parse_manifest(bytes);
  } catch (const Error& error) {
    fail(error.status().code(), "the snapshot in {} is unusable: {}", path_, error.what());
  }
}

File Folder::open_shard(const Manifest& manifest, std::size_t rank) const {
  const std::string path = shard_path(manifest.token, rank);
  if (is_absent(path)) {
    fail(Code::mismatch, "the snapshot is incomplete: {} is missing", path);
  }
  File file = File::open(path);
  if (const std::uint64_t size = manifest.size_of(manifest.shards[rank]); file.size() != size) {
    fail(Code::mismatch, "{} was {}: it has {} bytes, not {}", path,
         file.size() < size ? "truncated" : "altered", file.size(), size);
  }
  return file;
}

void Folder::read_shards(const Manifest& manifest, Loader& loader) const {
  for (std::size_t rank = 0; rank < manifest.shards.size(); ++rank) {
    if (!loader.needs(rank)) {
      continue;
    }
    File file = open_shard(manifest, rank);
    const bool intact = loader.read(rank, [&](std::span<std::byte> room) {
      check_wanted();
      file.read(room);
    });
    if (!intact) {
      fail(Code::mismatch, "{} was altered: its checksum is wrong",
           shard_path(manifest.token, rank));
    }
  }
}

}  // namespace pushmesh::store
