"""Opens connections to one address without end, and leaves each open for a while. It runs until its input ends.

Its arguments are the address, and the bytes that each connection sends, in hex. It prints an empty line once it has
opened more than a port's backlog holds.
"""

import collections
import contextlib
import resource
import socket
import struct
import sys
import threading

READY_AFTER = 5000


def flood(target: tuple[str, int], greeting: bytes) -> None:
    held: collections.deque[socket.socket] = collections.deque()
    count = 0
    while True:
        with contextlib.suppress(OSError):
            connection = socket.create_connection(target, timeout=0.05)
            # A reset leaves no port in TIME_WAIT.
            connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            held.append(connection)
            connection.sendall(greeting)
        while len(held) > limit():
            held.popleft().close()
        count += 1
        if count == READY_AFTER:
            print(flush=True)


def limit() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 100, 8192)


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    host, port = sys.argv[1].rsplit(":", 1)
    threading.Thread(
        target=flood, args=((host, int(port)), bytes.fromhex(sys.argv[2])), daemon=True
    ).start()
    sys.stdin.read()


if __name__ == "__main__":
    main()
