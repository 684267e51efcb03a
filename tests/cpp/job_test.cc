// The C++ wrapper on a job of two workers and a server, all in this process.
#include <dlfcn.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <numeric>

#include "cpp/expectations.h"

namespace {

using namespace pushmesh;
using namespace std::chrono_literals;
using Ints = std::vector<int>;

class CppJob : public testing::Test {
 protected:
  static void SetUpTestSuite() { setenv("CUDA_DOUBLE_STRICT", "1", 1); }

  CppJob() {
    for (Node* node : std::array<Node*, 3>{&w0, &w1, &server}) {
      EXPECT_TRUE(node->wait_ready());
    }
  }

  ~CppJob() override { std::filesystem::remove_all(snapshots); }

  Config config(const char* rank) const {
    return {{"scheduler", scheduler.address()},
            {"rank", rank},
            {"timeout", "60"},
            {"drain_grace", "0"},
            {"snapshot_dir", snapshots}};
  }

  Request receive() { return server.receive({.timeout = 60s}).value(); }

  /// Runs `action` for both workers at once.
  void both(auto action) {
    auto other = std::async(std::launch::async, [&] { action(w1, 1); });
    action(w0, 0);
    other.get();
  }

  std::string snapshots = testing::TempDir() + "pushmesh-cpp-" + std::to_string(getpid());
  Scheduler scheduler{{{"scheduler", "127.0.0.1:0"}, {"workers", "2"}, {"servers", "1"}}};
  Worker w0 = Worker::start(config("0"));
  Worker w1 = Worker::start(config("1"));
  Server server = Server::start(config("0"));
};

TEST_F(CppJob, AnExchangeCarriesEverything) {
  EXPECT_EQ(Longs({w1.rank(), w1.num_workers(), w1.num_servers()}), (Longs{1, 2, 1}));
  EXPECT_EQ(w1.transport(Role::server, 0), "shm");
  EXPECT_EQ(w1.transport(Role::server, 9), "");
  const Ints x = {1, 2, 3, 4};
  const Buffer y = w1.alloc<int>({3, 2});
  EXPECT_EQ(y.size_bytes(), 24U);
  w1.set_tracing(true);
  auto op = w1.push_pull_async({.push = {ConstTensor(x, {2, 2})},
                                .pull = {y},
                                .push_keys = {7},
                                .pull_keys = {8},
                                .meta = {"a\0b", 3}},
                               {.tag = 5, .priority = 6, .allow_short = true});
  EXPECT_FALSE(op.wait_for(-1s));
  EXPECT_FAILS(Timeout, "", server.receive({.tag = 4, .timeout = 1ms}));

  Request request = receive();
  EXPECT_EQ(Longs({request.worker(), request.priority(), request.allow_short()}), (Longs{1, 6, 1}));
  EXPECT_TRUE(request.tag() == 5 && request.keys()[0] == 7 && request.pull_keys()[0] == 8);
  EXPECT_EQ(longs(request.pull(0).shape()), (Longs{3, 2}));
  EXPECT_FAILS(InvalidArgument, "no memory", request.pull(0).bytes());
  EXPECT_FAILS(InvalidArgument, "pushes 1", request.tensor(1));
  request.respond({request.tensor(0)}, request.meta());

  const Reply reply = op.get();
  EXPECT_EQ(longs(y.tensor().values<int>()), (Longs{1, 2, 3, 4, 0, 0}));
  EXPECT_EQ(reply.rows, Longs{2});
  EXPECT_EQ(reply.meta, std::string("a\0b", 3));
  EXPECT_LE(reply.trace.value()[0], reply.trace.value()[7]);
}

TEST_F(CppJob, ManyTensorsAndRequestsInOneOperation) {
  Ints x = {1, 2, 3, 4, 5, 6};
  Ints y(6);
  std::vector<Exchange> exchanges;
  exchanges.reserve(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    exchanges.push_back({.push = {std::span(x).subspan(i, 1)},
                         .pull = {std::span(y).subspan(5 - i, 1)},
                         .meta = std::to_string(i)});
  }
  auto op = w0.push_pull_many_async(exchanges);
  for (std::size_t i = 0; i < x.size(); ++i) {
    Request request = receive();
    request.respond({request.tensor(0)}, request.meta());
  }
  EXPECT_EQ(op.get().at(5).meta, "5");
  EXPECT_EQ(y, (Ints{6, 5, 4, 3, 2, 1}));
  EXPECT_FAILS(InvalidArgument, "2 keys for 1", w0.push_pull({.push = {x}, .push_keys = {1, 2}}));
}

TEST_F(CppJob, APreparedExchangeRepeatsUntilTheServersLoopEnds) {
  auto serving = std::async(std::launch::async, [&] {
    int served = 0;
    for (auto request = server.receive(); request; ++served) {
      server.respond_and_receive(request, {request->tensor(0)}, std::to_string(served));
    }
    return served;
  });
  Ints x = {1, 2, 3};
  Ints y(3);
  auto op = w0.prepare_push_pull({.push = {x}, .pull = {y}});
  EXPECT_FAILS(InvalidArgument, "not been started", op.get());
  op.start_and_wait({2});
  EXPECT_EQ(y, (Ints{1, 2, 0}));
  EXPECT_EQ(op.get().rows, Longs{2});
  EXPECT_FAILS(InvalidArgument, "4 rows", op.start({4}));
  x[0] = 7;
  op.start();
  EXPECT_EQ(op.get().meta, "1");
  EXPECT_EQ(y, (Ints{7, 2, 3}));
  auto many = w1.prepare_push_pull_many({{.push = {x}, .pull = {y}}});
  many.start();
  EXPECT_EQ(many.get().at(0).meta, "2");
  w0.close();
  w1.close();
  EXPECT_EQ(serving.get(), 3);
}

TEST_F(CppJob, ARefusedAnswerLeavesItsRequestAndATimeOutDoesNot) {
  auto op = w0.push_pull_async({});
  std::optional<Request> request;
  server.respond_and_receive(request);
  EXPECT_FAILS(InvalidArgument, "min_workers",
               server.respond_and_receive(request, {}, "no", {.min_workers = 3}));
  ASSERT_TRUE(request);
  EXPECT_FAILS(Timeout, "", server.respond_and_receive(request, {}, "yes", {.timeout = 0s}));
  EXPECT_FALSE(request);
  EXPECT_EQ(op.get().meta, "yes");
}

TEST_F(CppJob, EveryCollectiveCanBePrepared) {
  both([](Worker& worker, int rank) {
    Ints x(2);
    Ints y(2);
    const auto twice = [&](auto op, const Ints& written, const Ints& expected) {
      for (int round = 0; round < 2; ++round) {
        std::iota(x.begin(), x.end(), 10 * rank);
        std::ranges::fill(y, 0);
        op.start_and_wait();
        EXPECT_EQ(written, expected);
      }
    };
    const auto at_root = [&](const Ints& result) { return rank == 1 ? result : Ints(2); };
    twice(worker.prepare_allreduce(x), x, {10, 12});
    twice(worker.prepare_allreduce(x, y, {.op = Reduction::max}), y, {10, 11});
    twice(worker.prepare_reduce(x, y, 1), y, at_root({10, 12}));
    twice(worker.prepare_reduce_scatter(x, std::span(y).first(1)), y, {10 + (2 * rank), 0});
    twice(worker.prepare_broadcast(x, 1), x, {10, 11});
    twice(worker.prepare_gather(std::span(x).first(1), y, 1), y, at_root({0, 10}));
    twice(worker.prepare_scatter(x, std::span(y).first(1), 1), y, {10 + rank, 0});
    twice(worker.prepare_alltoall(x, y), y, {rank, 10 + rank});
    if (rank == 0) {
      twice(worker.prepare_send(x, 1), x, {0, 1});
    } else {
      twice(worker.prepare_recv(y), y, {0, 1});
    }
    auto gathering = worker.prepare_allgather(x);
    for (const int rows : {2, 1}) {
      gathering.start({rows});
      const Gathered result = gathering.get();
      EXPECT_EQ(longs(result.rows()), (Longs{rows, rows}));
      EXPECT_EQ(result.tensor().values<int>()[rows], 10);
    }
  });
}

TEST_F(CppJob, ABatchLandsInARegisteredBuffer) {
  Ints slots(2);
  EXPECT_FAILS(InvalidArgument, "2 workers but 1", server.register_buffer(slots, {1, 0}, {0}));
  server.register_buffer(slots, {1, 0}, {0, 0});
  const std::array<int, 1> ten = {10};
  const std::array<int, 1> eleven = {11};
  std::array ops = {w0.push_pull_async({.push = {ten}}), w1.push_pull_async({.push = {eleven}})};
  EXPECT_FAILS(InvalidArgument, "different nodes", wait_any(ops));
  std::vector<Request> batch = server.get_batch();
  EXPECT_EQ(slots, (Ints{11, 10}));
  batch.at(0).respond();
  batch.at(1).respond();
  server.unregister_buffer(slots);
}

TEST_F(CppJob, FailuresHaveTheirOwnTypes) {
  Ints y(2);
  auto failed = w0.push_pull_async({});
  receive().fail("no expert");
  try {
    failed.get();
    ADD_FAILURE();
  } catch (const RemoteError& error) {
    EXPECT_TRUE(error.peer_role() == Role::server && error.peer_rank() == 0);
  }
  auto dropped = w0.push_pull_async({});
  receive();
  EXPECT_FAILS(RemoteError, "", dropped.wait());
  auto misfit = w0.push_pull_async({.pull = {y}});
  EXPECT_FAILS(Mismatch, "", receive().respond());
  EXPECT_FAILS(Mismatch, "", misfit.wait_for(forever));
  auto cancelled = w0.recv_async(y);
  cancelled.cancel();
  EXPECT_FAILS(Cancelled, "", cancelled.get());
  auto expired = w0.recv_async(y, 1, {.name = "late", .timeout = 0s});
  EXPECT_FAILS(Timeout, "late", expired.wait_for(60s));
  EXPECT_FAILS(Unavailable, "", Scheduler({{"scheduler", scheduler.address()}}));
  EXPECT_FAILS(InvalidArgument, "scheduler", Server());
  server.close();
  EXPECT_FAILS(PeerLost, "server 0", w0.push_pull({}));
  EXPECT_FAILS(Closed, "", server.receive());
}

TEST_F(CppJob, HandlesMoveAndTheLastOneEndsTheJob) {
  Ints y(1);
  auto pending = w0.recv_async(y);
  {
    const Worker moved = std::move(w0);
    EXPECT_EQ(moved.rank(), 0);
    EXPECT_EQ(w0.rank(), -1);
    EXPECT_FAILS(InvalidArgument, "", w0.allreduce(y));
  }
  EXPECT_FAILS(Closed, "", pending.get());
  EXPECT_FALSE(scheduler.wait(0s));
  w1 = Worker();
  EXPECT_EQ(w1.num_workers(), 1);
  EXPECT_FALSE(server.receive());
  EXPECT_TRUE(server.get_batch().empty());
  server.close();
  EXPECT_TRUE(scheduler.wait());
  w1.close();
  scheduler.close();
  EXPECT_FAILS(Closed, "", w1.barrier());
}

TEST_F(CppJob, ADestroyedOperationLetsGoOfItsMemory) {
  const Ints x = {4};
  Ints abandoned(1);
  Ints y(1);
  (void)w0.recv_async(abandoned);
  auto sent = w1.send_async(x, 0);
  EXPECT_EQ(w0.recv(y).sender, 1);
  EXPECT_EQ(Ints({abandoned[0], y[0]}), (Ints{0, 4}));
}

TEST_F(CppJob, QueuesAndWaitAnyReportEnds) {
  Queue queue = w0.completion_queue();
  std::array<Completion, 2> room{};
  queue.wake();
  EXPECT_TRUE(queue.poll(room).empty());
  auto never = w0.barrier_async(Scope::all);
  Queue arrivals = server.completion_queue();
  EXPECT_FAILS(Timeout, "", server.receive({.timeout = 0s, .wake = &arrivals}));
  auto op = w0.push_pull_async({}, {.queue = &queue, .queue_tag = 9});
  EXPECT_TRUE(arrivals.poll(room).empty());
  EXPECT_FALSE(wait_any({&never, &op}, 0s));
  receive().respond();
  pollfd watched{queue.descriptor(), POLLIN, 0};
  ASSERT_EQ(poll(&watched, 1, 60'000), 1);
  EXPECT_EQ(queue.poll(room, 0s).size(), 1U);
  EXPECT_EQ(room[0].tag, 9U);
  op.report_to(queue, 10);
  EXPECT_EQ(queue.poll(room).front().tag, 10U);
  EXPECT_EQ(wait_any({&never, &op}), 1U);
  EXPECT_TRUE(op.done() && !never.done());
}

TEST_F(CppJob, Reductions) {
  both([](Worker& worker, int rank) {
    std::vector<float> x = {1.0F + static_cast<float>(rank), 4};
    std::vector<float> y(2);
    worker.allreduce(x, y, {.op = Reduction::product, .prescale = 2, .postscale = 3});
    EXPECT_EQ(longs(y), (Longs{24, 192}));
    worker.reduce(x, y, 1, {.op = Reduction::min});
    EXPECT_EQ(y[0], rank == 1 ? 1 : 24);
    worker.reduce_scatter(x, std::span(y).first(1));
    EXPECT_EQ(y[0], rank == 0 ? 3 : 8);
    worker.allreduce(x, {.schedule = Schedule::ring});
    EXPECT_EQ(longs(x), (Longs{3, 8}));
    EXPECT_FAILS(InvalidArgument, "needs an output", worker.reduce(x, {}, rank));
    EXPECT_FAILS(InvalidArgument, "ring",
                 worker.allreduce(x, {Reduction::sum, Schedule::ring, Compression::bfloat16}));
  });
}

TEST_F(CppJob, OtherCollectives) {
  both([](Worker& worker, int rank) {
    const Ints x(static_cast<std::size_t>(rank) + 1, rank + 5);
    const Group reversed = worker.group({1, 0}, "reversed");
    const Gathered all = worker.allgather(x, {}, {.group = &reversed});
    EXPECT_EQ(longs(all.tensor().values<int>()), (Longs{6, 6, 5}));
    EXPECT_EQ(longs(all.rows()), (Longs{2, 1}));

    Ints y(3);
    const Gathered at_root = worker.gather(x, y, 0);
    EXPECT_FAILS(InvalidArgument, "output of its own", at_root.tensor());
    worker.broadcast(y, 0);
    EXPECT_EQ(y, (Ints{5, 6, 6}));
    Ints piece(x.size());
    worker.scatter(y, piece, 0);
    EXPECT_EQ(piece, x);
    const Gathered swapped = worker.alltoall(y, {}, {1, 2});
    EXPECT_EQ(longs(swapped.tensor().values<int>()), rank == 0 ? Longs(2, 5) : Longs(4, 6));

    if (rank == 1) {
      worker.send(x, 0, {.tag = 3});
    } else {
      EXPECT_EQ(worker.recv(y, 1, {.tag = 3, .allow_short = true}).rows, 2);
    }
    worker.barrier();
    EXPECT_EQ(worker.join(), 1);
    EXPECT_EQ(worker.regroup(2).ranks, (std::vector{0, 1}));
  });
}

TEST_F(CppJob, AServerDrainsAndItsWorkersSeeItGo) {
  const Ints known = w0.server_ranks();
  EXPECT_EQ(known, Ints{0});
  EXPECT_TRUE(w0.server_incarnation(0));
  auto change = w0.watch_servers_async(known, {.timeout = 60s});
  auto reply = w1.push_pull_async({.meta = "last"});
  Request request = receive();
  server.drain();
  EXPECT_EQ(change.get(), Ints{});
  EXPECT_EQ(w1.watch_servers(known, {.timeout = 60s}), Ints{});
  EXPECT_FALSE(w0.server_incarnation(0));
  request.respond({}, "answered");
  EXPECT_EQ(reply.get().meta, "answered");
  EXPECT_FALSE(server.receive({.timeout = 60s}));
}

TEST_F(CppJob, TablesLearnAndAreRestored) {
  TableOptions declaration(PUSHMESH_UPDATE_SGD, 1);
  declaration.learning_rate = 2;
  Table table(w0, "bias", declaration);
  const Longs keys = {7, -1};
  std::vector<float> rows = {10, 20};
  table.assign(keys, rows);
  save_tables(w0, "start");
  table.push(keys, rows);
  table.set_learning_rate(1);
  table.push_pull(keys, rows, keys, rows);
  EXPECT_EQ(longs(rows), (Longs{-20, -40}));
  const TableStats stats = table.stats();
  EXPECT_TRUE(stats.rows == 2 && stats.step == 2 && stats.server_rows.at(0) == 2);
  EXPECT_EQ(stats.copies, 1U);
  EXPECT_TRUE(server.summation_ns() > 0 && server.straggler_ns() == 0);

  restore_tables(w1, "start");
  Table reader(w1, "bias");
  reader.leave();
  reader.pull(keys, rows);
  EXPECT_EQ(longs(rows), (Longs{10, 20}));
  EXPECT_EQ(reader.declaration().learning_rate, 2);
  EXPECT_FAILS(Mismatch, "width", Table(w1, "bias", TableOptions(PUSHMESH_UPDATE_SGD, 3)));

  declaration.width = 2;
  declaration.flags = PUSHMESH_TABLE_DENSE;
  Table(w0, "dense", declaration).push_pull(std::nullopt, rows, std::nullopt, rows);
  EXPECT_EQ(longs(rows), (Longs{-20, -40}));
}

TEST_F(CppJob, ARestoreFillsInWhatADeclarationOmits) {
  TableOptions saved(PUSHMESH_UPDATE_SGD, 1);
  saved.weight_decay = 0.5;
  saved.flags = PUSHMESH_TABLE_MAXIMIZE;
  for (const char* name : {"omits", "states"}) {
    const Table table(w0, name, saved);
  }
  Table old(w0, "omits");
  old.set_learning_rate(3);
  save_tables(w0, "start");
  drop_table(w0, "omits");
  drop_table_async(w0, "states").get();
  EXPECT_FAILS(InvalidArgument, "dropped", old.stats());

  TableOptions plain(PUSHMESH_UPDATE_SGD, 1);
  const Table omits(w1, "omits", plain);
  const Table states(w1, "states",
                     plain.state(PUSHMESH_FIELD_WEIGHT_DECAY).state(PUSHMESH_TABLE_MAXIMIZE));
  EXPECT_EQ(omits.learning_rate(), 1e-3);
  restore_tables(w1, "start");
  EXPECT_EQ(omits.learning_rate(), 3);
  EXPECT_TRUE(omits.declaration().weight_decay == 0.5 && omits.declaration().flags == saved.flags);
  EXPECT_TRUE(states.declaration().weight_decay == 0 && states.declaration().flags == 0);
}

TEST_F(CppJob, AStreamOrdersFlagsAndOperations) {
  if (system_report().find(R"("built":true)") == std::string::npos) {
    GTEST_SKIP() << "the library was built without CUDA";
  }
  const Buffer x = w0.alloc<int>({2}, cuda(0));
  const Buffer numbers = w0.alloc<std::int64_t>({2}, pinned);
  const std::span<std::int64_t> seen = numbers.tensor().values<std::int64_t>();
  std::int64_t* sequence = map_pinned(seen.data(), 0);
  const Stream stream(nullptr, 0);

  std::optional<Hold> hold = stream.hold();
  stream.increment(sequence);
  stream.write_flag(sequence + 1, sequence);
  stream.wait_flag(sequence + 1, sequence, 60s);
  const auto next_address = [&] {
    const Buffer buffer = w0.alloc<int>({2}, cuda(0));
    stream.record_use(buffer.data());
    return buffer.data();
  };
  const void* in_use = next_address();
  EXPECT_NE(next_address(), in_use);
  auto op = w0.push_pull_async({.push = {x}}, {.stream = stream, .hold_stream = true});
  op.hold_stream(stream);
  EXPECT_FAILS(Timeout, "", server.receive({.timeout = 20ms}));
  EXPECT_EQ(longs(seen), (Longs{0, 0}));

  hold.reset();
  receive().respond();
  EXPECT_EQ(op.get().paths, PUSHMESH_PATH_STAGED);
  EXPECT_EQ(op.paths(), PUSHMESH_PATH_STAGED);
  EXPECT_EQ(longs(seen), (Longs{1, 1}));
}

/// Calls a function of the CUDA driver, whose header this test does without.
template <typename... Arguments>
void driver(const char* name, Arguments... arguments) {
  ASSERT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))(arguments...), 0)
      << name;
}

