/* What plain sockets allow for an allreduce of two ranks, timed as method.h says: one busy-polled
 * connection, no framing, no deadlines.
 * Usage: ringway run --ranks 2 -- sockets_allreduce BATCH_MS [all_reduce BYTES]... */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "method.h"

#define SEGMENT ((256 << 10) / sizeof(float))

static int rank, peer;

static size_t moved(ssize_t result) {
  if (result == 0 || (result < 0 && errno != EAGAIN)) fail("the other rank is gone");
  return result < 0 ? 0 : result;
}

static void swap_bytes(const void *out, void *in, size_t bytes) {
  for (size_t sent = 0, got = 0; sent < bytes || got < bytes;) {
    if (sent < bytes) sent += moved(send(peer, (const char *)out + sent, bytes - sent, MSG_DONTWAIT));
    if (got < bytes) got += moved(recv(peer, (char *)in + got, bytes - got, MSG_DONTWAIT));
  }
}

/* Sends `out`, and adds what the peer sends to `sum`. */
static void swap_and_add(const float *out, float *sum, size_t count) {
  static float scratch[SEGMENT];
  swap_bytes(out, scratch, count * sizeof *out);
  for (size_t i = 0; i < count; i++) sum[i] += scratch[i];
}

static void allreduce(float *x, size_t count) {
  if (count <= SEGMENT) {
    swap_and_add(x, x, count);
    return;
  }
  size_t half = count / 2;
  float *mine = x + rank * half, *theirs = x + !rank * half;
  for (size_t at = 0; at < half; at += SEGMENT) {
    size_t n = half - at < SEGMENT ? half - at : SEGMENT;
    swap_and_add(theirs + at, mine + at, n);
    swap_bytes(mine + at, theirs + at, n * sizeof *x);
  }
  if (count % 2) swap_and_add(x + count - 1, x + count - 1, 1);
}

static void run(const struct call *c) {
  if (c->collective != ALL_REDUCE) fail("this is for all_reduce");
  allreduce(c->out, c->count);
}

static double slowest(double seconds) {
  double theirs;
  swap_bytes(&seconds, &theirs, sizeof seconds);
  return seconds > theirs ? seconds : theirs;
}

static void barrier(void) { slowest(0); }

static const char *setting(const char *name) {
  const char *value = getenv(name);
  if (!value) fail("start this with `ringway run --ranks 2`");
  return value;
}

static int connect_ranks(void) {
  struct sockaddr_in master = {.sin_family = AF_INET};
  master.sin_addr.s_addr = inet_addr(setting("MASTER_ADDR"));
  master.sin_port = htons(atoi(setting("MASTER_PORT")));
  for (int attempt = 0, one = 1; attempt < 1000; attempt++, usleep(10000)) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (rank == 0) {
      setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &one, sizeof one);
      if (bind(fd, (void *)&master, sizeof master) || listen(fd, 1)) return -1;
      return accept(fd, NULL, NULL);
    }
    if (connect(fd, (void *)&master, sizeof master) == 0) return fd;
    close(fd);
  }
  return -1;
}

int main(int argc, char **argv) {
  (void)argc;
  if (atoi(setting("WORLD_SIZE")) != 2) fail("this is for two ranks");
  rank = atoi(setting("RANK"));
  if ((peer = connect_ranks()) < 0) fail("cannot connect the ranks");
  int one = 1;
  setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
  time_cases(rank, 2, argv + 1);
}
