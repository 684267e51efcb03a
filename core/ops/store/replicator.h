#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "ops/store/rpc.h"
#include "ops/store/table.h"

namespace pushmesh::store {

/// The primary's side of replication. It sends the backup a log of all that happens to the part, in
/// the order in which it happens, and holds replies until the backup has confirmed what they
/// depend on. So no worker sees anything that the loss of this server could undo.
///
/// A table gets to the backup while it is in use: its rows go into the log a piece at a time,
/// between the changes. A change to a row that has yet to come is overwritten by that row.
class Replicator : Immovable {
 public:
  explicit Replicator(Partition& partition);

  /// Begins a log for whoever is the part's other server now. Nothing is sent until a table has two
  /// copies, unless it is `forced`.
  void start(bool forced = false);
  /// This server is the primary no longer. The replies that are held are dropped.
  void stop();

  /// The table is new, or has been declared, restored or lost.
  void on_changed(const Table& table);
  void on_erased(std::uint64_t table);
  void on_left(const Table& table, WorkerId worker);
  /// Catalog::standing() has changed.
  void on_standing();
  /// `changes` have been made as one, or refused with `outcome`.
  void record(const Table& table, std::span<Request* const> changes, const Status& outcome);

  void reply(Peer& worker, const Head& head, Payload payload);
  [[nodiscard]] bool holds_replies() const { return !held_.empty(); }

  /// Sends the rows that are due, of the tables that are not busy.
  void advance();
  void on_tick();
  void on_message(const Message& message);
  void on_backup_gone();

  /// Whether the backup could take the table over, once it has all that has been sent.
  [[nodiscard]] bool backs_up(const Table& table) const;
  /// Whether it has confirmed all the rows that have been sent.
  [[nodiscard]] bool caught_up() const {
    return confirmed_ >= last_rows_ && confirmed_ >= synced_at_;
  }
  /// Whether the backup has lost `worker` too. If not, the worker may yet make it take over.
  [[nodiscard]] bool agrees_on_loss(WorkerId worker) const {
    return backup_ == nullptr || worker.arrival < departed_[worker.rank];
  }

 private:
  /// The backup's copy of a table.
  struct Copy {
    enum class Stage : std::uint8_t { due, sending, whole, declined };

    Stage stage = Stage::due;
    /// No reply goes out meanwhile, since a table must have two copies from the start.
    bool urgent = false;
    std::size_t bucket = 0;  ///< The next of the index, which had `buckets`.
    std::size_t buckets = 0;
    Time retry = never;  ///< Once it is declined.
  };
  struct HeldReply {
    std::uint64_t position;
    PeerRef worker;
    Head head;
    Payload payload;
  };

  void enrol(const Table& table, bool urgent);
  void describe(const Table& table, bool with_rows);
  void send_rows(const Table& table, Copy& copy);
  /// `server` is the one that has failed to make the copy.
  void decline(const Table& table, NodeId server, const Status& why);
  void append(Head head, const Payload& payload);
  /// Whether the log has the table's changes.
  [[nodiscard]] bool logs(const Table& table) const;
  void release();
  void deliver(Peer& worker, const Head& head, const Payload& payload);

  Partition& partition_;
  bool started_ = false;
  PeerRef backup_;                    ///< Null while there is none.
  std::uint32_t backup_arrival_ = 0;  ///< Of the last.
  std::map<std::uint64_t, Copy> copies_;
  bool copying_ = false;  ///< Some are due or being sent.
  bool urgent_ = false;
  bool synced_ = false;  ///< The log has said that the backup may take over.

  // Positions in the log.
  std::uint64_t sent_ = 0;
  std::uint64_t confirmed_ = 0;
  std::uint64_t last_rows_ = 0;
  std::uint64_t last_urgent_ = 0;
  std::uint64_t synced_at_ = 0;

  std::deque<HeldReply> held_;
  std::vector<PeerRef> warned_;  ///< By rank, the workers that know that there is no backup.
  std::vector<std::uint64_t> departed_;  ///< By rank: the backup has lost the earlier arrivals.
};

}  // namespace pushmesh::store
