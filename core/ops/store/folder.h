#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ops/store/records.h"

namespace pushmesh::store {

/// Throws invalid_argument for a name that is not that of a visible entry of `snapshot_dir`.
void check_snapshot_name(std::string_view name);

/// The folder of one snapshot. Each attempt to save writes files that are named by its own token,
/// and renaming its manifest into place is the one step that replaces the old snapshot by the new.
///
/// These calls wait for the disk. The long ones throw cancelled soon after `abandoned` is set.
class Folder {
 public:
  Folder(const std::string& snapshot_dir, std::string_view name,
         const std::atomic<bool>& abandoned);

  /// Keeps other jobs from saving here, and if `exclusive` from restoring too, for as long as this
  /// lives.
  /// Returns false if another job is in the way.
  [[nodiscard]] bool try_lock(bool exclusive);
  void lock(bool exclusive);

  /// The file that is returned has yet to be synced.
  std::pair<ShardEntry, File> write_shard(std::uint64_t token, std::size_t rank,
                                          std::span<const NamedShard> shards) const;

  /// Makes `manifest`, whose shards are on disk, the snapshot.
  void commit(const Manifest& manifest) const;

  /// Removes what replaced and failed snapshots have left, except for the files of `spared`. It
  /// touches no other files, and fails quietly.
  void sweep(std::optional<std::uint64_t> spared) const;

  [[nodiscard]] bool has_snapshot() const;
  [[nodiscard]] Manifest read_manifest() const;
  void read_shards(const Manifest& manifest, Loader& loader) const;

 private:
  [[nodiscard]] std::string path_of(std::uint64_t token, std::string_view ending) const;
  [[nodiscard]] std::string shard_path(std::uint64_t token, std::size_t rank) const;
  [[nodiscard]] File open_shard(const Manifest& manifest, std::size_t rank) const;
  void check_wanted() const;

  std::string parent_;
  std::string path_;
  std::string manifest_path_;
  const std::atomic<bool>& abandoned_;
  std::optional<File> lock_;
};

}  // namespace pushmesh::store
