// What op.h promises of prepared operations, and server.h of answering and receiving in one call.
#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "capi/job.h"

namespace capi_test {
namespace {

using testing::Each;
using testing::ElementsAre;
using Rows = std::vector<std::int64_t>;
using OwnedOp = std::unique_ptr<pushmesh_op, decltype(&pushmesh_op_release)>;

/// Too many numbers to ride with a request or its answer.
constexpr std::int64_t many_numbers = 1 << 20;

constexpr pushmesh_op_options preparing(std::uint32_t flags = 0) {
  return {.size = sizeof(pushmesh_op_options), .flags = PUSHMESH_OP_PREPARE | flags};
}

/// Calls a function whose last arguments are `options`, `op` and `error`.
OwnedOp op_of(const pushmesh_op_options& options, auto function, auto... arguments) {
  pushmesh_op* op = nullptr;
  EXPECT_THAT(call(function, arguments..., &options, &op), Succeeds());
  return {op, pushmesh_op_release};
}

OwnedOp exchange_op(Job& job, const pushmesh_exchange& exchange,
                    const pushmesh_op_options& options = preparing()) {
  return {job.submit(exchange, &options), pushmesh_op_release};
}

OwnedOp ordinary_op(Job& job, const pushmesh_exchange& exchange) {
  return {job.submit(exchange), pushmesh_op_release};
}

Outcome start(const OwnedOp& op, const Rows& rows = {}) {
  return call(pushmesh_op_start, op.get(), rows.data(), rows.size());
}

Outcome run(const OwnedOp& op, const Rows& rows = {}, double timeout = patience) {
  return call(pushmesh_op_start_and_wait, op.get(), rows.data(), rows.size(), timeout);
}

Outcome await(const OwnedOp& op) { return call(pushmesh_op_wait, op.get(), patience); }

Rows rows_of(const OwnedOp& op) {
  if (const pushmesh_reply* reply = pushmesh_op_reply(op.get(), 0)) {
    return {reply->rows, reply->rows + reply->pull_count};
  }
  const pushmesh_result* result = pushmesh_op_result(op.get());
  return result != nullptr ? Rows(result->rows, result->rows + result->row_count) : Rows{-1};
}

/// The vector that the library allocated.
std::vector<std::int32_t> result_of(const OwnedOp& op) {
  const pushmesh_tensor& tensor = *pushmesh_op_result(op.get())->tensor;
  const auto* first = static_cast<const std::int32_t*>(tensor.data);
  return {first, first + tensor.shape[0]};
}

void answer(pushmesh_request* request, const Numbers* numbers = nullptr) {
  EXPECT_THAT(
      call(pushmesh_request_respond, request, numbers != nullptr ? &numbers->tensor : nullptr,
           numbers != nullptr ? 1 : 0, nullptr, 0, nullptr, nullptr),
      Succeeds());
  pushmesh_request_release(request);
}

/// A worker's requests arrive in order, so nothing was sent if a new one is the next.
void expect_nothing_sent(Job& job) {
  constexpr pushmesh_op_options marked = {.size = sizeof(pushmesh_op_options), .tag = 99};
  const OwnedOp marker = exchange_op(job, {}, marked);
  pushmesh_request* request = job.receive();
  EXPECT_EQ(pushmesh_request_describe(request)->tag, marked.tag);
  answer(request);
  EXPECT_THAT(await(marker), Succeeds());
}

auto is_refused(const char* pattern) { return Reports(PUSHMESH_INVALID_ARGUMENT, pattern); }

TEST(Prepared, BeforeItsFirstStartItHasEndedAndSentNothing) {
  Job job(1, 1);
  const Numbers numbers(2);
  const OwnedOp exchange = exchange_op(job, exchange_of(numbers, numbers));
  const OwnedOp gather =
      op_of(preparing(), pushmesh_worker_allgather, job.workers[0], &numbers.tensor, nullptr);
  for (const OwnedOp* op : {&exchange, &gather}) {
    pushmesh_op_cancel(op->get());
    EXPECT_EQ(pushmesh_op_done(op->get()), 1);
    EXPECT_THAT(await(*op), Succeeds());
    EXPECT_EQ(pushmesh_op_reply(op->get(), 0), nullptr);
    EXPECT_EQ(pushmesh_op_result(op->get()), nullptr);
  }
  expect_nothing_sent(job);
}

TEST(Prepared, PreparingChecksTheArgumentsAndIsNotForEveryCall) {
  Job job(1, 1);
  pushmesh_worker* worker = job.workers[0];
  const Numbers numbers(2);
  const pushmesh_op_options options = preparing();
  const pushmesh_exchange good{};
  const pushmesh_exchange bad{.server = 1};
  pushmesh_op* op = nullptr;
  EXPECT_THAT(call(pushmesh_worker_push_pull, worker, &good, 1, &options, nullptr),
              is_refused("op"));
  EXPECT_THAT(call(pushmesh_worker_push_pull, worker, &bad, 1, &options, &op),
              is_refused("server"));
  EXPECT_THAT(call(pushmesh_worker_broadcast, worker, &numbers.tensor, 1, &options, &op),
              is_refused("root"));
  const auto unpreparable = is_refused("prepare|PREPARE");
  EXPECT_THAT(call(pushmesh_worker_join, worker, &options, &op), unpreparable);
  EXPECT_THAT(call(pushmesh_worker_regroup, worker, 0, &options, &op), unpreparable);
  EXPECT_THAT(call(pushmesh_node_barrier, job.worker_node(), PUSHMESH_SCOPE_WORKERS, &options, &op),
              unpreparable);
  EXPECT_THAT(call(pushmesh_worker_drop_table, worker, "table", &options, &op), unpreparable);
  expect_nothing_sent(job);

  const OwnedOp ordinary = ordinary_op(job, good);
  pushmesh_request* request = job.receive();
  EXPECT_THAT(call(pushmesh_request_respond, request, nullptr, 0, nullptr, 0, &options, &op),
              unpreparable);
  EXPECT_EQ(op, nullptr);
  answer(request);
  EXPECT_THAT(await(ordinary), Succeeds());
  EXPECT_THAT(start(ordinary), is_refused("not prepared"));
  EXPECT_THAT(call(pushmesh_op_start, nullptr, nullptr, 0), is_refused("op"));
}

TEST(Prepared, ItKeepsCopiesOfAllButItsTensorsMemory) {
  Job job(1, 1);
  Numbers push(3, 1);
  std::uint64_t key = 7;
  std::string meta = "layer";
  std::string name = "attention";
  pushmesh_op_options options = preparing();
  options.name = name.c_str();
  options.tag = 5;
  const OwnedOp op = exchange_op(job,
                                 {.push = &push.tensor,
                                  .push_keys = &key,
                                  .push_count = 1,
                                  .meta = meta.data(),
                                  .meta_size = meta.size()},
                                 options);
  push.tensor = {};
  push.count = 0;
  key = 0;
  meta[0] = name[0] = '?';
  for (const std::int32_t value : {2, 3}) {
    push.values[2] = value;
    ASSERT_THAT(start(op), Succeeds());
    pushmesh_request* request = job.receive();
    const pushmesh_request_info& info = *pushmesh_request_describe(request);
    EXPECT_TRUE(info.tag == 5 && info.push_keys[0] == 7 && info.push->shape[0] == 3);
    EXPECT_EQ(std::string(static_cast<const char*>(info.meta), info.meta_size), "layer");
    EXPECT_EQ(static_cast<const std::int32_t*>(info.push->data)[2], value);
    pushmesh_request_release(request);
    EXPECT_THAT(await(op), Reports(PUSHMESH_REMOTE_ERROR, "attention"));
    EXPECT_EQ(pushmesh_op_reply(op.get(), 0), nullptr);
  }
}

TEST(Prepared, RowsAreForAllTensorsOrEachAndAScalarHasOne) {
  Job job(1, 1);
  job.echo();
  const Numbers push(4, 1);
  const Numbers scalar(1, 2);
  const Numbers pull(4);
  const Numbers pulled_scalar(1);
  std::array pushes = {push.tensor, scalar.tensor};
  std::array pulls = {pull.tensor, pulled_scalar.tensor};
  pushes[1].ndim = pulls[1].ndim = 0;
  const OwnedOp op = exchange_op(
      job, {.push = pushes.data(), .push_count = 2, .pull = pulls.data(), .pull_count = 2});
  EXPECT_THAT(run(op, {0}), Succeeds());
  EXPECT_THAT(rows_of(op), ElementsAre(0, 1));
  EXPECT_THAT(pulled_scalar.values, ElementsAre(2));
  EXPECT_THAT(run(op, {3, 1, 3, 1}), Succeeds());
  EXPECT_THAT(pull.values, ElementsAre(1, 1, 1, 0));
  EXPECT_THAT(run(op), Succeeds());
  EXPECT_THAT(rows_of(op), ElementsAre(4, 1));
}

// The bindings read the last reply after a refusal.
TEST(Prepared, ARefusedStartSendsNothingAndChangesNothing) {
  Job job(1, 1);
  const Numbers push(4, 1);
  const Numbers pull(4);
  const OwnedOp op = exchange_op(job, exchange_of(push, pull));
  for (int turn = 0; turn < 2; ++turn) {
    ASSERT_THAT(start(op), Succeeds());
    EXPECT_THAT(start(op, {1}), is_refused("started already"));
    EXPECT_THAT(run(op), is_refused("started already"));
    pushmesh_request* request = job.receive();
    EXPECT_EQ(pushmesh_request_describe(request)->push->shape[0], 4);
    answer(request, &push);
    EXPECT_THAT(await(op), Succeeds());
    for (const Rows& rows : {Rows{5}, Rows{-1}, Rows{1, 1, 1}, Rows{2, 5}}) {
      EXPECT_THAT(start(op, rows), is_refused("rows"));
    }
    EXPECT_THAT(call(pushmesh_op_start, op.get(), nullptr, 1), is_refused("rows"));
    EXPECT_THAT(await(op), Succeeds());
    EXPECT_THAT(rows_of(op), ElementsAre(4));
    expect_nothing_sent(job);
  }
}

/// Echoes `size` numbers that lie `stride` apart, three times, with new contents and fewer rows.
void check_echoes(Job& job, std::int64_t size, std::int64_t stride) {
  SCOPED_TRACE(testing::Message() << size << " by " << stride);
  Numbers push(size * stride);
  Numbers pull(size * stride);
  push.count = pull.count = size;
  push.tensor.strides = pull.tensor.strides = &stride;
  const OwnedOp op = exchange_op(job, exchange_of(push, pull));
  for (const std::int64_t rows : {size, size / 3, size - 1}) {
    std::iota(push.values.begin(), push.values.end(), rows);
    std::ranges::fill(pull.values, -1);
    std::vector<std::int32_t> expected = pull.values;
    for (std::int64_t row = 0; row < rows; ++row) {
      expected[row * stride] = push.values[row * stride];
    }
    ASSERT_THAT(run(op, {rows}), Succeeds());
    EXPECT_TRUE(pull.values == expected) << rows;
  }
}

TEST(Prepared, EachStartMovesWhatSmallLargeAndStridedTensorsHoldThen) {
  for (const char* transport : {"shm", "tcp"}) {
    SCOPED_TRACE(transport);
    Job job(1, 1, {{"transport", transport}});
    job.echo();
    check_echoes(job, 6, 1);
    check_echoes(job, 6, 2);
    check_echoes(job, 50'000, 2);
    check_echoes(job, many_numbers, 1);
  }
}

TEST(Prepared, AShortReplyFillsAtMostTheRowsOfItsStart) {
  Job job(1, 1);
  const Numbers one(1, 1);
  const Numbers four(4, 1);
  const Numbers pull(4);
  const OwnedOp op = exchange_op(job, exchange_of(one, pull), preparing(PUSHMESH_OP_ALLOW_SHORT));
  ASSERT_THAT(start(op, {0, 3}), Succeeds());
  answer(job.receive(), &one);
  EXPECT_THAT(await(op), Succeeds());
  EXPECT_THAT(rows_of(op), ElementsAre(1));
  EXPECT_THAT(pull.values, ElementsAre(1, 0, 0, 0));
  ASSERT_THAT(start(op, {0, 3}), Succeeds());
  pushmesh_request* request = job.receive();
  EXPECT_THAT(
      call(pushmesh_request_respond, request, &four.tensor, 1, nullptr, 0, nullptr, nullptr),
      Reports(PUSHMESH_MISMATCH, ""));
  pushmesh_request_release(request);
  EXPECT_THAT(await(op), Reports(PUSHMESH_MISMATCH, ""));
  EXPECT_EQ(pull.values[3], 0);
}

TEST(Prepared, ItsQueueIsToldOfEachStartAndAWatcherOfOne) {
  Job job(1, 1);
  pushmesh_op_options options = preparing();
  options.queue_tag = 8;
  ASSERT_THAT(call(pushmesh_queue_create, job.worker_node(), &options.queue), Succeeds());
  const auto told = [&] {
    std::array<pushmesh_completion, 4> room{};
    std::uint64_t count = 0;
    EXPECT_THAT(call(pushmesh_queue_poll, options.queue, 0, room.data(), room.size(), &count),
                Succeeds());
    std::map<std::uint64_t, pushmesh_status> statuses;
    for (std::uint64_t index = 0; index < count; ++index) {
      EXPECT_TRUE(statuses.emplace(room[index].tag, room[index].status).second);
    }
    return statuses;
  };
  const OwnedOp op = exchange_op(job, {}, options);
  EXPECT_THAT(told(), ElementsAre());
  ASSERT_THAT(start(op), Succeeds());
  EXPECT_THAT(call(pushmesh_queue_watch, options.queue, op.get(), 9), Succeeds());
  answer(job.receive());
  EXPECT_THAT(await(op), Succeeds());
  EXPECT_THAT(told(), ElementsAre(std::pair(8, PUSHMESH_OK), std::pair(9, PUSHMESH_OK)));
  ASSERT_THAT(start(op), Succeeds());
  pushmesh_op_cancel(op.get());
  EXPECT_THAT(told(), ElementsAre(std::pair(8, PUSHMESH_CANCELLED)));
  pushmesh_queue_release(options.queue);
}

TEST(Prepared, AWaitThatTimesOutLeavesItPendingAndItsOwnTimeOutEndsEachStart) {
  Job job(1, 1);
  const OwnedOp patient = exchange_op(job, {});
  EXPECT_THAT(run(patient, {}, 0), Reports(PUSHMESH_TIMEOUT, "server 0"));
  EXPECT_EQ(pushmesh_op_done(patient.get()), 0);
  answer(job.receive());
  EXPECT_THAT(await(patient), Succeeds());

  pushmesh_op_options options = preparing();
  options.timeout = 0.002;
  const OwnedOp hasty = exchange_op(job, {}, options);
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_THAT(run(hasty), Reports(PUSHMESH_TIMEOUT, ""));
    EXPECT_EQ(pushmesh_op_done(hasty.get()), 1);
  }
}

TEST(Prepared, ALateAnswerReachesNeitherTheNextStartNorReleasedMemory) {
  for (const std::int64_t size : {std::int64_t{2}, many_numbers}) {
    Job job(1, 1);
    const Numbers late(size, 1);
    const Numbers wanted(size, 2);
    const Numbers pull(size);
    OwnedOp op = exchange_op(job, {.pull = &pull.tensor, .pull_count = 1});
    ASSERT_THAT(start(op), Succeeds());
    pushmesh_request* cancelled = job.receive();
    pushmesh_op_cancel(op.get());
    EXPECT_THAT(await(op), Reports(PUSHMESH_CANCELLED, ""));
    ASSERT_THAT(start(op), Succeeds());
    pushmesh_request* current = job.receive();
    answer(cancelled, &late);
    answer(current, &wanted);
    EXPECT_THAT(await(op), Succeeds());
    EXPECT_TRUE(pull.values == wanted.values);

    ASSERT_THAT(start(op), Succeeds());
    pushmesh_request* released = job.receive();
    op.reset();
    answer(released, &late);
    expect_nothing_sent(job);
    EXPECT_TRUE(pull.values == wanted.values);
  }
}

TEST(Prepared, ClosingEndsAStartAndRefusesMoreAndTheOperationOutlivesItsWorker) {
  Job job(2, 1);
  const Numbers numbers(2);
  const std::array ops = {
      exchange_op(job, {}),
      op_of(preparing(), pushmesh_worker_allreduce, job.workers[0], &numbers.tensor, nullptr,
            nullptr),
      op_of(preparing(), pushmesh_worker_recv, job.workers[0], &numbers.tensor, 1)};
  for (const OwnedOp& op : ops) {
    EXPECT_THAT(start(op), Succeeds());
  }
  pushmesh_worker_release(std::exchange(job.workers[0], nullptr));
  for (const OwnedOp& op : ops) {
    EXPECT_THAT(await(op), Reports(PUSHMESH_CLOSED, ""));
    EXPECT_THAT(start(op), Reports(PUSHMESH_CLOSED, ""));
    EXPECT_THAT(run(op), Reports(PUSHMESH_CLOSED, ""));
  }
}

TEST(Prepared, AStartAfterItsServerHasGoneNamesIt) {
  Job job(1, 1);
  const OwnedOp op = exchange_op(job, {});
  pushmesh_server_close(job.servers[0]);
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_THAT(run(op), Reports(PUSHMESH_PEER_LOST, "server 0"));
  }
}

TEST(Prepared, AnAllreduceInPlaceHasOneTensorAndMatchesAnOrdinaryOne) {
  for (const char* transport : {"shm", "tcp"}) {
    Job job(2, 1, {{"transport", transport}});
    Numbers own(many_numbers);
    const OwnedOp op = op_of(preparing(), pushmesh_worker_allreduce, job.workers[0], &own.tensor,
                             &own.tensor, nullptr);
    EXPECT_THAT(start(op, {1, 1}), is_refused("1 tensor"));
    for (const std::int64_t rows : {many_numbers, std::int64_t{3}, many_numbers / 2}) {
      std::ranges::fill(own.values, 1);
      const Numbers other(rows, 2);
      ASSERT_THAT(start(op, {rows}), Succeeds());
      EXPECT_THAT(call(pushmesh_worker_allreduce, job.workers[1], &other.tensor, nullptr, nullptr,
                       nullptr, nullptr),
                  Succeeds());
      EXPECT_THAT(await(op), Succeeds());
      EXPECT_EQ(std::ranges::count(own.values, 3), rows);
      EXPECT_EQ(std::ranges::count(other.values, 3), rows);
    }
  }
}

TEST(Prepared, AnAllgatherWithoutAnOutputAllocatesOneAtEachStart) {
  Job job(2, 0);
  const Numbers ones(2, 1);
  const Numbers twos(3, 2);
  const OwnedOp first =
      op_of(preparing(), pushmesh_worker_allgather, job.workers[0], &ones.tensor, nullptr);
  const OwnedOp second =
      op_of(preparing(), pushmesh_worker_allgather, job.workers[1], &twos.tensor, nullptr);
  for (const std::int64_t rows : {1, 3, 0}) {
    ASSERT_THAT(start(second, {rows}), Succeeds());
    EXPECT_EQ(pushmesh_op_result(second.get()), nullptr);
    ASSERT_THAT(run(first), Succeeds());
    ASSERT_THAT(await(second), Succeeds());
    std::vector<std::int32_t> expected = ones.values;
    expected.resize(2 + rows, 2);
    EXPECT_EQ(result_of(first), expected);
    EXPECT_EQ(result_of(second), expected);
    EXPECT_THAT(rows_of(first), ElementsAre(2, rows));
  }
}

TEST(Prepared, AnAlltoallTakesNewSplitsIfItWasPreparedWithSome) {
  Job job(2, 0);
  const Numbers ones(4, 1);
  const Numbers twos(2, 2);
  const Rows splits = {3, 1};
  const OwnedOp uneven = op_of(preparing(), pushmesh_worker_alltoall, job.workers[0], &ones.tensor,
                               nullptr, splits.data(), splits.size());
  const OwnedOp even = op_of(preparing(), pushmesh_worker_alltoall, job.workers[1], &twos.tensor,
                             nullptr, nullptr, 0);
  EXPECT_THAT(start(even, {2, 2, 0}), is_refused("rows"));
  ASSERT_THAT(start(even), Succeeds());
  ASSERT_THAT(run(uneven, {2, 0, 2}), Succeeds());
  ASSERT_THAT(await(even), Succeeds());
  EXPECT_THAT(result_of(even), ElementsAre(1, 1, 2));

  for (const Rows& rows : {Rows{2}, Rows{4, 1, 1}, Rows{4, -1, 5}, Rows{4, 4}}) {
    EXPECT_THAT(start(uneven, rows), is_refused("split"));
  }
  ASSERT_THAT(await(uneven), Succeeds());
  ASSERT_THAT(rows_of(uneven), ElementsAre(0, 1));
  EXPECT_THAT(result_of(uneven), ElementsAre(2));

  ASSERT_THAT(start(even), Succeeds());
  ASSERT_THAT(run(uneven), Succeeds());
  EXPECT_THAT(result_of(uneven), ElementsAre(1, 1, 1, 2));
  EXPECT_THAT(await(even), Succeeds());
}

TEST(Prepared, ItOutlivesItsGroupAndGoesOnAfterARegroup) {
  Job job(2, 0);
  Numbers numbers(1, 1);
  const Numbers alone(1, 5);
  const std::int32_t self = 0;
  pushmesh_group* group = nullptr;
  ASSERT_THAT(call(pushmesh_group_create, job.workers[0], &self, 1, nullptr, &group), Succeeds());
  pushmesh_op_options options = preparing();
  options.group = group;
  const OwnedOp grouped =
      op_of(options, pushmesh_worker_allgather, job.workers[0], &alone.tensor, nullptr);
  pushmesh_group_release(group);
  ASSERT_THAT(run(grouped), Succeeds());
  EXPECT_THAT(result_of(grouped), ElementsAre(5));

  const OwnedOp all =
      op_of(preparing(), pushmesh_worker_allgather, job.workers[0], &numbers.tensor, nullptr);
  pushmesh_worker_close(job.workers[1]);
  EXPECT_THAT(run(all), Reports(PUSHMESH_PEER_LOST, "worker 1"));
  ASSERT_THAT(call(pushmesh_worker_regroup, job.workers[0], 1, nullptr, nullptr), Succeeds());
  ASSERT_THAT(run(all), Succeeds());
  EXPECT_THAT(result_of(all), ElementsAre(1));
}

class RespondAndReceive : public testing::Test {
 protected:
  ~RespondAndReceive() override { pushmesh_request_release(request); }

