// One node is killed, and the news reaches some survivors long after others have acted on it.
#include <deque>
#include <random>

#include "engine/fixture.h"
#include "support/seeds.h"

namespace pushmesh {
namespace {

using collective::Kind;

/// Closes a node without waiting for it.
void keep_closing(Context& context, bool& said_goodbye) {
  if (!context.closed()) {
    context.begin_close();
  }
  if (context.quiet() && !std::exchange(said_goodbye, true)) {
    context.say_goodbye();
  }
}

class Aftermath : Immovable {
 public:
  explicit Aftermath(std::uint32_t seed)
      : random_(seed),
        seed_(seed),
        workers_(seed % 8 == 0 ? 10 : 3 + static_cast<int>(seed % 3)),
        servers_(static_cast<int>(seed / 3 % 3)),
        programs_(workers_ + servers_) {
    const auto victim = static_cast<int>(random_() % programs_.size());
    victim_ =
        victim < workers_ ? NodeId{Role::worker, victim} : NodeId{Role::server, victim - workers_};
    team_.emplace(
        workers_, servers_, [this](NodeId a, NodeId b) { return connect(a, b); },
        Settings{.timeout = forever, .log_level = LogLevel::off});
  }

  void run() {
    const auto death = static_cast<std::uint32_t>(20 + random_() % 300);
    for (; !over() && !testing::Test::HasFailure(); ++turn_) {
      ASSERT_LT(turn_, 100'000);
      for (std::size_t index = 0; index < programs_.size(); ++index) {
        Actor& actor = *team_->actors()[index];
        if (actor.context.self() == victim_ && turn_ == death) {
          Team::kill(actor);
          programs_[index].ended = true;
          killed_at_ = turn_;
        } else if (actor.context.self() != victim_ || turn_ < death) {
          actor.client ? work(actor, programs_[index]) : serve(actor, programs_[index]);
        }
      }
      team_->step();
    }
  }

 private:
  struct Program {
    std::uint32_t step = 0;
    std::vector<Operation*> pending;
    bool ended = false;
    bool closing = false;
    bool said_goodbye = false;
  };

  /// After the kill, half of the links stand still for a while, and the victim's for longest.
  LinkPair connect(NodeId a, NodeId b) {
    SimulatedNetwork& network = networks_.emplace_back(random_());
    const std::uint32_t longest = a == victim_ || b == victim_ ? 400 : 100;
    const auto delay = static_cast<std::uint32_t>(random_() % 2 == 0 ? 0 : random_() % longest);
    auto [first, second] = network.connect();
    return {std::move(first), std::move(second), [this, &network, delay] {
              if (!killed_at_ || turn_ >= *killed_at_ + delay) {
                for (auto moves = random_() % 16; moves > 0 && network.step();) {
                  --moves;
                }
              }
              return true;
            }};
  }

  [[nodiscard]] bool over() const {
    return std::ranges::all_of(std::span(programs_).first(workers_), &Program::ended);
  }

  void expect_blame(const Context& context, const Status& status) const {
    EXPECT_TRUE(status.code() == Code::peer_lost && status.peer() == victim_)
        << to_string(victim_) << " was killed, but " << to_string(context.self()) << " blames "
        << to_string(status.peer()) << " with " << status;
    EXPECT_THAT(status.message(), testing::Not(testing::HasSubstr("join()")));
  }

  void work(Actor& actor, Program& program) {
    if (program.closing) {
      keep_closing(actor.context, program.said_goodbye);
    }
    if (program.ended) {
      return;
    }
    for (const Operation* operation : program.pending) {
      if (operation->done() && !operation->status().ok()) {
        expect_blame(actor.context, operation->status());
        program.ended = true;
      }
    }
    if (program.ended) {
      react(actor, program);
    } else if (std::ranges::all_of(program.pending, &Operation::done) && random_() % 4 == 0) {
      program.pending.clear();
      start(actor, program);
      start(actor, program);
    }
  }

  void react(Actor& actor, Program& program) {
    if (random_() % 2 == 0) {
      for (Operation* operation : program.pending) {
        operation->cancel(Code::cancelled, "it was cancelled");
      }
    }
    program.closing = random_() % 2 == 0;
    if (!program.closing) {
      team_->keep(actor.collectives->epochs().regroup(0, {}));
    }
  }

  void start(Actor& actor, Program& program) {
    std::minstd_rand choices(seed_ * 1000 + ++program.step);
    choices.discard(2);
    const int rank = actor.context.self().rank;
    const std::size_t size = choices() % 2 == 0 ? 8 : 12'000;
    const auto fresh = [&]() -> const Tensor& {
      return samples_.emplace_back(memory_, Place::ordinary, Contents(size), "int32").tensor();
    };
    const auto add = [&](Operation& operation) {
      program.pending.push_back(&team_->keep(operation));
    };
    switch (choices() % 6) {
      case 0:
        return add(actor.collectives->barrier(Scope::workers, {}));
      case 1:
        add(actor.p2p(Kind::send, fresh(), (rank + 1) % workers_));
        return add(actor.p2p(Kind::recv, fresh(), (rank + workers_ - 1) % workers_));
      case 2:
        return add(actor.collectives->submit({Kind::broadcast, &fresh(), nullptr, 1}, {}));
      case 3:
        if (servers_ > 0) {
          program.pending.push_back(&team_->push_pull({{fresh()}, {fresh()}}, {}, rank,
                                                      static_cast<int>(random_() % servers_)));
          return;
        }
        [[fallthrough]];
      default:
        add(actor.collectives->submit({Kind::allreduce, &fresh()}, {}));
    }
  }

  /// A server echoes, and closes when it is told of a loss.
  void serve(Actor& actor, Program& program) {
    if (program.closing) {
      return keep_closing(actor.context, program.said_goodbye);
    }
    try {
      if (exchange::Request* request = actor.server->try_receive({})) {
        team_->respond(team_->keep_request(*request), {*request->info.push});
      }
    } catch (const Error& error) {
      expect_blame(actor.context, error.status());
      program.closing = true;
    }
  }

  std::mt19937 random_;
  std::uint32_t seed_;
  int workers_;
  int servers_;
  std::vector<Program> programs_;
  NodeId victim_;
  std::uint32_t turn_ = 0;
  std::optional<std::uint32_t> killed_at_;
  std::deque<SimulatedNetwork> networks_;
  Memory memory_;
  std::deque<Sample> samples_;
  std::optional<Team> team_;
};

TEST(Blame, EverySurvivorNamesTheNodeThatWasKilled) {
  const std::uint64_t seeds = seed_count(300);
  for (std::uint32_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Aftermath(seed).run();
  }
}

// Worker 2 gives worker 0 up, which hears of that only through worker 1.
TEST(Blame, ANodeThatIsToldOfItsOwnLossNamesTheOtherEndOfTheLink) {
  bool cut = false;
  std::deque<SimulatedNetwork> networks;
  const auto connect = [&](NodeId a, NodeId b) -> LinkPair {
    SimulatedNetwork& network = networks.emplace_back(1);
    auto [first, second] = network.connect();
    return {std::move(first), std::move(second), [&network, &cut, spared = a.rank + b.rank != 2] {
              while ((spared || !cut) && network.step()) {
              }
              return true;
            }};
  };
  Memory memory;
  const Sample sample(memory, Place::ordinary, Contents(8), "int32");
  Team team(3, 0, connect, Settings{.timeout = forever, .log_level = LogLevel::off});
  const auto blamed_by = [&](int rank, int source) {
    return team.wait(team.keep(team.worker(rank).p2p(Kind::recv, sample.tensor(), source)))
        .peer()
        .rank;
  };
  const auto regroup = [&](int rank) {
    team.keep(team.worker(rank).collectives->epochs().regroup(0, {}));
  };
  cut = true;
  team.worker(2).context.peer({Role::worker, 0}).disconnect("it fell silent");
  EXPECT_EQ(blamed_by(2, 0), 0);
  regroup(2);
  EXPECT_EQ(blamed_by(1, 2), 0);
  regroup(1);
  EXPECT_EQ(blamed_by(0, 1), 2);
  EXPECT_FALSE(team.worker(0).context.peer({Role::worker, 2}).gone());
}

/// Worker 1 has been told that worker 2 is lost.
class PastLoss : public TeamTest {
 protected:
  void SetUp() override { lose(2); }

