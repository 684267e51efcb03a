// Real nodes in a job that is too large to be linked at start-up.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <future>
#include <map>

#include "cpp/expectations.h"

namespace {

using namespace pushmesh;
using namespace std::chrono_literals;
using Ints = std::vector<int>;

constexpr int worker_count = 18;
/// No neighbour of worker 0.
constexpr int distant = 9;

class LargeJob : public testing::TestWithParam<const char*> {
 protected:
  ~LargeJob() override {
    if (child_ > 0) {
      kill(child_, SIGKILL);
      waitpid(child_, nullptr, 0);
    }
    workers.clear();
    std::filesystem::remove_all(options["snapshot_dir"]);
  }

  [[nodiscard]] Config config(int rank) const {
    Config config{{"rank", std::to_string(rank)}};
    for (const auto& [name, value] : options) {
      config.set(name, value);
    }
    return config;
  }

  /// With `forked`, the distant worker is a process that calls nothing.
  void start(int server_count = 0, bool forked = false) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    child_ = forked ? fork() : -1;
    if (child_ == 0) {
      run_child(ends[0]);
    }
    options["workers"] = std::to_string(worker_count);
    options["servers"] = std::to_string(server_count);
    const std::string address = options["scheduler"] = scheduler.emplace(config(0)).address();
    EXPECT_EQ(write(ends[1], address.data(), address.size()), address.size());
    close(ends[0]);
    close(ends[1]);
    for (int rank = 0; rank < worker_count; ++rank) {
      if (!forked || rank != distant) {
        workers.emplace(rank, Worker::start(config(rank)));
      }
    }
    for (int rank = 0; rank < server_count; ++rank) {
      servers.push_back(Server::start(config(rank)));
    }
    for (auto& [rank, worker] : workers) {
      ASSERT_TRUE(worker.wait_ready(60s));
    }
    for (Server& server : servers) {
      ASSERT_TRUE(server.wait_ready(60s));
    }
  }

  Worker& worker(int rank) { return workers.at(rank); }
  bool linked(int from, int to) { return !worker(from).transport(Role::worker, to).empty(); }
  void signal_child(int number) const { ASSERT_EQ(kill(child_, number), 0); }
  /// Returns once the signal has taken effect.
  void stop_child() const {
    signal_child(SIGSTOP);
    ASSERT_EQ(waitpid(child_, nullptr, WUNTRACED), child_);
  }

  std::map<std::string, std::string> options{
      {"scheduler", "127.0.0.1:0"},
      {"transport", GetParam()},
      {"timeout", "60"},
      {"spin", "0"},
      {"log_level", "off"},
      {"snapshot_dir", testing::TempDir() + "pushmesh-links-" + std::to_string(getpid())}};
  std::optional<Scheduler> scheduler;
  std::vector<Server> servers;
  std::map<int, Worker> workers;

 private:
  [[noreturn]] void run_child(int pipe) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::array<char, 64> address{};
    if (read(pipe, address.data(), address.size() - 1) > 0) {
      options["scheduler"] = address.data();
      const Worker worker = Worker::start(config(distant));
      while (true) {
        pause();
      }
    }
    _exit(1);
  }

  pid_t child_ = -1;
};

INSTANTIATE_TEST_SUITE_P(Transports, LargeJob, testing::Values("shm", "tcp"),
                         [](const auto& entry) { return std::string(entry.param); });

