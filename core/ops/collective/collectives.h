#pragma once

#include <array>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "base/id_table.h"
#include "ops/collective/collective.h"
#include "ops/collective/epochs.h"
#include "ops/collective/home.h"
#include "ops/collective/mail.h"
#include "ops/collective/share.h"

namespace pushmesh::collective {

/// A node's collectives, sends and recvs, or a server's summation: routes messages to jobs.
class Collectives final : public Protocol, Home::Verdicts {
 public:
  /// `mesh` has assembled.
  Collectives(Mesh& mesh, Epochs::Ask ask);

  // The caller recycles the operation once it has ended.
  Job& submit(const Call& call, const Submission& submission);
  /// The same checks, after which Operation::prepared starts it.
  Job& prepare(const Call& call, const Submission& submission);
  Epochs& epochs() { return epochs_; }

  void on_message(Channel& from, std::uint8_t type, Reader& body) override;
  void on_departure(Channel& peer) override;
  void on_arrival(Channel& peer) override;
  void on_epoch(const Lineup& lineup) override;
  void on_room(Channel& peer) override;
  void on_tick() override;

  // For epochs.

  /// Fails all jobs, and the sends that wait for a recv here.
  void end_epoch();
  void on_absence(std::int32_t rank);

  // For jobs.

  [[nodiscard]] Mesh& mesh() const { return mesh_; }
  Workshop& workshop() { return workshop_; }
  Home& home() { return home_; }
  Mailbox& mailbox() { return mailbox_; }
  [[nodiscard]] const std::shared_ptr<const Group>& everyone() const { return company_.everyone(); }
  [[nodiscard]] const Company& company() const { return company_; }

  [[nodiscard]] bool idle() const { return jobs_.size() == 0; }
  Ticket enrol(Job& job) { return jobs_.insert(&job); }
  void discharge(Job& job) {
    jobs_.erase(job.ticket());
    job.on_discharged();
    if (idle()) {
      epochs_.on_idle();
    }
  }
  /// For a join, how many collectives the group has had from this node; else the same for all
  /// groups.
  std::uint64_t next_stamp(const Group& group, Kind kind);
  void describe_host(Description& description);
  /// Launches jobs in the order of submission, as their inputs reach host memory.
  void launch_loaded();
  /// Jobs are launched in order, so one that must end takes those that block it along.
  void clear_way_for(const Job& job);
  void summon_servers(const Agreement& agreement, const Plan& plan);
  /// A job is about to tell others that it has failed.
  void note_abort(Ticket ticket, const Status& cause);
  /// Answers a grant for a job that has ended.
  void refuse(const Grant& grant);
  void take_back(std::unique_ptr<Collective> job, bool bulky) noexcept {
    spare_collectives_.give(std::move(job), bulky);
  }
  void take_back(std::unique_ptr<Letter> job) noexcept { spare_letters_.give(std::move(job)); }
  void take_back(Share& share) noexcept { idle_shares_.push_back(&share); }

 private:
  template <typename Op>
  class Arguments;

  template <typename Op>
  Job& submit(std::unique_ptr<Op> job, const Call& call, const Submission& submission);
  template <typename Op>
  Job& prepare(std::unique_ptr<Op> job, const Call& call, const Submission& submission);
  void check_startable(const Group* group) const;
  Job& launch(Job& job);
  Job* find(Ticket ticket);
  Collective* find_waiting(Ticket ticket);
  [[nodiscard]] Status given_up(Ticket ticket) const;
  void on_worker_message(Channel& from, Message type, Reader& body);
  void on_relayed_agreement(Channel& from, Reader& body);
  void on_summons(Reader& body);
  void on_abort(Channel& from, const Abort& abort);
  void on_agreed(const Group& group, const Descriptions& calls) override;
  void on_refused(const Group& group, std::int32_t rank, Ticket ticket,
                  const Status& cause) override;
  void refuse_round(const Group& group, const Descriptions& calls, const Status& trouble);
  void relay(const Group& group, const Descriptions& calls);

  Mesh& mesh_;
  Company company_;
  Epochs epochs_;
  Workshop workshop_;
  Home home_;
  Mailbox mailbox_;
  IdTable<Job*> jobs_;
  std::deque<Job*> loading_;
  /// By ticket, the latest jobs that a loss has failed, for the grants that come after their end.
  std::array<std::pair<Ticket, Status>, 256> losses_;
  std::uint64_t stamp_ = 0;
  std::vector<std::vector<std::byte>> early_summonses_;
  bool fully_linked_ = false;
  std::int32_t host_ = -1;
  std::vector<std::int32_t> barred_servers_;
  Descriptions relayed_;
  std::vector<std::byte> reduced_;
  std::vector<std::unique_ptr<Share>> shares_;
  std::vector<Share*> idle_shares_;  ///< Has room for all.
  Spares<Collective> spare_collectives_;
  Spares<Letter> spare_letters_;
};

}  // namespace pushmesh::collective
