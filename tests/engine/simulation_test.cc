// Random jobs on simulated links, in one thread. A seed replays its run exactly.

#include <list>
#include <map>
#include <random>

#include "engine/fixture.h"
#include "support/seeds.h"

namespace pushmesh {
namespace {

using namespace std::chrono_literals;
using exchange::Request;

/// Workers submit and cancel; servers answer, fail, drop and register; nodes freeze, crash and
/// close. No wrong byte may arrive, no order may break, and every operation must end exactly once.
class Simulation {
 public:
  explicit Simulation(std::uint64_t seed)
      : random_(seed),
        network_(seed),
        workers_(1 + pick(3)),
        servers_(1 + pick(3)),
        faulty_(pick(3) == 0),
        team_(workers_, servers_, Team::anywhere(connector_of(network_)),
              {.peer_timeout = 5s, .prefetch = pick(2) == 0 ? 50'000U : 5'000'000U}) {
    for (int rank = 0; rank < workers_; ++rank) {
      queues_.push_back(team_.worker(rank).context.operations().create_queue());
    }
  }

  void run() {
    for (int turn = 0; turn < 1500; ++turn) {
      act(pick(100));
      check_endings();
    }
    for (int round = 0; !calls_.empty() || !answers_.empty() || !held_.empty(); ++round) {
      ASSERT_LT(round, 5000) << "deadlock with " << calls_.size() << " calls pending";
      receive(pick(servers_), false);
      answer();
      team_.settle();
      team_.advance_clock(100ms);
      check_endings();
    }
    team_.settle();
    for (const auto& actor : team_.actors()) {
      EXPECT_TRUE(actor->frozen || actor->context.quiet());
    }
  }

  int successes = 0;

 private:
  struct Call {
    std::uint64_t id = 0;
    int worker = 0;
    bool cancelled = false;
    std::deque<Sample> pushes;
    std::deque<Sample> pulls;
    Operation* operation = nullptr;
  };
  struct Answer {
    std::deque<Sample> tensors;
    Operation* operation = nullptr;
    Actor* server = nullptr;
  };
  static constexpr std::uint64_t largest = 30'000;

  int pick(int choices) { return static_cast<int>(random_() % choices); }
  Place place() { return all_places.at(pick(4)); }
  std::uint64_t size() { return pick(pick(2) == 0 ? 100 : static_cast<int>(largest)); }
  static bool running(const Actor& actor) { return !actor.frozen && !actor.context.closed(); }

  void act(int dice) {
    Actor& actor = *team_.actors().at(pick(workers_ + servers_));
    if (dice < 45) {
      for (int steps = pick(8); steps > 0; --steps) {
        network_.step();
      }
    } else if (dice < 78 && !actor.frozen) {
      actor.context.poll();
      actor.context.run_timers();
    } else if (dice < 82) {
      submit(pick(workers_));
    } else if (dice < 90) {
      receive(pick(servers_), pick(3) == 0);
    } else if (dice < 97) {
      answer();
    } else if (dice < 98 && !calls_.empty()) {
      Call& call = std::next(calls_.begin(), pick(static_cast<int>(calls_.size())))->second;
      call.cancelled = true;
      call.operation->cancel(Code::cancelled, "enough");
    } else if (dice < 99) {
      register_slot(pick(servers_), pick(workers_), pick(3));
    } else if (faulty_ && pick(8) == 0) {
      break_node(actor);
    }
  }

  void break_node(Actor& actor) {
    if (actor.server && pick(2) == 0) {
      actor.frozen = true;
    } else {
      Team::kill(actor);
    }
  }

  void register_slot(int server, int worker, std::uint64_t key) {
    Actor& actor = team_.server(server);
    if (running(actor) && !slots_.contains({server, worker, key})) {
      const Place where = std::array{Place::ordinary, Place::alloc, Place::opaque}.at(pick(3));
      const auto slot =
          slots_.try_emplace({server, worker, key}, actor.memory(), where, Contents(largest)).first;
      actor.server->register_buffer(slot->second.tensor(), {&worker, 1}, {&key, 1});
    }
  }

  void submit(int worker) {
    Actor& actor = team_.worker(worker);
    if (!running(actor)) {
      return;
    }
    Call& call = calls_[++last_id_];
    call.id = last_id_;
    call.worker = worker;
    std::vector<Tensor> pushes;
    for (int index = 0, count = pick(4); index < count; ++index) {
      const Contents contents = pattern(size(), call.id + index);
      pushes.push_back(call.pushes.emplace_back(actor.memory(), place(), contents).tensor());
    }
    std::vector<std::array<Tensor, 1>> pulls(1 + pick(servers_));
    std::vector<pushmesh_exchange> exchanges;
    for (int server = pick(servers_); auto& pull : pulls) {
      pull[0] = call.pulls.emplace_back(actor.memory(), place(), Contents(size())).tensor();
      exchanges.push_back({.server = server++ % servers_,
                           .push = pushes.data(),
                           .push_count = pushes.size(),
                           .pull = pull.data(),
                           .pull_count = 1});
    }
    const Submission submission{
        .priority = pick(4) / 3, .tag = call.id, .queue = queues_[worker], .queue_tag = call.id};
    call.operation = &team_.keep(actor.client->submit(exchanges, submission, false));
  }

  void receive(int server, bool batch) {
    Actor& actor = team_.server(server);
    std::vector<Request*> taken;
    const Status outcome = thrown_by([&] {
      if (running(actor) && batch) {
        std::ranges::copy(actor.server->try_batch({.min_workers = pick(workers_)}),
                          std::back_inserter(taken));
      } else if (Request* request = running(actor) ? actor.server->try_receive({}) : nullptr) {
        taken.push_back(request);
      }
    });
    EXPECT_TRUE(outcome.ok() || faulty_) << outcome;
    for (Request* request : taken) {
      const pushmesh_request_info& info = request->info;
      std::uint64_t& previous = last_received_[{server, info.worker, info.priority}];
      EXPECT_GT(info.tag, std::exchange(previous, info.tag));
      held_.emplace_back(&actor, &team_.keep_request(*request));
    }
  }

  void answer() {
    if (held_.empty()) {
      return;
    }
    const auto chosen = held_.begin() + pick(static_cast<int>(held_.size()));
    const auto [actor, request] = *chosen;
    held_.erase(chosen);
    if (!running(*actor)) {
      return;
    }
    const pushmesh_request_info& info = request->info;
    for (std::uint64_t index = 0; index < info.push_count; ++index) {
      const Contents contents = contents_of(info.push[index], actor->memory());
      EXPECT_TRUE(contents == pattern(contents.size(), info.tag + index)) << "push of " << info.tag;
    }
    if (const int dice = pick(20); dice == 0) {
      actor->server->fail_request(*request, "no");
    } else if (dice != 1) {
      Answer& answer = answers_.emplace_back();
      answer.server = actor;
      answer.tensors.emplace_back(actor->memory(), place(),
                                  pattern(info.pull->shape[0], ~info.tag));
      answer.operation = &team_.respond(*request, {answer.tensors[0].tensor()});
    }
    team_.release(*request);
  }

  /// Frees buffers the moment that their operation ends, so that a sanitizer sees any later use.
  void check_endings() {
    for (const auto& queue : queues_) {
      for (pushmesh_completion ending{}; queue->take({&ending, 1}) == 1;) {
        const auto found = calls_.find(ending.tag);
        ASSERT_NE(found, calls_.end()) << "call " << ending.tag << " ended twice";
        check_ending(found->second);
        calls_.erase(found);
      }
    }
    answers_.remove_if([&](Answer& answer) {
      if (answer.operation->done()) {
        EXPECT_TRUE(answer.operation->status().ok() || faulty_) << answer.operation->status();
        answer.tensors[0].fill(Contents(answer.tensors[0].contents().size()));
      } else if (answer.server->frozen) {
        parked_.push_back(std::move(answer));
        return true;
      }
      return answer.operation->done();
    });
  }

  void check_ending(const Call& call) {
    const Status& status = call.operation->status();
    if (status.ok()) {
      ++successes;
      for (const Sample& pull : call.pulls) {
        EXPECT_TRUE(pull.contents() == pattern(pull.contents().size(), ~call.id)) << call.id;
      }
    } else {
      EXPECT_TRUE(status.code() == Code::remote_error ||
                  team_.worker(call.worker).context.closed() ||
                  (status.code() == Code::cancelled && call.cancelled) ||
                  (status.code() == Code::peer_lost && faulty_))
          << status;
    }
  }

  std::mt19937_64 random_;
  SimulatedNetwork network_;
  int workers_;
  int servers_;
  bool faulty_;
  std::uint64_t last_id_ = 0;
  std::map<std::tuple<int, int, std::uint64_t>, Sample> slots_;
  std::map<std::tuple<int, int, int>, std::uint64_t> last_received_;
  std::map<std::uint64_t, Call> calls_;
  std::list<Answer> answers_;
  std::list<Answer> parked_;  ///< Those of frozen servers, which never end.
  std::vector<std::pair<Actor*, Request*>> held_;
  std::vector<std::shared_ptr<CompletionQueue>> queues_;
  Team team_;
};

TEST(Simulation, EveryExchangeEndsOnceAndRight) {
  const std::uint64_t seeds = seed_count(200);
  std::uint64_t successes = 0;
  for (std::uint64_t seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Simulation simulation(seed);
    simulation.run();
    successes += simulation.successes;
  }
  EXPECT_GT(successes, 10 * seeds);
}

}  // namespace
}  // namespace pushmesh
