"""Writes every frame that crosses an interface of this host to a file. It runs until its input ends.

Its argument is the file. It prints an empty line when it is ready.
"""

import socket
import sys
import threading

ALL_PROTOCOLS = 0x0003


def capture(tap: socket.socket, path: str) -> None:
    with open(path, "wb", buffering=0) as file:
        while True:
            file.write(tap.recv(1 << 17))


def main() -> None:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
    threading.Thread(target=capture, args=(tap, sys.argv[1]), daemon=True).start()
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
