/* Attention/FFN disaggregation: workers run a model's attention, and each server holds a part of
 * every feed-forward layer. A worker keeps several micro-batches in flight, so that it attends to
 * one while the servers work on another. Each exchange is prepared once, and started many times.
 *
 *     pushmesh run -w 2 -s 2 --serve ./attention_ffn -- ./attention_ffn
 */
#include "check.h"
#include "toy_model.h"

enum { WORKERS = 2, SERVERS = 2, MICRO_BATCHES = 3, PASSES = 50 };
enum { EXCHANGES = PASSES * LAYERS * MICRO_BATCHES };

static const int64_t shape[] = {TOKENS, HIDDEN};

static void require_layout(const pushmesh_node* node) {
  if (pushmesh_node_num_workers(node) != WORKERS || pushmesh_node_num_servers(node) != SERVERS) {
    fprintf(stderr, "start me with: pushmesh run -w %d -s %d --serve PROGRAM -- PROGRAM\n", WORKERS,
            SERVERS);
    exit(EXIT_FAILURE);
  }
}

static int serve(void) {
  pushmesh_server* server = NULL;
  CHECK(pushmesh_server_open, NULL, &server);
  require_layout(pushmesh_server_node(server));
  const int rank = pushmesh_node_rank(pushmesh_server_node(server));

  activations output;
  const pushmesh_tensor reply = float_tensor(output.token[0], 2, shape);
  pushmesh_request* request = NULL; /* So the first call only receives. */
  int served = 0;
  for (;; ++served) {
    pushmesh_error* error = NULL;
    const pushmesh_status status = pushmesh_server_respond_and_receive(
        server, &request, &reply, 1, NULL, 0, NULL, -1, NULL, &error);
    if (!still_serving(status, error)) {
      break;
    }
    const pushmesh_request_info* info = pushmesh_request_describe(request);
    feed_forward((int)info->tag, rank, SERVERS, info->push[0].data, &output);
  }
  pushmesh_server_release(server);
  printf("served %d requests\n", served);
  return EXIT_SUCCESS;
}

/* One micro-batch's trip through one feed-forward layer. */
typedef struct {
  int layer;
  activations input;
  activations parts[SERVERS];
} trip;

/* A micro-batch has one set of buffers, and an exchange for each layer, which its tag names. */
typedef struct {
  trip current;
  pushmesh_op* exchanges[LAYERS];
} micro_batch;

static micro_batch batches[MICRO_BATCHES];
static trip trips[EXCHANGES]; /* Copies, to be checked at the end. */
static double round_trip_us[EXCHANGES];
static double transfer_us[EXCHANGES];

static void prepare(pushmesh_worker* worker, micro_batch* batch) {
  const pushmesh_tensor push = float_tensor(batch->current.input.token[0], 2, shape);
  pushmesh_tensor pulls[SERVERS];
  pushmesh_exchange exchanges[SERVERS];
  for (int server = 0; server < SERVERS; ++server) {
    pulls[server] = float_tensor(batch->current.parts[server].token[0], 2, shape);
    exchanges[server] = (pushmesh_exchange){
        .server = server, .push = &push, .push_count = 1, .pull = &pulls[server], .pull_count = 1};
  }
  for (uint64_t layer = 0; layer < LAYERS; ++layer) {
    const pushmesh_op_options options = {
        .size = sizeof options, .flags = PUSHMESH_OP_PREPARE, .tag = layer};
    CHECK(pushmesh_worker_push_pull, worker, exchanges, SERVERS, &options,
          &batch->exchanges[layer]);
  }
}