TEST_P(LargeJob, WorkersThatSendToEachOtherAtOnceLoseNothing) {
  start();
  for (int other = 2; other < worker_count; ++other) {
    EXPECT_FALSE(linked(0, other));
  }
  const auto talk = [&](int rank) {
    for (const int distance : {9, 4, 6}) {
      for (const int other :
           {(rank + distance) % worker_count, (rank + worker_count - distance) % worker_count}) {
        const Ints small = {rank};
        const Ints large(50'000, rank);
        Ints first(1);
        Ints second(large.size());
        std::array sends = {worker(rank).send_async(small, other),
                            worker(rank).send_async(large, other)};
        const int source = (2 * rank + worker_count - other) % worker_count;
        worker(rank).recv(first, source);
        worker(rank).recv(second, source);
        EXPECT_EQ(first, Ints{source});
        EXPECT_EQ(second, Ints(large.size(), source));
        std::ranges::for_each(sends, [](auto& send) { send.get(); });
      }
    }
  };
  std::vector<std::future<void>> talkers(worker_count);
  for (int rank = 0; rank < worker_count; ++rank) {
    talkers[rank] = std::async(std::launch::async, talk, rank);
  }
  std::ranges::for_each(talkers, [](auto& talker) { talker.get(); });
  EXPECT_EQ(worker(0).transport(Role::worker, distant), GetParam());
}

TEST_P(LargeJob, AKilledWorkerIsNamedWithoutALink) {
  start(0, true);
  Ints value(1);
  auto receiving = worker(0).recv_async(value, distant);
  signal_child(SIGKILL);
  EXPECT_FAILS(PeerLost, "worker 9 (", receiving.get());
  EXPECT_FAILS(PeerLost, "was lost", worker(1).send(value, distant));
  EXPECT_FALSE(linked(1, distant));
}

TEST_P(LargeJob, AFrozenWorkerIsNamedWithoutALinkOrAScheduler) {
  options["peer_timeout"] = "2";
  start(0, true);
  stop_child();
  scheduler->close();
  Ints value(1);
  EXPECT_FAILS(PeerLost, "worker 9 (", worker(0).recv(value, distant));
  EXPECT_FALSE(linked(0, distant));
}

TEST_P(LargeJob, AWorkerThatClosesRightAfterASendIsHeardFirst) {
  start();
  scheduler->close();  // Only a link can now tell a close from a death.
  const Ints value = {7};
  auto sending = worker(distant).send_async(value, 0);
  worker(distant).close();
  Ints received(1);
  const auto closed = throws<PeerLost>("", [&] { worker(0).recv(received, distant, {.tag = 1}); });
  EXPECT_TRUE(std::string_view(closed.message()).ends_with("has closed")) << closed.message();
  EXPECT_FAILS(PeerLost, "has closed or died", worker(1).recv(received, distant));
}

TEST_P(LargeJob, ExchangesAndTablesMakeTheirLinks) {
  start(2);
  const Ints push(50'000, 3);
  Ints pull(push.size());
  EXPECT_EQ(worker(5).transport(Role::server, 1), "");
  auto exchange = worker(5).push_pull_async({.server = 1, .push = {push}, .pull = {pull}});
  Request request = servers[1].receive({.timeout = 60s}).value();
  request.respond({request.tensor(0)});
  exchange.get();
  EXPECT_EQ(pull, push);

  constexpr std::size_t width = 10'000;
  const Longs keys = {1, 2, 3, 4};
  const std::vector<float> saved(keys.size() * width, 5);
  std::vector<float> rows(saved.size());
  const Dims shape = {4, width};
  Table table(worker(6), "rows", TableOptions(PUSHMESH_UPDATE_SGD, width));
  table.assign(keys, ConstTensor(saved, shape));
  save_tables(worker(7), "start");
  table.assign(keys, ConstTensor(rows, shape));
  restore_tables(worker(8), "start");
  Table(worker(9), "rows").pull(keys, Tensor(rows, shape));
  EXPECT_EQ(rows, saved);
}

TEST_P(LargeJob, GoesOnWithoutItsSchedulerAndEndsWithoutALoss) {
  start(1);
  scheduler->close();
  workers.erase(3);
  Ints value(1);
  auto receiving = worker(0).recv_async(value);
  const Ints five = {5};
  worker(distant).send(five, 0);
  EXPECT_EQ(receiving.get().sender, distant);
  workers.clear();
  EXPECT_FALSE(servers[0].receive({.timeout = 60s}).has_value());
}

TEST_P(LargeJob, ANewcomerLinksOnlyToServersAtFirst) {
  options["elastic"] = "1";
  start(1, true);
  signal_child(SIGKILL);
  Ints value(1);
  EXPECT_FAILS(PeerLost, "was lost", worker(0).recv(value, distant));
  ASSERT_TRUE(
      workers.emplace(distant, Worker::start(config(distant))).first->second.wait_ready(60s));
  EXPECT_EQ(worker(distant).transport(Role::server, 0), GetParam());
  EXPECT_FALSE(linked(distant, 0));

  std::vector<Pending<Members>> regroups;
  regroups.reserve(workers.size());
  for (auto& [rank, member] : workers) {
    regroups.push_back(member.regroup_async(worker_count));
  }
  std::ranges::for_each(regroups, [](auto& regroup) { regroup.get(); });
  auto receiving = worker(0).recv_async(value, distant);
  const Ints five = {5};
  worker(distant).send(five, 0);
  receiving.get();
  EXPECT_EQ(value, five);
}

}  // namespace
