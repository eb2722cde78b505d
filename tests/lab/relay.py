"""Carries frames between two tap devices, late. It needs no netem, which many kernels lack."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADER))
    return tap


def main(delay):
    near, far = open_tap("tap-near"), open_tap("tap-far")
    print("ready", flush=True)
    on_the_way = collections.deque()
    while True:
        patience = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for tap in select.select([near, far], [], [], patience)[0]:
            on_the_way.append((time.monotonic() + delay, far if tap == near else near, os.read(tap, 1 << 17)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, tap, frame = on_the_way.popleft()
            with contextlib.suppress(OSError):  # A device that is not up yet loses the frame.
                os.write(tap, frame)


if __name__ == "__main__":
    main(float(sys.argv[1]))