static void finish(int index) {
  const micro_batch* batch = &batches[index % MICRO_BATCHES];
  pushmesh_op* op = batch->exchanges[batch->current.layer];
  CHECK(pushmesh_op_wait, op, -1);
  trips[index] = batch->current;
  const uint64_t* at = pushmesh_op_reply(op, 0)->trace;
  const uint64_t away = at[PUSHMESH_TRACE_RESPONSE_RECEIVED] - at[PUSHMESH_TRACE_REQUEST_START];
  const uint64_t at_server =
      at[PUSHMESH_TRACE_RESPONSE_START] - at[PUSHMESH_TRACE_REQUEST_RECEIVED];
  round_trip_us[index] =
      (double)(at[PUSHMESH_TRACE_RESPONSE_DISPATCHED] - at[PUSHMESH_TRACE_REQUEST_START]) / 1e3;
  transfer_us[index] = (double)(away - at_server) / 1e3;
}

/* Adds the servers' parts of the layer's output to `sum`. */
static void add_parts(const trip* done, activations* sum) {
  for (int server = 0; server < SERVERS; ++server) {
    for (int token = 0; token < TOKENS; ++token) {
      add_scaled(sum->token[token], 1, done->parts[server].token[token]);
    }
  }
}

static int equals_undivided_layer(const trip* done) {
  activations got = {{{0}}};
  activations expected;
  add_parts(done, &got);
  feed_forward(done->layer, 0, 1, &done->input, &expected);
  for (int token = 0; token < TOKENS; ++token) {
    add_scaled(got.token[token], -1, expected.token[token]);
    if (!(dot(got.token[token], got.token[token]) < 1e-8F)) { /* Also true of NaN. */
      return 0;
    }
  }
  return 1;
}

static int compare(const void* left, const void* right) {
  const double difference = *(const double*)left - *(const double*)right;
  return (difference > 0) - (difference < 0);
}

static void print_latency(const char* what, double* samples) {
  qsort(samples, EXCHANGES, sizeof *samples, compare);
  printf("%-40s p50 %7.1f us, p99 %7.1f us\n", what, samples[EXCHANGES / 2],
         samples[EXCHANGES * 99 / 100]);
}

static int work(void) {
  pushmesh_worker* worker = NULL;
  CHECK(pushmesh_worker_open, NULL, &worker);
  pushmesh_node* node = pushmesh_worker_node(worker);
  require_layout(node);
  pushmesh_node_set_tracing(node, 1);
  const char* transport = pushmesh_node_transport(node, PUSHMESH_ROLE_SERVER, 0);
  uint32_t seed = 100 + (uint32_t)pushmesh_node_rank(node);
  for (int index = 0; index < MICRO_BATCHES; ++index) {
    prepare(worker, &batches[index]);
  }

  for (int index = 0; index < EXCHANGES; ++index) {
    const int previous = index - MICRO_BATCHES; /* The same micro-batch, one layer earlier. */
    if (previous >= 0) {
      finish(previous);
    }
    activations state;
    micro_batch* batch = &batches[index % MICRO_BATCHES];
    batch->current.layer = index / MICRO_BATCHES % LAYERS;
    if (batch->current.layer == 0) {
      for (int token = 0; token < TOKENS; ++token) {
        fill_row(state.token[token], 1, &seed);
      }
    } else {
      state = trips[previous].input;
      add_parts(&trips[previous], &state);
    }
    attend(&state, &batch->current.input);
    CHECK(pushmesh_op_start, batch->exchanges[batch->current.layer], NULL, 0);
  }
  for (int index = EXCHANGES - MICRO_BATCHES; index < EXCHANGES; ++index) {
    finish(index);
  }
  for (int index = 0; index < MICRO_BATCHES * LAYERS; ++index) {
    pushmesh_op_release(batches[index / LAYERS].exchanges[index % LAYERS]);
  }
  pushmesh_worker_release(worker);

  int correct = 0;
  for (int index = 0; index < EXCHANGES; ++index) {
    correct += equals_undivided_layer(&trips[index]);
  }
  printf("%d of %d results equal the undivided layer's (over %s, %d micro-batches in flight)\n",
         correct, EXCHANGES, transport, MICRO_BATCHES);
  print_latency("round trip, with queueing and the FFN:", round_trip_us);
  print_latency("of which on the way there and back:", transfer_us);
  return correct == EXCHANGES ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(void) {
  make_weights();
  return started_as_server() ? serve() : work();
}
