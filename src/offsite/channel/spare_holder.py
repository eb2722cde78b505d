"""Run as a script: starts one ssh for each order on stdin, and hands its pipes to the first command that asks.

It exits once every ssh has ended: with its login, with the command that took it, or unused after a time.
It imports nothing of offsite, which may be upgraded meanwhile.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
from typing import TypedDict


class Order(TypedDict):
    path: str
    listener: int  # a descriptor, bound to that path
    key: str
    words: list[str]
    opening: str  # bytes for its stdin, as Latin-1


def hold(order: Order, idle_seconds: float, declined: int) -> None:
    pipe, path = subprocess.PIPE, order["path"]
    ended, tell_end = os.pipe()
    with socket.socket(fileno=order["listener"]) as listener:
        try:
            ssh = subprocess.Popen(order["words"], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
            pipes = [each for each in (ssh.stdin, ssh.stdout, ssh.stderr) if each]

            def await_end() -> None:
                if ssh.wait() == declined:
                    with contextlib.suppress(OSError), open(path + "-declined", "w"):
                        pass
                os.close(tell_end)

            threading.Thread(target=await_end).start()
            with contextlib.suppress(OSError):
                pipes[0].write(order["opening"].encode("latin-1"))
            is_asked = select.select([order["listener"], ended], [], [], idle_seconds)[0] == [order["listener"]]
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
        line = listener.accept()[0] if is_asked else None
    if line:
        with contextlib.suppress(OSError), line:
            socket.send_fds(line, [order["key"].encode()], [each.fileno() for each in pipes])
            for each in pipes:
                each.close()
            select.select([line.fileno(), ended], [], [])
    select.select([ended], [], [], 0.2)  # for its exit status
    ssh.terminate()


if __name__ == "__main__":
    for each_order in json.load(sys.stdin):
        threading.Thread(target=hold, args=[each_order, float(sys.argv[1]), int(sys.argv[2])]).start()
