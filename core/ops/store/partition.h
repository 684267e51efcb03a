#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/journal.h"
#include "ops/store/backup.h"
#include "ops/store/catalog.h"
#include "ops/store/helper.h"
#include "ops/store/replicator.h"
#include "ops/store/rpc.h"
#include "ops/store/snapshots.h"
#include "ops/store/table.h"

namespace pushmesh::store {

/// One part of all tables, at one of its two servers. The primary serves the workers. The other is
/// its Backup if some table has two copies, and is idle otherwise.
///
/// A backup takes over when a worker has lost the primary, or when a newcomer has that one's rank.
/// It then sends its own log to the other server, which steps down if it still lives. A primary
/// that goes on without its backup says so before its next reply to each worker, and the worker
/// fences the backup before it takes that reply. So a backup that is behind never takes over, and
/// two primaries never both acknowledge.
class Partition : Immovable {
 public:
  Partition(Rpc& rpc, std::int32_t part, SumClock& clock, const Enter& enter);

  /// Ends the helper threads. The caller does not hold the engine's lock.
  void stop();

  void on_delivery(Peer& from, Message message);
  void on_gone(Peer& peer);
  void on_newcomer(Peer& peer);
  void on_tick();
  /// Another server says that the job had no tables when this one came.
  void on_pristine();
  /// Replays the change that the backup has confirmed and put off, if there is one.
  void advance_backup();
  [[nodiscard]] bool holds_replies() const { return replicator_.holds_replies(); }

  /// Why this server cannot leave, or ok.
  [[nodiscard]] Status objection_to_drain() const;
  /// For one that drains: whether the rows will outlast it, even if the other server drains too.
  [[nodiscard]] bool may_leave() const;

  // The rest is for tables, snapshots and replication.

  [[nodiscard]] Rpc& rpc() const { return rpc_; }
  [[nodiscard]] Context& context() const { return rpc_.context(); }
  [[nodiscard]] Budget& budget() const { return rpc_.budget(); }
  [[nodiscard]] std::int32_t workers() const { return context().roster().workers; }
  [[nodiscard]] std::int32_t part() const { return part_; }
  [[nodiscard]] Term term() const { return term_; }
  /// The part's other server.
  [[nodiscard]] Peer& other() const {
    return rpc_.server(rpc_.other_holder(part_, context().self().rank));
  }

  Catalog& catalog() { return catalog_; }
  Replicator& replicator() { return replicator_; }
  SnapshotFence& fence() { return fence_; }
  Helper& helper() { return helper_; }
  SumClock& clock() { return clock_; }
  void advance_tables();

  /// Whether a snapshot is being written, so that no shard may change.
  [[nodiscard]] bool read_only() const { return fence_.read_only(); }
  /// Whether nothing more of the worker with this rank will reach a table.
  [[nodiscard]] bool gone(std::int32_t rank) const;
  /// The same for any worker that has had a rank: a peer_lost, or ok.
  [[nodiscard]] Status absence(WorkerId worker) const;
  /// Whether it has closed, and nothing more of it will reach a table.
  [[nodiscard]] bool closed(WorkerId worker) const;
  /// That of the next request of the worker with this rank.
  [[nodiscard]] const Cohort& cohort_of(std::int32_t rank) const { return *cohorts_[rank]; }

  // These do nothing if the peer is gone, whoever has its rank now.
  void send(Peer& to, Head head, const Payload& payload);
  void post(Peer& to, Head head, Bytes payload = {});
  /// It waits for the backup, unless it is about a table that is `unreplicated`.
  void reply(Peer& worker, Head head, const Status& outcome, Payload answer = {},
             bool unreplicated = false);
  void note(Peer& worker, std::uint32_t id, std::string_view awaited);

  void on_table_idle() { snapshots_.advance(); }
  void on_backup_idle() { answer_probes(); }

  /// Frees `shard` on a helper thread, since unmapping gigabytes takes a while. One that is `lost`
  /// goes before any later restore, which may need its memory.
  void discard(std::shared_ptr<Shard> shard, bool lost = false);

 private:
  /// A `probe` or a `fence`. One without a worker says that the other server has been replaced.
  struct Probe {
    PeerRef worker;
    Head head;
  };

  void on_request(Peer& worker, Message message);
  void on_loss_message(std::int32_t rank, const Message& message);
  void open(Peer& worker, const Message& message);
  void prepare(Request& request);
  void pass_on(Request request);
  void read_cohort(Request& resume) const;

  void on_replication(Peer& server, Message message);
  void answer_probes();
  void take_over();
  void lead(Term term);
  void step_down();
  void tell_workers_to_probe();

  [[nodiscard]] bool draining() const { return context().peer(context().self()).draining(); }
  [[nodiscard]] bool has_rows() const;
  void on_leaving(Peer& server);

  Rpc& rpc_;
  std::int32_t part_;
  SumClock& clock_;
  bool primary_;
  Term term_;
  std::shared_ptr<const Cohort> founders_;
  std::vector<std::shared_ptr<const Cohort>> cohorts_;  ///< By rank.
  std::vector<std::uint32_t> last_closed_;              ///< By rank, the arrival of a newcomer.
  std::vector<Probe> probes_;
  // The other server, if it has been asked to stay, has agreed to, or has been allowed to leave.
  PeerRef asked_to_stay_;
  PeerRef staying_;
  PeerRef leaving_;
  Catalog catalog_;
  SnapshotFence fence_;
  Replicator replicator_;
  std::shared_ptr<Backup> backup_;
  Snapshots snapshots_;
  Helper helper_;
};

}  // namespace pushmesh::store
