"""Stands where `python3` does. Runs the real program unchanged, but stops it at its Nth step that changes something.

A step is a rename, link, removal, new file or folder, or new process, counted over all processes on all machines.
`BOARD/trip/armed` holds N and a fault. At that step the process dies, or its disk is full from then on, or it writes
`hit` and waits for the test to do the harm and remove `armed`.
"""

import errno
import os
import sys
import time

FOLDER = "/run/board/trip"
CREATING = {"open", "os.mkdir", "os.link", "os.symlink"}
STEPS = CREATING | {"os.rename", "os.remove", "subprocess.Popen", "os.fork", "os.exec"}
inside = False


def read(name):
    try:
        with open(f"{FOLDER}/{name}") as file:
            return file.read()
    except FileNotFoundError:
        return ""


def append(name, text):
    descriptor = os.open(f"{FOLDER}/{name}", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, text.encode())
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def on_step(event, arguments):
    armed = read("armed")
    if not armed:
        return
    number, fault = armed.split()
    step = append("steps", ".")
    if step == int(number):
        append("hit", f"{os.uname().nodename} {sys.argv[1:2]} {event} {arguments[:2]!r:.200}\n")
        if fault == "die":
            os.kill(os.getpid(), 9)
            os._exit(137)  # a container's first process cannot kill itself
        while fault != "full_disk" and read("armed") == armed:
            time.sleep(0.005)
    is_new = event in CREATING and not (event != "os.link" and os.path.exists(arguments[0]))
    if fault == "full_disk" and is_new and read("hit").split()[:1] == [os.uname().nodename]:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def listen(event, arguments):
    global inside
    if inside or event not in STEPS or "__pycache__" in str(arguments[:1]):
        return
    if event == "open" and not (arguments[2] & os.O_CREAT and isinstance(arguments[0], str | bytes)):
        return
    inside = True
    try:
        on_step(event, arguments)
    finally:
        inside = False


if __name__ == "__main__":
    words = [word for word in sys.argv[1:3] if word not in ("-I", "-S")] + sys.argv[3:]
    sys.executable = os.environ.get("TRIPWIRE", sys.executable)
    source = words[1] if words[0] == "-c" else open(words[0]).read()  # noqa: SIM115
    sys.argv = words[1:] if words[0] == "-c" else words
    sys.addaudithook(listen)
    exec(compile(source, sys.argv[0][:200], "exec"), {"__name__": "__main__", "__file__": sys.argv[0]})
