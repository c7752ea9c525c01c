"""A transparent proxy that damages one TLS record in each direction of a busy connection. It runs until its input ends.

Its arguments are its port, and a file that gets a line for each kind of damage that it does. It prints an empty line when
it is ready.
"""

import contextlib
import itertools
import random
import socket
import struct
import sys
import threading

SO_ORIGINAL_DST = 80
GREETING_BYTES = 26
APPLICATION_DATA = 23
# More than a handshake and its proof have.
UNTOUCHED_BYTES = 1 << 20
KINDS = itertools.cycle(["flipped", "replayed", "dropped"])
RANDOM = random.Random(1)


def damaged(record: bytes, kind: str) -> bytes:
    if kind == "flipped":
        at = RANDOM.randrange(5, len(record))
        return (
            record[:at]
            + bytes([record[at] ^ 1 << RANDOM.randrange(8)])
            + record[at + 1 :]
        )
    return record * (2 if kind == "replayed" else 0)


def copy(source: socket.socket, target: socket.socket, log: str) -> None:
    with contextlib.suppress(OSError), source.makefile("rb") as stream:
        target.sendall(stream.read(GREETING_BYTES))
        left = UNTOUCHED_BYTES + RANDOM.randrange(UNTOUCHED_BYTES)
        # A connection that goes on without TLS is passed on as it is.
        while len(header := stream.read(5)) == 5 and header[1] == 3:
            record = header + stream.read(int.from_bytes(header[3:], "big"))
            if header[0] == APPLICATION_DATA and 0 <= left < len(record):
                kind = next(KINDS)
                with open(log, "a") as file:
                    print(kind, file=file)
                target.sendall(damaged(record, kind))
            else:
                target.sendall(record)
            left -= len(record)
        while header:
            target.sendall(header)
            header = stream.read1()
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def forward(client: socket.socket, log: str) -> None:
    with client, contextlib.suppress(OSError):
        port, address = struct.unpack(
            "!2xH4s8x", client.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
        )
        with socket.create_connection((socket.inet_ntoa(address), port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(
                target=copy, args=(server, client, log), daemon=True
            )
            back.start()
            copy(client, server, log)
            back.join()


def serve(listener: socket.socket, log: str) -> None:
    while True:
        threading.Thread(
            target=forward, args=(listener.accept()[0], log), daemon=True
        ).start()


def main() -> None:
    listener = socket.create_server(("", int(sys.argv[1])))
    threading.Thread(target=serve, args=(listener, sys.argv[2]), daemon=True).start()
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
