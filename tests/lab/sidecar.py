"""A transparent TCP proxy for the connections that nft redirects to it. It runs until its input ends.

Its arguments are the mark for its own packets, and its ports for the connections that leave the host and for those that
enter it. It prints an empty line when it is ready.
"""

import contextlib
import socket
import struct
import sys
import threading

SO_ORIGINAL_DST = 80
CONNECT_SECONDS = 3


def copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
        return
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def forward(client: socket.socket, mark: int, source: str) -> None:
    with client, socket.socket() as server, contextlib.suppress(OSError):
        original = client.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
        port, address = struct.unpack("!2xH4s8x", original)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        server.bind((source, 0))
        server.settimeout(CONNECT_SECONDS)
        server.connect((socket.inet_ntoa(address), port))
        server.settimeout(None)
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=copy, args=(server, client), daemon=True)
        back.start()
        copy(client, server)
        back.join()


def serve(listener: socket.socket, mark: int, source: str) -> None:
    while True:
        args = (listener.accept()[0], mark, source)
        threading.Thread(target=forward, args=args, daemon=True).start()


def main() -> None:
    mark, outward, inward = map(int, sys.argv[1:])
    for port, source in ((outward, ""), (inward, "127.0.0.6")):
        args = (socket.create_server(("", port)), mark, source)
        threading.Thread(target=serve, args=args, daemon=True).start()
    print(flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
