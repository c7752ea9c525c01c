/* What shared memory allows for an allreduce of two ranks, timed as method.h says: two processes
 * that only exchange a cache line, or copy and add, with no checks, no deadlines and no sleeping.
 * Usage: ringway run --ranks 2 -- floor_allreduce FILE BATCH_MS [all_reduce BYTES | barrier 0]...
 * FILE must be empty or missing. */
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "method.h"

#define PIECE ((128 << 10) / sizeof(float))
#define IN_LINE 14

/* A rank uses its two in turn, so it never overwrites what the other has yet to read. */
struct slot {
  _Alignas(128) _Atomic size_t number;
  float small[IN_LINE];
  _Alignas(128) float large[PIECE];
};

static struct slot (*slots)[2];
static int rank;

/* Returns the other rank's values. */
static const float *exchange(const void *values, size_t count) {
  static size_t number;
  number++;
  struct slot *mine = &slots[rank][number % 2], *theirs = &slots[!rank][number % 2];
  memcpy(count <= IN_LINE ? mine->small : mine->large, values, count * sizeof(float));
  atomic_store_explicit(&mine->number, number, memory_order_release);
  while (atomic_load_explicit(&theirs->number, memory_order_acquire) != number) {}
  return count <= IN_LINE ? theirs->small : theirs->large;
}

static void barrier(void) { exchange("", 0); }

static void run(const struct call *c) {
  if (c->collective == BARRIER) return barrier();
  if (c->collective != ALL_REDUCE) fail("this is for all_reduce and barrier");
  for (size_t at = 0; at < c->count; at += PIECE) {
    size_t count = c->count - at < PIECE ? c->count - at : PIECE;
    const float *theirs = exchange(c->out + at, count);
    for (size_t i = 0; i < count; i++) c->out[at + i] += theirs[i];
  }
}

static double slowest(double seconds) {
  double theirs;
  memcpy(&theirs, exchange(&seconds, 2), sizeof theirs);
  return seconds > theirs ? seconds : theirs;
}

int main(int argc, char **argv) {
  const char *own = getenv("RANK"), *size = getenv("WORLD_SIZE");
  if (argc < 2 || !own || !size || atoi(size) != 2) fail("start this with `ringway run --ranks 2`");
  rank = atoi(own);
  int file = open(argv[1], O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, 2 * sizeof *slots)) fail("cannot make the file");
  slots = mmap(NULL, 2 * sizeof *slots, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (slots == MAP_FAILED) fail("cannot map the file");
  time_cases(rank, 2, argv + 2);
}
