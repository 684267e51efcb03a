/* The verbs of servers that come and go. */
#include <inttypes.h>

#include "call.h"

static pushmesh_status server_ranks(Call* call, pushmesh_error** error) {
  (void)error;
  const uint64_t capacity = (uint64_t)pushmesh_node_num_servers(target(call)->node);
  int32_t* live = allocate(call, capacity * sizeof *live);
  const uint64_t count = pushmesh_worker_server_ranks(target(call)->handle, live, capacity);
  say(" ranks=");
  for (uint64_t i = 0; i < count; ++i) {
    say("%s%d", i == 0 ? "" : ",", live[i]);
  }
  return PUSHMESH_OK;
}

static pushmesh_status server_incarnation(Call* call, pushmesh_error** error) {
  (void)error;
  const int32_t rank = (int32_t)integer(call, "rank");
  say(" incarnation=%" PRIu64, pushmesh_worker_server_incarnation(target(call)->handle, rank));
  return PUSHMESH_OK;
}

static void report_ranks(Call* call) {
  const pushmesh_result* result = pushmesh_op_result(call->op);
  say_integers("ranks", result->rows, result->row_count);
}

static pushmesh_status watch_servers(Call* call, pushmesh_error** error) {
  pushmesh_op_options options;
  TRY(read_options(call, &options, error));
  uint64_t count = 0;
  const int32_t* known = ranks(call, "known", &count);
  TRY(pushmesh_worker_watch_servers(target(call)->handle, known, count, &options, &call->op,
                                    error));
  return conclude(call, report_ranks, error);
}

static pushmesh_status drain(Call* call, pushmesh_error** error) {
  return pushmesh_server_drain(target(call)->handle, error);
}

const Verb pool_verbs[] = {{"server_ranks", server_ranks},
                           {"server_incarnation", server_incarnation},
                           {"watch_servers", watch_servers},
                           {"drain", drain},
                           {NULL}};