TEST_F(CppJob, EachReplayOfAGraphRunsAPreparedExchange) {
  if (system_report().find(R"("built":true)") == std::string::npos) {
    GTEST_SKIP() << "the library was built without CUDA";
  }
  const Buffer x = w0.alloc<int>({2}, cuda(0));
  void* context = nullptr;
  void* handle = nullptr;
  void* graph = nullptr;
  void* executable = nullptr;
  driver("cuDevicePrimaryCtxRetain", &context, 0);
  driver("cuCtxPushCurrent_v2", context);
  driver("cuStreamCreateWithPriority", &handle, 1U, 0);
  const Stream stream(handle, 0);
  Ints y(1);
  auto op =
      w0.prepare_push_pull({.push = {x}, .pull = {y}}, {.stream = stream, .hold_stream = true});
  driver("cuStreamBeginCapture_v2", handle, 0);
  EXPECT_TRUE(stream.is_capturing());
  op.start();
  driver("cuStreamEndCapture", handle, &graph);
  EXPECT_FALSE(stream.is_capturing());
  driver("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);

  driver("cuGraphLaunch", executable, handle);
  driver("cuGraphLaunch", executable, handle);
  receive().fail("no model");
  Request second = receive();
  EXPECT_FALSE(op.wait_for(1ms));
  const Ints answer = {7};
  second.respond({answer});
  driver("cuStreamSynchronize", handle);
  EXPECT_EQ(y, answer);
  EXPECT_FAILS(RemoteError, "no model", op.wait_for(60s));
  EXPECT_TRUE(op.wait_for(60s));
  driver("cuGraphExecDestroy", executable);
  driver("cuGraphDestroy", graph);
}

}  // namespace
