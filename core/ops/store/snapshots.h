#pragma once

#include <list>
#include <memory>
#include <string>

#include "ops/store/helper.h"
#include "ops/store/rpc.h"

namespace pushmesh::store {

class Partition;

/// A server's side of saving, restoring and dropping tables. A session lasts from a worker's
/// `save`, `restore` or `drop` until its `release` or its departure, and sessions take turns.
class Snapshots : Immovable {
 public:
  Snapshots(Partition& partition, const Enter& enter);
  ~Snapshots();

  void on_delivery(std::int32_t rank, const Message& message);
  void on_gone(std::int32_t worker);
  /// Ends all sessions, since this server is the primary no longer.
  void abandon();

  /// Does what was waiting for the tables, or for an earlier session.
  void advance();

  /// The thread that reads and writes files.
  Helper& disk() { return disk_; }

 private:
  struct Session;

  void on_request(Session& session, const Head& head, Reader in);
  void lock(Session& session);
  void begin(Session& session, const Status& outcome);
  [[nodiscard]] bool at_cut() const;
  void write(Session& session);
  void commit(Session& session, Reader in);
  void check_replaceable(const Session& session) const;
  void load(Session& session);
  void check_declarations(const Session& session) const;
  void install(Session& session, std::uint32_t lineage);
  void publish(Session& session);
  void seal(Session& session);
  /// Sends a notice to every worker, and replies when all have it.
  void notify(Session& session, Head head, Bytes payload);
  void on_acknowledged(std::int32_t worker, std::uint32_t notice);
  void end(Session& session);

  /// Runs `work` on the disk's thread. If there can be none, this returns false, and run() does the
  /// work itself.
  bool start(Session& session, const Helper::Work& work, const Helper::Sequel& sequel);
  void run(Session& session, const Helper::Work& work, const Helper::Sequel& sequel);
  /// Replies with what `make()` returns or throws, unless `outcome` is a failure already.
  template <typename Make>
  void reply(Session& session, Status outcome, const Make& make);

  Partition& partition_;
  std::string directory_;
  std::list<std::unique_ptr<Session>> sessions_;
  std::uint32_t notices_ = 0;
  Helper disk_;
};

}  // namespace pushmesh::store
