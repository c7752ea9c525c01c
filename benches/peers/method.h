/* The method by which every contender is timed. gloo_collectives.py and ringway_collectives.rs repeat
 * it step by step, so change the three together.
 *
 * The arguments are BATCH_MS, then pairs of COLLECTIVE and BYTES. BYTES is the whole buffer of f32,
 * rounded down to equal blocks where it has one for each rank. Reductions are sums, the root is rank
 * 0, and sendrecv sends to the next rank. all_reduce and broadcast are in place, and a barrier has
 * 0 bytes. For each pair:
 *
 * 1. One call, of whose result every element is checked.
 * 2. The input is zeroed, so that summing it over and over never reaches infinity.
 * 3. Two warm-up batches, the first of one call. Each sets the length of the next to about BATCH_MS,
 *    and at least one call. benches/shapes counts on 8 calls in all when BATCH_MS is 0.
 * 4. BATCHES batches, each after a barrier. A batch's time is the slowest rank's mean per call.
 *
 * Rank 0 prints "COLLECTIVE BYTES MICROSECONDS", the median of the batches. For a call that the
 * contender lacks, the last word is "unsupported". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BATCHES 5
#define WARM_UPS 2
#define MAX_CALLS 10000
#define PERIOD 251

enum collective {
  ALL_REDUCE, BARRIER, BROADCAST, REDUCE, SENDRECV,
  /* From here on, the buffer has a block for each rank. */
  ALL_GATHER, REDUCE_SCATTER, GATHER, SCATTER, ALL_TO_ALL,
  COLLECTIVES
};

static const char *const NAMES[COLLECTIVES] = {
    "all_reduce", "barrier", "broadcast", "reduce", "sendrecv",
    "all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"};

struct call {
  enum collective collective;
  int rank, ranks;
  size_t count, block;
  /* The same, for a call in place. */
  float *in, *out;
};

/* The contender's part. */
static void run(const struct call *c);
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

static double batch(const struct call *c, int calls) {
  barrier();
  double start = now();
  for (int i = 0; i < calls; i++) run(c);
  return slowest((now() - start) / calls);
}

static int by_value(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static size_t input_count(const struct call *c) {
  switch (c->collective) {
    case ALL_GATHER: case GATHER: return c->block;
    case SCATTER: return c->rank ? 0 : c->count;
    default: return c->count;
  }
}

static size_t output_count(const struct call *c) {
  switch (c->collective) {
    case REDUCE_SCATTER: case SCATTER: return c->block;
    case REDUCE: case GATHER: return c->rank ? 0 : c->count;
    default: return c->count;
  }
}

static float input(size_t rank, size_t i) { return i % PERIOD + rank; }

static float sum(size_t ranks, size_t i) { return i % PERIOD * ranks + ranks * (ranks - 1) / 2; }

static float expected(const struct call *c, size_t i) {
  size_t own = c->rank * c->block;
  switch (c->collective) {
    case BROADCAST: return input(0, i);
    case SENDRECV: return input((c->rank + c->ranks - 1) % c->ranks, i);
    case ALL_GATHER: case GATHER: return input(i / c->block, i % c->block);
    case REDUCE_SCATTER: return sum(c->ranks, own + i);
    case SCATTER: return input(0, own + i);
    case ALL_TO_ALL: return input(i / c->block, own + i % c->block);
    default: return sum(c->ranks, i);
  }
}

static float *allocate(size_t count) {
  float *x = malloc((count ? count : 1) * sizeof *x);
  if (!x) fail("out of memory");
  for (size_t i = 0; i < count; i++) x[i] = -1;
  return x;
}

static double time_case(struct call *c, double batch_seconds) {
  int in_place = c->collective == ALL_REDUCE || c->collective == BROADCAST;
  size_t inputs = input_count(c), outputs = output_count(c);
  c->in = allocate(inputs);
  c->out = in_place ? c->in : allocate(outputs);
  for (size_t i = 0; i < inputs; i++) c->in[i] = input(c->rank, i);
  run(c);
  for (size_t i = 0; i < outputs; i++)
    if (c->out[i] != expected(c, i)) fail("wrong result");
  memset(c->in, 0, inputs * sizeof *c->in);

  int calls = 1;
  for (int i = 0; i < WARM_UPS; i++) {
    double fit = batch_seconds / batch(c, calls);
    calls = fit < 1 ? 1 : fit > MAX_CALLS ? MAX_CALLS : fit;
  }
  double times[BATCHES];
  for (int i = 0; i < BATCHES; i++) times[i] = batch(c, calls);
  qsort(times, BATCHES, sizeof *times, by_value);
  if (!in_place) free(c->out);
  free(c->in);
  return times[BATCHES / 2];
}

/* `args` ends with a null pointer. */
static void time_cases(int rank, int ranks, char **args) {
  if (!*args) fail("expected BATCH_MS [COLLECTIVE BYTES]...");
  double batch_seconds = atof(*args++) / 1e3;
  for (; args[0] && args[1]; args += 2) {
    size_t bytes = strtoull(args[1], NULL, 10);
    struct call c = {.rank = rank, .ranks = ranks, .count = bytes / sizeof(float)};
    while (strcmp(NAMES[c.collective], args[0]))
      if (++c.collective == COLLECTIVES) fail("no such collective");
    c.block = c.count / ranks;
    if (c.collective >= ALL_GATHER) c.count = c.block * ranks;
    double seconds = time_case(&c, batch_seconds);
    if (rank == 0) {
      printf("%s %zu %.3f\n", args[0], bytes, seconds * 1e6);
      fflush(stdout);
    }
  }
}