  Outcome step(const pushmesh_tensor* tensor, double timeout = patience,
               const pushmesh_receive_options* options = nullptr, pushmesh_op** op = nullptr) {
    return call(pushmesh_server_respond_and_receive, job.servers[0], &request, tensor,
                tensor != nullptr ? 1 : 0, "done", 4, options, timeout, op);
  }

  /// Submits a request for `pull`, and receives it.
  OwnedOp asked_for(const Numbers& pull) {
    OwnedOp op = ordinary_op(job, {.pull = &pull.tensor, .pull_count = 1});
    EXPECT_THAT(step(nullptr), Succeeds());
    return op;
  }

  Job job{1, 2, {{"transport", "tcp"}}};
  pushmesh_request* request = nullptr;
  Numbers sevens{2, 7};
  Numbers pulled{2};
};

TEST_F(RespondAndReceive, ItAnswersAndThenSelectsTheNextRequest) {
  const OwnedOp first = asked_for(pulled);
  const OwnedOp passed_over = ordinary_op(job, {});
  const OwnedOp tagged = exchange_op(job, {}, {.size = sizeof(pushmesh_op_options), .tag = 3});
  const pushmesh_receive_options selection{.size = sizeof selection, .tag = 3, .match_tag = 1};
  ASSERT_THAT(step(&sevens.tensor, patience, &selection), Succeeds());
  EXPECT_EQ(pushmesh_request_describe(request)->tag, 3);
  ASSERT_THAT(await(first), Succeeds());
  EXPECT_THAT(pulled.values, Each(7));
  EXPECT_EQ(pushmesh_op_reply(first.get(), 0)->meta_size, 4);
}

TEST_F(RespondAndReceive, ARefusalLeavesTheRequestWithoutAnAnswer) {
  const OwnedOp op = asked_for(pulled);
  const pushmesh_request* held = request;
  pushmesh_tensor broken = sevens.tensor;
  broken.ndim = -1;
  const pushmesh_receive_options too_many{.size = sizeof too_many, .min_workers = 2};
  const auto on = [&](pushmesh_server* server, pushmesh_request** slot) {
    return call(pushmesh_server_respond_and_receive, server, slot, &sevens.tensor, 1, nullptr, 0,
                nullptr, 0, nullptr);
  };
  EXPECT_THAT(step(&broken), is_refused(""));
  EXPECT_THAT(step(&sevens.tensor, patience, &too_many), is_refused("min_workers"));
  EXPECT_THAT(step(&sevens.tensor, std::numeric_limits<double>::quiet_NaN()), is_refused(""));
  EXPECT_THAT(on(job.servers[1], &request), is_refused("request"));
  EXPECT_THAT(on(nullptr, &request), is_refused("server"));
  EXPECT_THAT(on(job.servers[0], nullptr), is_refused("request"));
  ASSERT_EQ(request, held);
  EXPECT_THAT(
      call(pushmesh_request_respond, request, &sevens.tensor, 1, nullptr, 0, nullptr, nullptr),
      Succeeds());
  EXPECT_THAT(await(op), Succeeds());
  EXPECT_THAT(step(&sevens.tensor), is_refused("answered"));
  EXPECT_EQ(request, held);
}

TEST_F(RespondAndReceive, AClosedServerLeavesTheRequestToo) {
  const OwnedOp op = asked_for(pulled);
  pushmesh_server_close(job.servers[0]);
  EXPECT_THAT(step(&sevens.tensor), Reports(PUSHMESH_CLOSED, ""));
  EXPECT_NE(request, nullptr);
  EXPECT_THAT(await(op), Reports(PUSHMESH_PEER_LOST, "server 0"));
}

TEST_F(RespondAndReceive, AfterOtherErrorsTheRequestIsGone) {
  const OwnedOp misfit = asked_for(pulled);
  EXPECT_THAT(step(nullptr), Reports(PUSHMESH_MISMATCH, ""));
  ASSERT_EQ(request, nullptr);
  EXPECT_THAT(await(misfit), Reports(PUSHMESH_MISMATCH, ""));

  const OwnedOp answered = asked_for(pulled);
  EXPECT_THAT(step(&sevens.tensor, 0), Reports(PUSHMESH_TIMEOUT, "no request"));
  ASSERT_EQ(request, nullptr);
  EXPECT_THAT(await(answered), Succeeds());

  const OwnedOp last = asked_for(pulled);
  const std::jthread leaving([&] {
    EXPECT_THAT(await(last), Succeeds());
    pushmesh_worker_close(job.workers[0]);
  });
  EXPECT_THAT(step(&sevens.tensor), Reports(PUSHMESH_FINISHED, ""));
  EXPECT_EQ(request, nullptr);
}

TEST_F(RespondAndReceive, OnlyAnAnswerThatCannotEndAtOnceIsHandedOut) {
  const Numbers push(4 * many_numbers, 3);
  const Numbers pull(4 * many_numbers);
  const OwnedOp small = asked_for(pulled);
  const OwnedOp large = ordinary_op(job, exchange_of(push, pull));
  const OwnedOp next = ordinary_op(job, {});
  pushmesh_op* handed = small.get();
  ASSERT_THAT(step(&sevens.tensor, patience, nullptr, &handed), Succeeds());
  EXPECT_EQ(handed, nullptr);

  // More than a socket holds, from the request's own memory.
  ASSERT_THAT(step(pushmesh_request_describe(request)->push, patience, nullptr, &handed),
              Succeeds());
  ASSERT_NE(handed, nullptr);
  EXPECT_EQ(request, nullptr);
  EXPECT_THAT(await({handed, pushmesh_op_release}), Succeeds());
  EXPECT_THAT(await(large), Succeeds());
  EXPECT_TRUE(pull.values == push.values);
  answer(job.receive());
  EXPECT_THAT(await(next), Succeeds());
}

}  // namespace
}  // namespace capi_test
