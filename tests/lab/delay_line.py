"""Passes Ethernet frames between eth0 and eth1, each after a delay, until its input ends.

Its one argument is the delay in seconds. It prints an empty line when it is ready.
"""

import collections
import select
import socket
import sys
import time

ETH_P_ALL = 3
SOL_PACKET = 263
PACKET_VNET_HDR = 15
MAX_FRAME_BYTES = 1 << 17
MAX_QUEUED_FRAMES = 4096


def attach(interface: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    # A veth leaves checksums and segmentation undone, and this header passes that work on.
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    port.bind((interface, ETH_P_ALL))
    return port


def main() -> None:
    delay = float(sys.argv[1])
    left, right = attach("eth0"), attach("eth1")
    queue = collections.deque()
    print(flush=True)
    while True:
        timeout = max(0, queue[0][0] - time.monotonic()) if queue else None
        for source in select.select([left, right, sys.stdin], [], [], timeout)[0]:
            if source is sys.stdin:
                return
            frame = source.recv(MAX_FRAME_BYTES)
            if len(queue) < MAX_QUEUED_FRAMES:
                queue.append(
                    (time.monotonic() + delay, right if source is left else left, frame)
                )
        while queue and queue[0][0] <= time.monotonic():
            _, target, frame = queue.popleft()
            target.send(frame)


if __name__ == "__main__":
    main()
