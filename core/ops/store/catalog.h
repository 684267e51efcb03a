#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "ops/store/loss_agreement.h"
#include "ops/store/table.h"

namespace pushmesh::store {

/// A primary's tables, with those that are lost. It is the server's side of a LossAgreement.
class Catalog : Immovable {
 public:
  /// What a backup needs besides the tables.
  struct Standing {
    bool complete = false;
    std::uint64_t origins = 0;  ///< See LossAgreement.
  };

  explicit Catalog(Partition& partition);

  /// By the hashes of their names.
  [[nodiscard]] const std::map<std::uint64_t, std::shared_ptr<Table>>& tables() const {
    return tables_;
  }
  [[nodiscard]] Table* find(std::uint64_t id) const;
  /// Throws invalid_argument if another name has the same hash.
  [[nodiscard]] Table* find(const std::string& name) const;

  /// Opens the table, or creates it if it is `wanted`. Throws why it cannot.
  Table& open(const std::string& name, const Declaration* wanted);
  /// The table that a snapshot's shard goes to.
  Table& find_or_add(const Listing& table);
  void erase(const std::string& name);

  /// Throws why a snapshot would lack something.
  void check_whole() const;
  /// Whether it has every table of the job, if only as lost.
  [[nodiscard]] bool complete() const { return complete_; }
  /// Throws peer_lost if the job may have had this table, and no node knows of it any more.
  void check_accounted_for(const std::string& name) const;
  /// From now on the job's tables are those that are here, as after a restore.
  void on_complete();

  [[nodiscard]] Standing standing() const { return {complete_, origins_}; }
  /// Takes the tables of a backup that becomes the primary.
  void adopt(std::vector<TableState> tables, Standing standing);
  /// Forgets all, and answers none of the requests that are waiting.
  void clear();

  void on_hello(std::int32_t worker, const std::vector<Listing>& tables);
  void on_survey(std::int32_t worker, Reader in);
  void on_settle(Reader in);
  void on_gone(std::int32_t worker);

 private:
  Table& add(TableState state);
  void add_lost(const std::vector<Listing>& tables);
  void answer_surveys();
  [[nodiscard]] Status loss_of(const std::string& name) const;
  [[noreturn]] void fail_incomplete() const;

  Partition& partition_;
  std::map<std::uint64_t, std::shared_ptr<Table>> tables_;

  std::uint64_t surveyed_ = 0;  ///< Generations.
  std::uint64_t settled_ = 0;
  std::uint64_t origins_ = 0;
  const char* fate_ = "has been replaced";
  NodeId replaced_;                                ///< The last server to meet that fate.
  std::map<std::int32_t, std::uint64_t> surveys_;  ///< By worker, the generation it asked about.

  /// A new server is, once it hears so from another, or has the tables of all the workers that the
  /// job has ever had.
  bool complete_;
  std::set<std::int32_t> silent_;  ///< Workers from before this server that have yet to say hello.
  std::int32_t founders_heard_ = 0;
  std::set<std::string> dropped_;  ///< While it is not complete.
};

}  // namespace pushmesh::store
