/* Allreduce under MPI, timed as method.h says. Usage: mpi_allreduce BYTES... */
#include <limits.h>
#include <mpi.h>

#include "method.h"

static void allreduce(float *x, size_t count) {
  if (count > INT_MAX) fail("too many elements for MPI_Allreduce");
  MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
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
  time_sizes(rank, ranks, argv + 1);
  MPI_Finalize();
}
