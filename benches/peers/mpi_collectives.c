/* Collectives under MPI, timed as method.h says.
 * Usage: mpi_collectives BATCH_MS [COLLECTIVE BYTES]... */
#include <limits.h>
#include <mpi.h>

#include "method.h"

static void run(const struct call *c) {
  if (c->count > INT_MAX) fail("too many elements for MPI");
  int count = c->count, block = c->block;
  float *in = c->in, *out = c->out;
  MPI_Datatype f32 = MPI_FLOAT;
  MPI_Comm world = MPI_COMM_WORLD;
  switch (c->collective) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, out, count, f32, MPI_SUM, world); break;
    case BARRIER: MPI_Barrier(world); break;
    case BROADCAST: MPI_Bcast(out, count, f32, 0, world); break;
    case REDUCE: MPI_Reduce(in, out, count, f32, MPI_SUM, 0, world); break;
    case ALL_GATHER: MPI_Allgather(in, block, f32, out, block, f32, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, block, f32, MPI_SUM, world); break;
    case GATHER: MPI_Gather(in, block, f32, out, block, f32, 0, world); break;
    case SCATTER: MPI_Scatter(in, block, f32, out, block, f32, 0, world); break;
    case ALL_TO_ALL: MPI_Alltoall(in, block, f32, out, block, f32, world); break;
    case SENDRECV:
      MPI_Sendrecv(in, count, f32, (c->rank + 1) % c->ranks, 0, out, count, f32,
                   (c->rank + c->ranks - 1) % c->ranks, 0, world, MPI_STATUS_IGNORE);
      break;
    default: fail("no such collective");
  }
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  time_cases(rank, ranks, argv + 1);
  MPI_Finalize();
}
