/* A worker of a large job. Worker 0 prints the most descriptors that any has after its first small
 * allreduce, and then the bytes that it and the busiest worker put on their TCP sockets for each of
 * some small collectives. With `start` the workers only open, meet at a barrier and close.
 *
 *     pushmesh run -w 128 --transport tcp -- ./many_workers [start]
 */
#include <dirent.h>
#include <inttypes.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "check.h"

enum { SUM_ELEMENTS = 8192 / sizeof(float), PIECE_ELEMENTS = 8 / sizeof(float) };
enum { WARM_UP = 3, CALLS = 10 };

static pushmesh_worker* worker;
static int64_t rank;
static int64_t workers;
static float* input;
static float* output;

typedef struct {
  int64_t descriptors;
  int64_t
      sent; /* All that was written to TCP sockets so far, with heartbeats and the scheduler's. */
} usage;

static usage read_usage(void) {
  DIR* folder = opendir("/proc/self/fd");
  if (folder == NULL) {
    perror("/proc/self/fd");
    exit(EXIT_FAILURE);
  }
  usage found = {0, 0};
  for (const struct dirent* entry = readdir(folder); entry != NULL; entry = readdir(folder)) {
    const int fd = (int)strtol(entry->d_name, NULL, 10);
    if (entry->d_name[0] == '.' || fd == dirfd(folder)) {
      continue;
    }
    ++found.descriptors;
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) {
      found.sent +=
          (int64_t)(info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes);
    }
  }
  closedir(folder);
  return found;
}

static void expect(int64_t index, int64_t value) {
  if (output[index] != (float)value) {
    fprintf(stderr, "element %" PRId64 " is %g, not %" PRId64 "\n", index, output[index], value);
    exit(EXIT_FAILURE);
  }
  output[index] = -1;
}

/* Element i of a worker's input is always i plus its rank. */

static void allreduce(void) {
  const int64_t count = SUM_ELEMENTS;
  const pushmesh_tensor from = float_tensor(input, 1, &count);
  const pushmesh_tensor to = float_tensor(output, 1, &count);
  CHECK(pushmesh_worker_allreduce, worker, &from, &to, NULL, NULL, NULL);
  for (int64_t index = 0; index < count; ++index) {
    expect(index, (workers * index) + (workers * (workers - 1) / 2));
  }
}

static void allgather(void) {
  const int64_t piece = PIECE_ELEMENTS;
  const int64_t count = piece * workers;
  const pushmesh_tensor from = float_tensor(input, 1, &piece);
  const pushmesh_tensor to = float_tensor(output, 1, &count);
  CHECK(pushmesh_worker_allgather, worker, &from, &to, NULL, NULL);
  for (int64_t index = 0; index < count; ++index) {
    expect(index, (index % piece) + (index / piece));
  }
}

static void alltoall(void) {
  const int64_t piece = PIECE_ELEMENTS;
  const int64_t count = piece * workers;
  const pushmesh_tensor from = float_tensor(input, 1, &count);
  const pushmesh_tensor to = float_tensor(output, 1, &count);
  CHECK(pushmesh_worker_alltoall, worker, &from, &to, NULL, 0, NULL, NULL);
  for (int64_t index = 0; index < count; ++index) {
    expect(index, (rank * piece) + (index % piece) + (index / piece));
  }
}

static void report(const char* kind, int64_t own) {
  int64_t most = own;
  const pushmesh_tensor tensor = {
      .data = &most, .device = {PUSHMESH_DEVICE_CPU, 0}, .dtype = {PUSHMESH_DTYPE_INT, 64, 1}};
  const pushmesh_reduce_options largest = {.size = sizeof largest,
                                           .reduction = PUSHMESH_REDUCE_MAX};
  CHECK(pushmesh_worker_allreduce, worker, &tensor, NULL, &largest, NULL, NULL);
  if (rank == 0) {
    printf("{\"kind\":\"%s\",\"worker_0\":%" PRId64 ",\"most\":%" PRId64 "}\n", kind, own, most);
  }
}

static void measure(const char* kind, void (*collective)(void)) {
  for (int call = 0; call < WARM_UP; ++call) {
    collective();
  }
  const int64_t before = read_usage().sent;
  for (int call = 0; call < CALLS; ++call) {
    collective();
  }
  report(kind, (read_usage().sent - before) / CALLS);
}

static void measure_all(void) {
  const int64_t count = SUM_ELEMENTS + (PIECE_ELEMENTS * workers);
  input = calloc(2 * (size_t)count, sizeof *input);
  if (input == NULL) {
    perror("allocate");
    exit(EXIT_FAILURE);
  }
  output = input + count;
  for (int64_t index = 0; index < count; ++index) {
    input[index] = (float)(index + rank);
  }
  allreduce();
  report("descriptors", read_usage().descriptors);
  measure("allreduce", allreduce);
  measure("allgather", allgather);
  measure("alltoall", alltoall);
  free(input);
}

int main(int argc, char** argv) {
  if (argc > 2 || (argc == 2 && strcmp(argv[1], "start") != 0)) {
    fputs("usage: many_workers [start]\n", stderr);
    return EXIT_FAILURE;
  }
  CHECK(pushmesh_worker_open, NULL, &worker);
  pushmesh_node* node = pushmesh_worker_node(worker);
  rank = pushmesh_node_rank(node);
  workers = pushmesh_node_num_workers(node);
  if (argc == 1) {
    measure_all();
  } else {
    CHECK(pushmesh_node_barrier, node, PUSHMESH_SCOPE_ALL, NULL, NULL);
  }
  pushmesh_worker_release(worker);
  return EXIT_SUCCESS;
}
