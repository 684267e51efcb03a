// What the files of Snapshots share.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <set>

#include "ops/store/folder.h"
#include "ops/store/server.h"

namespace pushmesh::store {

struct Snapshots::Session {
  /// A save goes through draining and written, a restore through loaded and installed, and a drop
  /// through sealed.
  enum class Stage : std::uint8_t {
    queued,
    begun,
    draining,
    written,
    loaded,
    installed,
    sealed,
    done,
    swept
  };

  Session(Peer& from, const Head& head, const std::string& directory, std::string_view given)
      : worker(&from), id(head.id), kind(head.kind), name(given) {
    if (kind == Kind::drop) {
      check_table_name(name);
    } else {
      folder.emplace(directory, name, released);
    }
  }

  PeerRef worker;
  std::uint32_t id;
  Kind kind;
  std::string name;
  Stage stage = Stage::queued;
  bool wrote = false;
  std::set<std::int32_t> unaware;  ///< The workers that have yet to acknowledge the last notice.
  std::atomic<bool> released{false};
  bool working = false;  ///< What follows belongs to the disk's thread meanwhile.

  std::optional<Folder> folder;
  Manifest manifest;
  std::map<std::uint64_t, double> rates;  ///< By table, those that the worker has just set.
  std::optional<Manifest> replaced;
  std::optional<std::pair<ShardEntry, File>> written;
  std::vector<std::shared_ptr<Shard>> loaded;
};

/// The payload of a reply that says only that all went well.
inline std::vector<std::byte> nothing() { return {}; }

template <typename Make>
void Snapshots::reply(Session& session, Status outcome, const Make& make) {
  Payload answer;
  if (outcome.ok()) {
    outcome = attempt([&] { answer = server_.copy_of(make()); });
  }
  server_.reply(*session.worker, {.id = session.id}, outcome, std::move(answer));
}

}  // namespace pushmesh::store
