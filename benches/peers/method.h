/* The method by which every contender is timed. gloo_allreduce.py and ringway_allreduce.rs repeat
 * it step by step, so change the three together. For each size:
 *
 * 1. One in-place f32 sum allreduce, of which every element is checked.
 * 2. The buffer is zeroed, so that summing it over and over never reaches infinity.
 * 3. Two warm-up batches, the first of one call. Each sets the length of the next to about
 *    BATCH_SECONDS.
 * 4. BATCHES batches, each after a barrier. A batch's time is the slowest rank's mean per call.
 *
 * Rank 0 prints "BYTES MICROSECONDS", the median of the batches. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BATCHES 5
#define WARM_UPS 2
#define BATCH_SECONDS 0.1
#define MAX_CALLS 10000
#define PERIOD 251

/* The contender's part. */
static void allreduce(float *x, size_t count);
static void barrier(void);
static double slowest(double seconds);

static void fail(const char *why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static double batch(float *x, size_t count, int calls) {
  barrier();
  double start = now();
  for (int i = 0; i < calls; i++) allreduce(x, count);
  return slowest((now() - start) / calls);
}

static int by_value(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static double time_size(int rank, int ranks, size_t count) {
  float *x = malloc(count * sizeof *x);
  if (!x) fail("out of memory");
  for (size_t i = 0; i < count; i++) x[i] = i % PERIOD + rank;
  allreduce(x, count);
  for (size_t i = 0; i < count; i++)
    if (x[i] != i % PERIOD * ranks + ranks * (ranks - 1) / 2) fail("wrong sum");
  memset(x, 0, count * sizeof *x);

  int calls = 1;
  for (int i = 0; i < WARM_UPS; i++) {
    double fit = BATCH_SECONDS / batch(x, count, calls);
    calls = fit < 1 ? 1 : fit > MAX_CALLS ? MAX_CALLS : fit;
  }
  double times[BATCHES];
  for (int i = 0; i < BATCHES; i++) times[i] = batch(x, count, calls);
  qsort(times, BATCHES, sizeof *times, by_value);
  free(x);
  return times[BATCHES / 2];
}

/* `sizes` ends with a null pointer. */
static void time_sizes(int rank, int ranks, char **sizes) {
  for (; *sizes; sizes++) {
    size_t bytes = strtoull(*sizes, NULL, 10);
    double seconds = time_size(rank, ranks, bytes / sizeof(float));
    if (rank == 0) {
      printf("%zu %.3f\n", bytes, seconds * 1e6);
      fflush(stdout);
    }
  }
}
