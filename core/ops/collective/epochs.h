// How a worker goes from one epoch to the next.
//
// It ends its own operations, tells the members that it has links to that it is `regrouping`, and
// asks the scheduler, which tells the rest, and answers when all that live have asked. A message
// that starts something says which epoch it is of. One of an epoch that we have left is stale, and
// from one of a later epoch on, all that a peer sends waits until we have entered that.
#pragma once

#include <functional>
#include <vector>

#include "cluster/messages.h"
#include "engine/context.h"
#include "ops/collective/messages.h"
#include "pushmesh/collective.h"

namespace pushmesh::collective {

class Collectives;
class Epochs;

/// One call of regroup.
class Regroup final : public Operation {
 public:
  Regroup(Epochs& epochs, const Submission& submission);

  /// Null unless it has succeeded.
  [[nodiscard]] const pushmesh_result* result() const {
    return done() && !failed() ? &result_ : nullptr;
  }
  [[nodiscard]] std::string awaited() const override;
  [[nodiscard]] std::vector<NodeId> awaited_nodes() const override;
  void recycle() noexcept override { delete this; }

  void succeed(const EpochMembers& epoch_members);
  void fail(const Status& cause);

 private:
  void proceed() override {}
  void abort() override;

  Epochs& epochs_;
  std::vector<std::int64_t> ranks_;
  pushmesh_result result_{};
};

class Epochs final : Task {
 public:
  /// Carries a request to the scheduler. Its answer comes later, by on_epoch_members().
  using Ask = std::function<void(const control::Regroup&)>;

  Epochs(Context& context, Collectives& collectives, Ask ask);

  /// The caller recycles the operation once it has ended.
  Operation& regroup(std::int32_t min_workers, const Submission& submission);

  /// Whether this worker may start collectives, sends, recvs and barriers of workers.
  [[nodiscard]] bool settled() const { return stage_ == Stage::settled; }
  void check_settled() const {
    if (!settled()) {
      fail_unsettled();
    }
  }

  /// For each message from one worker to another, from which it reads any epoch. Returns false if
  /// it has been dealt with.
  bool admits(Peer& from, Message type, Reader& body) {
    const Reader whole = body;
    const std::uint64_t epoch = type <= Message::regrouping ? body.varint(UINT32_MAX) : 0;
    return (settled() && epoch == members_.epoch() && type != Message::regrouping) ||
           screen(from, type, static_cast<std::uint32_t>(epoch), whole, body);
  }

  /// The last operation has ended.
  void on_idle() {
    if (stage_ == Stage::draining) {
      context_.revisit(*this);
    }
  }
  void on_arrival(std::int32_t rank) { spoken_[rank] = 0; }
  void on_link(Peer& peer);
  /// The scheduler's word, which counts only for a member that there is no link to.
  void on_regrouping(std::int32_t rank, std::uint32_t epoch, const Status& loss);
  void on_epoch_members(const EpochMembers& epoch_members);
  /// Fails a call that has waited for an absent scheduler for as long as it may.
  void watch_scheduler();

 private:
  friend class Regroup;

  /// A request stays in force when its call times out, and the next call takes up its answer.
  enum class Stage : std::uint8_t { settled, outside, draining, asking, answered };

  struct Held {
    PeerRef from;
    Message type;
    std::vector<std::byte> body;
  };

  [[noreturn]] void fail_unsettled() const;
  bool screen(Peer& from, Message type, std::uint32_t epoch, Reader whole, Reader& body);
  void advance() override;
  [[nodiscard]] bool may_await_scheduler() const;
  void ask();
  void note_regrouping(std::int32_t rank, const Status& loss);
  void conclude();
  [[nodiscard]] std::string awaited() const;
  /// The members that have yet to regroup.
  [[nodiscard]] std::vector<NodeId> lagging() const;

  Collectives& collectives_;
  Membership& members_;
  Context& context_;
  Ask ask_;
  Stage stage_;
  std::vector<std::uint32_t> spoken_;  ///< By rank, the latest epoch that its messages were of.
  std::vector<bool> told_;             ///< By rank, while this worker regroups.
  std::vector<Held> held_;
  Regroup* call_ = nullptr;
  std::int32_t min_workers_ = 0;
  Time scheduler_due_ = never;  ///< While the call waits for one that is absent.
};

}  // namespace pushmesh::collective
