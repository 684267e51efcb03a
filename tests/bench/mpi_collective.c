/* A collective of float32 by MPI, timed and checked as `pushmesh bench` does.
 *
 *     mpirun -np N mpi_collective NAME BYTES SECONDS [CORE_OF_EACH_RANK...]
 */
#include <errno.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/pattern.h"
#include "timing.h"

static const uint64_t period = ADDEND_PERIOD * sizeof(float);

/* Two periods, so that one can start at any element. */
static float own[2 * ADDEND_PERIOD];
static float sums[2 * ADDEND_PERIOD];

typedef enum { ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, COLLECTIVES } kind;
static const char* const names[COLLECTIVES] = {"allreduce", "broadcast", "allgather",
                                               "reduce_scatter", "alltoall"};

static kind collective;
static int rank;
static int workers;
static uint8_t* input;
static uint8_t* output; /* For allreduce and broadcast, the input. */
static uint64_t size;
static uint64_t piece;
static uint64_t shift;

/* A period of this round's sums, from the one at byte `start` on. */
static const uint8_t* sums_from(uint64_t start) {
  return (const uint8_t*)&sums[(shift + (start / sizeof(float))) % ADDEND_PERIOD];
}

static void fill(void) {
  shift = (shift + 1) % ADDEND_PERIOD;
  const uint64_t bytes = collective == ALLGATHER ? piece : size;
  const int adds = collective == ALLREDUCE || collective == REDUCE_SCATTER;
  pattern_repeat(input, bytes, adds ? (const uint8_t*)&own[shift] : sums_from(rank * bytes),
                 period);
}

static void perform(void) {
  const int count = (int)(size / sizeof(float));
  const int share = count / workers;
  switch (collective) {
    case BROADCAST:
      MPI_Bcast(input, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
      break;
    case ALLGATHER:
      MPI_Allgather(input, share, MPI_FLOAT, output, share, MPI_FLOAT, MPI_COMM_WORLD);
      break;
    case REDUCE_SCATTER:
      MPI_Reduce_scatter_block(input, output, share, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      break;
    case ALLTOALL:
      MPI_Alltoall(input, share, MPI_FLOAT, output, share, MPI_FLOAT, MPI_COMM_WORLD);
      break;
    default:
      MPI_Allreduce(MPI_IN_PLACE, input, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}

static void expect(const uint8_t* data, uint64_t bytes, uint64_t start) {
  if (pattern_compare(data, bytes, sums_from(start), period) != bytes) {
    fputs("wrong result\n", stderr);
    exit(EXIT_FAILURE);
  }
}

static void check(void) {
  if (collective == ALLTOALL) {
    for (int sender = 0; sender < workers; ++sender) {
      expect(output + (sender * piece), piece, (sender * size) + (rank * piece));
    }
  } else if (collective == REDUCE_SCATTER) {
    expect(output, piece, rank * piece);
  } else {
    expect(output, size, 0);
  }
}

static void take_largest(int64_t* values, uint64_t count) {
  MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
}

static void line_up(void) {
  int64_t nothing = 0;
  take_largest(&nothing, 1);
}

static double run_pass(uint64_t rounds, int64_t* times) {
  const int64_t began = peer_now_ns();
  for (uint64_t round = 0; round < rounds; ++round) {
    fill();
    line_up();
    const int64_t start = peer_now_ns();
    perform();
    times[round] = peer_now_ns() - start;
    line_up();
    check();
  }
  int64_t took = peer_now_ns() - began;
  take_largest(&took, 1);
  take_largest(times, rounds);
  return (double)took / 1e9;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &workers);
  while (argc > 1 && collective < COLLECTIVES && strcmp(argv[1], names[collective]) != 0) {
    ++collective;
  }
  if (collective == COLLECTIVES || (argc != 4 && argc != 4 + workers)) {
    errno = EINVAL;
    peer_fail("usage: NAME BYTES SECONDS [CORE_OF_EACH_RANK...]");
  }
  if (argc > 4) {
    peer_pin(argv[4 + rank]);
  }
  const int in_place = collective == ALLREDUCE || collective == BROADCAST;
  const uint64_t unit = sizeof(float) * (in_place ? 1 : workers);
  size = (uint64_t)peer_number(argv[2], (double)unit, INT32_MAX) / unit * unit;
  piece = size / workers;
  input = peer_allocate(in_place ? size : 2 * size);
  output = in_place ? input : input + size;
  for (int index = 0; index < 2 * ADDEND_PERIOD; ++index) {
    own[index] = (float)pattern_addend(index, rank, workers);
    sums[index] = (float)pattern_sum(index, workers);
  }
  peer_measure(rank == 0 ? "mpi" : NULL, argv[3], run_pass);
  free(input);
  MPI_Finalize();
  return 0;
}
