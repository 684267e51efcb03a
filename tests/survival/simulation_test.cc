// Workers sum, send and exchange without pause, while nodes are killed, frozen, cut off and
// replaced. Nothing has a time-out, so an operation that would hang stops all progress.
#include <gtest/gtest.h>

#include <cstring>
#include <map>

#include "support/sample.h"
#include "support/seeds.h"
#include "survival/world.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using Process = World::Process;

constexpr Duration tick = 5ms;

std::uint64_t mix(std::uint64_t first, std::uint64_t second) {
  const std::uint64_t value = (first * 0x9e3779b97f4a7c15) ^ (second * 0xc2b2ae3d27d4eb4f);
  return value ^ (value >> 29);
}

Contents repeated(std::uint64_t value, std::size_t count) {
  const std::vector<std::uint64_t> values(count, value);
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

/// Every value depends on its sender's incarnation, the epoch and the step, so that a message from
/// any other of them gives a wrong result.
class Trainer : Immovable {
 public:
  explicit Trainer(Process& process)
      : actor_(*process.actor),
        context_(actor_.context),
        queue_(context_.operations().create_queue()) {
    regroup();
  }
  /// The node has been killed.
  ~Trainer() { collect(); }

  /// Returns false if the node cannot go on.
  bool advance() {
    if (!std::ranges::all_of(pending_, &Operation::done)) {
      return true;
    }
    const auto* regrouped = dynamic_cast<const collective::Regroup*>(pending_.front());
    if (regrouped != nullptr && regrouped->result() != nullptr) {
      enter(*regrouped->result());
    }
    const bool ok = collect();
    if ((!ok && regrouped != nullptr) || context_.members().contact() == Contact::expelled) {
      return false;
    }
    if (ok && output_) {
      EXPECT_TRUE(output_->contents() == expected_) << "epoch " << epoch_ << ", step " << step_;
      ++results;
    }
    output_.reset();
    if (ok || exchanging_) {
      take_step();
    } else {
      regroup();
    }
    return true;
  }

  [[nodiscard]] std::size_t members() const { return ranks_.size(); }
  [[nodiscard]] std::string state() const {
    std::string text = fmt::format("{} at {}.{}", to_string(context_.self()), epoch_, step_);
    for (const Operation* operation : pending_) {
      text += operation->done() ? "" : "; " + operation->title() + ": " + operation->delay();
    }
    return text;
  }

  std::uint64_t results = 0;

 private:
  Submission submission() { return {.queue = queue_, .queue_tag = ++submitted_}; }

  bool collect() {
    bool ok = true;
    for (Operation* operation : std::exchange(pending_, {})) {
      const Status& status = operation->status();
      EXPECT_TRUE(operation->done());
      EXPECT_TRUE(status.ok() || status.code() == Code::peer_lost || context_.closed())
          << status.message();
      ok = ok && status.ok();
      operation->recycle();
    }
    std::array<pushmesh_completion, 4> completions{};
    completed_ += queue_->take(completions);
    EXPECT_EQ(completed_, submitted_);
    return ok;
  }

  void regroup() {
    exchanging_ = false;
    pending_ = {&actor_.collectives->epochs().regroup(0, submission())};
  }

  void enter(const pushmesh_result& result) {
    const Membership& members = actor_.collectives->members();
    epoch_ = members.epoch();
    step_ = 0;
    ranks_.assign(result.rows, result.rows + result.row_count);
    // A pid is a simulated node's incarnation, and an epoch keeps the names of its own members.
    identities_.clear();
    for (const std::int32_t rank : ranks_) {
      identities_.push_back(std::hash<std::string>()(members.at(rank).name()));
    }
    place_ =
        static_cast<std::size_t>(std::ranges::find(ranks_, context_.self().rank) - ranks_.begin());
  }

  [[nodiscard]] std::uint64_t value_of(std::size_t place) const {
    return mix(identities_[place % ranks_.size()], mix(epoch_, step_));
  }

  void take_step() {
    const std::uint64_t choice = mix(epoch_, ++step_) >> 8;
    const std::size_t count = choice % 3 == 0 ? 1100 : 2;
    const std::size_t size = ranks_.size();
    input_.emplace(context_.memory(), Place::ordinary, repeated(value_of(place_), count), "int64");
    exchanging_ = choice % 7 == 1 && context_.roster().servers > 0;
    if (step_ == 8) {
      regroup();
      return;
    }
    if (choice % 7 == 3) {
      pending_ = {&actor_.collectives->barrier(Scope::workers, submission())};
      return;
    }
    output_.emplace(context_.memory(), Place::ordinary, repeated(0, count), "int64");
    if (exchanging_) {
      const pushmesh_exchange exchange{
          .server = static_cast<int>(choice % context_.roster().servers),
          .push = &input_->tensor(),
          .push_count = 1,
          .pull = &output_->tensor(),
          .pull_count = 1};
      expected_ = input_->contents();
      pending_ = {&actor_.client->submit({&exchange, 1}, submission(), false)};
    } else if (choice % 7 == 2 && size > 1) {
      expected_ = repeated(value_of(place_ + size - 1), count);
      pending_ = {
          &point_to_point(collective::Kind::send, *input_, ranks_[(place_ + 1) % size]),
          &point_to_point(collective::Kind::recv, *output_, ranks_[(place_ + size - 1) % size])};
    } else {
      std::uint64_t sum = 0;
      for (std::size_t place = 0; place < size; ++place) {
        sum += value_of(place);
      }
      expected_ = repeated(sum, count);
      pending_ = {&actor_.collectives->submit(
          {collective::Kind::allreduce, &input_->tensor(), &output_->tensor()}, submission())};
    }
  }

  Operation& point_to_point(collective::Kind kind, const Sample& sample, std::int32_t peer) {
    return actor_.p2p(kind, sample.tensor(), peer, submission());
  }

  Actor& actor_;
  Context& context_;
  std::shared_ptr<CompletionQueue> queue_;
  std::uint64_t submitted_ = 0;
  std::uint64_t completed_ = 0;
  std::uint32_t epoch_ = 0;
  std::uint64_t step_ = 0;
  std::vector<std::int32_t> ranks_;
  std::vector<std::uint64_t> identities_;
  std::size_t place_ = 0;
  bool exchanging_ = false;
  std::optional<Sample> input_;
  std::optional<Sample> output_;
  Contents expected_;
  std::vector<Operation*> pending_;
};

/// Answers each request with its push, some time later.
class Echo : Immovable {
 public:
  explicit Echo(Process& process) : server_(*process.actor->server) {}
  /// The node has been killed.
  ~Echo() { let_go(); }

  /// Returns false once it has lost its scheduler and all its workers.
  bool advance() {
    if (request_ == nullptr) {
      const Status outcome = attempt([&] { request_ = server_.try_receive({}); });
      EXPECT_TRUE(outcome.ok() || server_.context().members().cut_off()) << outcome.message();
      return outcome.ok();
    }
    if (response_ == nullptr) {
      response_ = &server_.respond(*request_, {request_->info.push, 1}, {}, {});
    } else if (response_->done()) {
      let_go();
    }
    return true;
  }

 private:
  void let_go() {
    if (response_ != nullptr) {
      std::exchange(response_, nullptr)->recycle();
    }
    if (request_ != nullptr) {
      server_.release(*std::exchange(request_, nullptr));
    }
  }

  exchange::Server& server_;
  exchange::Request* request_ = nullptr;
  Operation* response_ = nullptr;
};

class Ordeal {
 public:
  explicit Ordeal(std::uint32_t seed)
      : settings_{.workers = seed % 16 == 0 ? 9 : 2 + static_cast<int>(seed % 3),
                  .servers = static_cast<int>(seed / 3 % 3),
                  .elastic = true,
                  .max_workers = *settings_.workers + static_cast<int>(seed % 2),
                  .peer_timeout = 500ms,
                  .rejoin_timeout = forever,
                  .timeout = forever,
                  .log_level = LogLevel::off},
        world_(seed, settings_) {}

  ~Ordeal() {
    for (Process& process : world_.processes()) {
      kill(process);
    }
  }

  void run() {
    recruit(Role::worker, *settings_.workers);
    recruit(Role::server, *settings_.servers);
    while (trainers_.size() + echoes_.size() < world_.processes().size()) {
      step();
    }
    for (std::uint32_t faults = 1 + world_.draw(4); faults > 0; --faults) {
      pass(world_.draw(2) == 0 ? 10 : 150);
      strike();
    }
    pass(200);
    // Whoever the scheduler has given up, or is still frozen, is replaced as an operator would.
    for (Process& process : world_.processes()) {
      if (process.actor &&
          (process.actor->frozen || process.member->contact > Contact::interrupted)) {
        kill(process);
      }
    }
    for (auto& [process, trainer] : trainers_) {
      trainer.results = 0;
    }
    for (int turn = 0; !recovered() && !testing::Test::HasFailure(); ++turn) {
      ASSERT_LT(turn, 1000) << states();
      recruit(Role::worker, *settings_.max_workers);
      recruit(Role::server, *settings_.servers);
      pass(20);
    }
  }

 private:
  void recruit(Role role, std::int32_t count) {
    const auto alive = [&](const auto& entry) {
      return entry.second == role && !entry.first->dead;
    };
    for (auto have = std::ranges::count_if(roles_, alive); have < count; ++have) {
      roles_.emplace_back(&world_.start(role), role);
    }
  }

  void kill(Process& process) {
    world_.kill(process);
    trainers_.erase(&process);
    echoes_.erase(&process);
  }

  void strike() {
    Process& victim = *roles_[world_.draw(roles_.size())].first;
    if (victim.dead || !victim.actor) {
      return;
    }
    Context& context = victim.actor->context;
    switch (world_.draw(6)) {
      case 0:
        world_.freeze(victim, true);
        pass(250);
        world_.freeze(victim, world_.draw(2) == 0);
        break;
      case 1:
        context.peer(context.roster().members[world_.draw(context.roster().members.size())].id)
            .disconnect("the cable was cut");
        break;
      case 2:
        world_.control().part(*victim.member);
        break;
      case 3:
        world_.control().kill_scheduler();
        pass(30);
        if (world_.draw(2) == 0) {
          kill(victim);
        }
        pass(30);
        world_.control().address = "host:7000";
        world_.control().start_scheduler(settings_);
        break;
      default:
        kill(victim);
    }
    pass(30);
    recruit(context.self().role,
            context.self().role == Role::worker ? *settings_.max_workers : *settings_.servers);
  }

  void pass(std::uint32_t most_steps) {
    for (std::uint32_t steps = world_.draw(most_steps) + 1; steps > 0; --steps) {
      step();
    }
  }

  void step() {
    world_.step(tick);
    for (const auto& [process, role] : roles_) {
      bool well = process->member->failure.ok();  // Unless its predecessor still had the rank.
      if (process->running() && role == Role::server) {
        well = echoes_.try_emplace(process, *process).first->second.advance();
      } else if (process->running()) {
        well = trainers_.try_emplace(process, *process).first->second.advance();
      }
      if (!well) {
        kill(*process);
      }
    }
  }

  /// Whether a full house has had right results since it was last short of a member.
  bool recovered() {
    bool all = std::cmp_equal(trainers_.size(), *settings_.max_workers);
    for (auto& [process, trainer] : trainers_) {
      if (std::cmp_not_equal(trainer.members(), *settings_.max_workers)) {
        trainer.results = 0;
      }
      all = all && trainer.results >= 6;
    }
    return all;
  }

  [[nodiscard]] std::string states() const {
    std::string text;
    for (const auto& [process, trainer] : trainers_) {
      text += trainer.state() + '\n';
    }
    return text;
  }

  Settings settings_;
  World world_;
  std::vector<std::pair<Process*, Role>> roles_;
  std::map<Process*, Trainer> trainers_;
  std::map<Process*, Echo> echoes_;
};

TEST(Survival, TheJobAlwaysRecoversAndNeverMixesEpochs) {
  const std::uint64_t seeds = seed_count(200);
  for (std::uint32_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Ordeal(seed).run();
  }
}

TEST(Survival, ASumEndsThoughItsDispatchWasLostOnACutLink) { Ordeal(3867).run(); }

}  // namespace
}  // namespace pushmesh
