/* Round trips of 8 bytes over shared memory, for callgrind to count the library's instructions.
 * One thread plays both ends, so that neither spins. Two exchanges are in flight by turns, which
 * lets the server answer one and receive the other in one call.
 *
 *     valgrind --tool=callgrind --toggle-collect=worker_turn instructions prepared|ordinary ROUNDS
 *
 * server_turn counts the other end. The counts include about 35 instructions of this program's.
 */
#include "check.h"

typedef struct {
  pushmesh_worker* worker;
  pushmesh_server* server;
  pushmesh_exchange exchange;
  pushmesh_tensor answer;
  pushmesh_request* request;
  int prepared;
} Ends;

/* Callgrind is told to count inside these two. */
__attribute__((noinline)) void worker_turn(Ends* ends, pushmesh_op** op) {
  if (*op != NULL) {
    CHECK(pushmesh_op_wait, *op, -1);
  }
  if (ends->prepared) {
    CHECK(pushmesh_op_start, *op, NULL, 0);
  } else {
    pushmesh_op_release(*op);
    CHECK(pushmesh_worker_push_pull, ends->worker, &ends->exchange, 1, NULL, op);
  }
}

__attribute__((noinline)) void server_turn(Ends* ends) {
  if (ends->prepared) {
    CHECK(pushmesh_server_respond_and_receive, ends->server, &ends->request, &ends->answer, 1, NULL,
          0, NULL, -1, NULL);
    return;
  }
  if (ends->request != NULL) {
    CHECK(pushmesh_request_respond, ends->request, &ends->answer, 1, NULL, 0, NULL, NULL);
    pushmesh_request_release(ends->request);
  }
  CHECK(pushmesh_server_receive, ends->server, NULL, -1, &ends->request);
}

int main(int argc, char** argv) {
  const long rounds = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
  if (rounds <= 0) {
    fputs("usage: instructions prepared|ordinary ROUNDS\n", stderr);
    return EXIT_FAILURE;
  }
  float numbers[3][2] = {{0}};
  const int64_t length = 2;
  const pushmesh_tensor push = float_tensor(numbers[0], 1, &length);
  const pushmesh_tensor pull = float_tensor(numbers[1], 1, &length);
  Ends ends = {.exchange = {.push = &push, .push_count = 1, .pull = &pull, .pull_count = 1},
               .answer = float_tensor(numbers[2], 1, &length),
               .prepared = strcmp(argv[1], "prepared") == 0};

  pushmesh_config* config = NULL;
  pushmesh_scheduler* scheduler = NULL;
  CHECK(pushmesh_config_create, &config);
  CHECK(pushmesh_config_set, config, "workers", "1");
  CHECK(pushmesh_config_set, config, "servers", "1");
  CHECK(pushmesh_config_set, config, "scheduler", "127.0.0.1:0");
  CHECK(pushmesh_scheduler_open, config, &scheduler);
  CHECK(pushmesh_config_set, config, "scheduler", pushmesh_scheduler_address(scheduler));
  CHECK(pushmesh_server_start, config, &ends.server);
  CHECK(pushmesh_worker_open, config, &ends.worker);
  CHECK(pushmesh_node_wait_ready, pushmesh_server_node(ends.server), -1);

  const pushmesh_op_options prepare = {.size = sizeof prepare, .flags = PUSHMESH_OP_PREPARE};
  pushmesh_op* ops[2] = {NULL, NULL};
  for (int index = 0; ends.prepared && index < 2; ++index) {
    CHECK(pushmesh_worker_push_pull, ends.worker, &ends.exchange, 1, &prepare, &ops[index]);
  }
  for (long round = 0; round < rounds; ++round) {
    worker_turn(&ends, &ops[round % 2]);
    server_turn(&ends);
  }
  pushmesh_op_release(ops[0]);
  pushmesh_op_release(ops[1]);
  pushmesh_request_release(ends.request);
  pushmesh_worker_release(ends.worker);
  pushmesh_server_release(ends.server);
  pushmesh_scheduler_release(scheduler);
  pushmesh_config_release(config);
  return EXIT_SUCCESS;
}