  Operation& point_to_point(int rank, Kind kind, int peer) {
    return team.keep(team.worker(rank).p2p(kind, bytes(4), peer));
  }
  void lose(int rank) {
    Team::kill(team.worker(rank));
    EXPECT_EQ(team.wait(point_to_point(1, Kind::recv, rank)).peer(), NodeId(Role::worker, rank));
  }
  void go_on() {
    point_to_point(0, Kind::send, 1);
    EXPECT_THAT(team.wait(point_to_point(1, Kind::recv, 0)), IsOk());
  }
  int blamed_for_closing() {
    team.close(team.worker(1));
    return team.wait(point_to_point(0, Kind::recv, 1)).peer().rank;
  }

  Team& team = start(4, 0, {.log_level = LogLevel::off});
};

TEST_F(PastLoss, ComesBeforeThoseThatFollowIt) {
  lose(3);
  EXPECT_EQ(blamed_for_closing(), 2);
}

TEST_F(PastLoss, IsBlamedThoughAWorkerTidiesUpBeforeItCloses) {
  go_on();
  EXPECT_EQ(blamed_for_closing(), 2);
}

TEST_F(PastLoss, GivesWayToANewOneOnceAWorkerHasGoneOn) {
  go_on();
  lose(3);
  EXPECT_EQ(blamed_for_closing(), 3);
}

TEST_F(PastLoss, IsForgottenWhenAWorkerHasGoneOnForLong) {
  team.pass(2 * FirstLoss::grace);
  go_on();
  EXPECT_EQ(blamed_for_closing(), 1);
}

}  // namespace
}  // namespace pushmesh
