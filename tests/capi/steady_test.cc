// Back-to-back blocking calls and prepared starts allocate nothing.
#include <algorithm>

#include "capi/allocator.h"
#include "capi/job.h"

namespace capi_test {
namespace {

/// A node's housekeeping, a few times a second, may allocate; a call that did would do so each
/// time.
constexpr int rounds = 1000;
constexpr std::uint64_t housekeeping = rounds / 10;

/// Returns this thread's allocations in a first round, and in all that follow it.
std::pair<std::uint64_t, std::uint64_t> count_in(const auto& round) {
  const std::uint64_t start = allocations;
  round();
  const std::uint64_t warm = allocations;
  for (int index = 0; index < rounds; ++index) {
    round();
  }
  return {warm - start, allocations - warm};
}

void check_steady(const char* transport, std::int64_t size) {
  Job job(1, 1, {{"transport", transport}});
  const Numbers push(size, 1);
  const Numbers pull(size);
  const std::jthread server([&] {
    const auto [first, later] = count_in([&] {
      pushmesh_request* request = job.receive();
      pushmesh_request_respond(request, &push.tensor, 1, nullptr, 0, nullptr, nullptr, nullptr);
      pushmesh_request_release(request);
    });
    EXPECT_LT(later, housekeeping) << transport << " " << size;
  });
  const pushmesh_exchange exchange = exchange_of(push, pull);
  const auto [first, later] = count_in([&] {
    ASSERT_EQ(pushmesh_worker_push_pull(job.workers[0], &exchange, 1, nullptr, nullptr, nullptr),
              PUSHMESH_OK);
  });
  EXPECT_GT(first, 0) << "the library's allocations are not being counted";
  EXPECT_LT(later, housekeeping) << transport << " " << size;
}

/// Counts in an exchange and in an allreduce of up to 4 KiB, whose rows change at every start.
void check_prepared(const char* transport, std::int64_t size) {
  const Numbers push(size, 1);
  const Numbers pull(size);
  Job job(2, 1, {{"transport", transport}});
  const pushmesh_op_options options = {.size = sizeof options, .flags = PUSHMESH_OP_PREPARE};
  const auto repeat = [&](const char* what, pushmesh_op* op, std::int64_t most) {
    std::int64_t rows = most;
    const auto round = [&] {
      ASSERT_EQ(pushmesh_op_start_and_wait(op, &rows, 1, patience, nullptr), PUSHMESH_OK);
      rows = rows == most ? most - 1 : most;
    };
    EXPECT_LT(count_in(round).second, housekeeping) << what << " " << transport << " " << size;
    pushmesh_op_release(op);
  };
  const auto sum = [&](int rank) {
    const Numbers zeros(std::min<std::int64_t>(size, 1024));
    pushmesh_op* op = nullptr;
    ASSERT_THAT(call(pushmesh_worker_allreduce, job.workers[rank], &zeros.tensor, nullptr, nullptr,
                     &options, &op),
                Succeeds());
    repeat("allreduce", op, zeros.count);
  };
  const std::jthread others([&] {
    pushmesh_request* request = nullptr;
    const auto echo = [&] {
      const pushmesh_request_info* info = pushmesh_request_describe(request);
      ASSERT_EQ(pushmesh_server_respond_and_receive(
                    job.servers[0], &request, info != nullptr ? info->push : nullptr, 1, nullptr, 0,
                    nullptr, patience, nullptr, nullptr),
                PUSHMESH_OK);
    };
    EXPECT_LT(count_in(echo).second, housekeeping) << "server " << transport << " " << size;
    EXPECT_THAT(call(pushmesh_request_respond, request, pushmesh_request_describe(request)->push, 1,
                     nullptr, 0, nullptr, nullptr),
                Succeeds());
    pushmesh_request_release(request);
    sum(1);
  });
  repeat("exchange", job.submit(exchange_of(push, pull), &options), size);
  sum(0);
}

TEST(Steady, BlockingCallsAllocateNothing) {
  for (const char* transport : {"shm", "tcp"}) {
    check_steady(transport, 2);
    check_steady(transport, 50'000);
  }
}

TEST(Steady, PreparedStartsAllocateNothing) {
  for (const char* transport : {"shm", "tcp"}) {
    check_prepared(transport, 2);
    check_prepared(transport, 50'000);
  }
}

}  // namespace
}  // namespace capi_test
