#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "ops/store/catalog.h"
#include "ops/store/rpc.h"
#include "ops/store/table.h"

namespace pushmesh::store {

/// The second copy of a part. It replays the log of a Replicator, and so has the same bits as the
/// primary, whatever the update rule.
class Backup : public std::enable_shared_from_this<Backup>, Immovable {
 public:
  /// `follow` is the first entry of the log of `primary`.
  Backup(Partition& partition, Peer& primary, const Head& follow);

  [[nodiscard]] bool follows(const Peer& server, const Head& head) const {
    return primary_ == &server && head.term == term_.takeovers;
  }
  [[nodiscard]] std::uint32_t primary_arrival() const { return primary_arrival_; }
  [[nodiscard]] Term term() const { return term_; }

  /// A change is confirmed, but may wait for advance() or the next entry to be replayed.
  void on_entry(Message entry);
  /// Replays what has come.
  void advance();
  /// Tells the primary that this server has lost the worker of that rank.
  void report_departure(std::int32_t rank);

  /// Whether it has replayed all that has come.
  [[nodiscard]] bool idle() const { return !busy_ && entries_.empty(); }
  /// Whether it has every change that the primary has acknowledged.
  [[nodiscard]] bool synced() const { return synced_; }
  [[nodiscard]] Catalog::Standing standing() const { return standing_; }
  /// The name of a table whose rows it has, or null.
  [[nodiscard]] const std::string* any_table() const;

  /// Ends it, and gives up the tables. Those that it does not have whole have no shard.
  std::vector<TableState> retire();

 private:
  struct Replica {
    TableState state;
    bool whole = false;
  };

  void confirm_first();
  void replay(Message entry);
  void describe(const Message& entry);
  void add_rows(Replica& replica, Message entry);
  void change(Replica& replica, std::vector<Message> changes);
  /// Runs `work` on the replica's shard, with the helper's aid if `keys` are many.
  void run(Replica& replica, std::uint64_t keys, const std::function<void(Shard&)>& work);
  void decline(std::uint64_t table, const Status& why);
  void discard(Replica& replica);
  void tell(Head head, Bytes payload = {});

  Partition& partition_;
  PeerRef primary_;
  std::uint32_t primary_arrival_;
  Term term_;
  std::deque<Message> entries_;
  bool first_confirmed_ = false;
  std::uint64_t position_ = 0;
  std::vector<Message> step_;  ///< The changes that wait for the last of their step.
  std::map<std::uint64_t, Replica> replicas_;
  Catalog::Standing standing_;
  bool synced_ = false;
  bool busy_ = false;
  bool retired_ = false;
};

}  // namespace pushmesh::store
