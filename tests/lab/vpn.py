"""Makes the interface tun0, and carries its packets to and from a peer by UDP, until its input ends.

Its arguments are the peer's address and a delay in seconds. It prints an empty line when it is ready.
"""

import collections
import fcntl
import os
import select
import socket
import struct
import sys
import time

TUNSETIFF = 0x400454CA
IFF_TUN_NO_PI = 0x1001
PORT = 1194
MAX_PACKET_BYTES = 2048
MAX_QUEUED_PACKETS = 4096


def main() -> None:
    peer, delay = (sys.argv[1], PORT), float(sys.argv[2])
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"tun0", IFF_TUN_NO_PI))
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind(("", PORT))
    queue = collections.deque()
    print(flush=True)
    while True:
        timeout = max(0, queue[0][0] - time.monotonic()) if queue else None
        for source in select.select([tun, udp, sys.stdin], [], [], timeout)[0]:
            if source is sys.stdin:
                return
            if source is not udp:
                udp.sendto(os.read(tun, MAX_PACKET_BYTES), peer)
                continue
            packet = udp.recv(MAX_PACKET_BYTES)
            if len(queue) < MAX_QUEUED_PACKETS:
                queue.append((time.monotonic() + delay, packet))
        while queue and queue[0][0] <= time.monotonic():
            try:
                os.write(tun, queue.popleft()[1])
            except OSError:
                continue  # The interface is not up yet.


if __name__ == "__main__":
    main()
