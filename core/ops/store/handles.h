// What a worker knows of tables.
#pragma once

#include <atomic>
#include <cstdint>
#include <forward_list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/immovable.h"
#include "ops/store/loss_agreement.h"

namespace pushmesh::store {

/// The learning rate that a worker has set for a table since its last push, through whichever
/// handles. It is negative if there is none.
using UnsentRate = std::atomic<double>;

/// One opening of a table. The application's threads may call what is const, and
/// set_learning_rate(); the rest needs the engine's lock.
class Handle : Immovable {
 public:
  explicit Handle(std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] bool is_open() const { return open_.load(std::memory_order_acquire); }
  [[nodiscard]] bool dropped() const { return dropped_; }

  /// These two throw invalid_argument, the second also if the table has been dropped.
  void check_open() const;
  void check_usable() const;

  /// Once it is open. What this returns lasts as long as the handle, even if a restore outdates it.
  [[nodiscard]] const Declaration& declaration() const {
    return *declaration_.load(std::memory_order_acquire);
  }

  [[nodiscard]] double learning_rate() const { return learning_rate_; }
  /// Throws invalid_argument.
  void set_learning_rate(double rate);
  /// The rate for a push, from which the servers will learn it.
  double take_learning_rate();

  void mark_open() { open_.store(true, std::memory_order_release); }

 private:
  friend class Handles;

  /// Also takes its learning rate.
  void adopt(const Declaration& declaration);

  std::string name_;
  std::uint64_t id_;
  std::atomic<bool> open_{false};
  std::atomic<bool> dropped_{false};
  std::forward_list<Declaration> declarations_;
  std::atomic<const Declaration*> declaration_{nullptr};
  std::atomic<double> learning_rate_{0};
  std::shared_ptr<UnsentRate> unsent_;
};

/// The tables that a worker has opened or has seen restored, and its handles of them. It remembers
/// a table after its last handle has gone, since a server that is replaced does not.
class Handles {
 public:
  /// Server 0 has opened the table.
  void add(const std::shared_ptr<Handle>& handle, const Declaration& declaration);
  void on_restored(const Listing& table);
  void on_dropped(std::uint64_t table);
  void on_left(std::uint64_t table);

  [[nodiscard]] std::vector<Listing> listings() const;
  /// The tables that this worker has left.
  [[nodiscard]] std::vector<std::uint64_t> left() const;
  /// By table, the learning rates that were set after the last push.
  [[nodiscard]] std::map<std::uint64_t, double> unsent_rates() const;

 private:
  struct Known {
    Listing listing;
    bool left = false;
    std::shared_ptr<UnsentRate> unsent = std::make_shared<UnsentRate>(-1);
    std::vector<std::weak_ptr<Handle>> handles;
  };

  std::map<std::uint64_t, Known> tables_;
};

}  // namespace pushmesh::store
