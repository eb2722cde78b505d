"""Stands where `python3` does. Runs the real program unchanged, but stops it at its Nth step that changes something.

A step is a rename, link, removal, new file or folder, new process or HTTP request, counted over all processes on all
machines. `BOARD/trip/armed` holds N, a fault and a length. It is read at each step, so a process may outlive a plan.
Step N writes `hit`. The faults in OWN then happen here, and write `fired` when they do. For any other, the process
waits until the test has done the harm and removed `armed`.
"""

import errno
import os
import resource
import sys
import time

FOLDER = "/run/board/trip"
OWN = ("die", "full_disk", "die_in_write", "full_in_write")
CREATING = {"open", "os.mkdir", "os.link", "os.symlink"}
STEPS = CREATING | {"os.rename", "os.remove", "subprocess.Popen", "os.fork", "os.exec", "http.client.send"}
SIGXFSZ = 25
NO_LIMIT = resource.getrlimit(resource.RLIMIT_FSIZE)
inside = is_limited = False
handlers = []  # which must not be collected


def read(name):
    try:
        descriptor = os.open(f"{FOLDER}/{name}", os.O_RDONLY)
    except FileNotFoundError:
        return ""
    try:
        return os.read(descriptor, 4096).decode()
    finally:
        os.close(descriptor)


def append(name, text):
    descriptor = os.open(f"{FOLDER}/{name}", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, text.encode())
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def disk():
    return os.environ.get("TRIPWIRE_DISK") or os.uname().nodename


def fire(fault, what):
    append("fired", f"{disk()} {what}\n")
    if fault.startswith("die"):
        os.kill(os.getpid(), 9)
        os._exit(137)  # a container's first process cannot kill itself


def cut_short(fault, path, length):
    """The kernel writes `length` more bytes of this file. It answers the next with SIGXFSZ, and an error."""
    global is_limited
    import ctypes

    # Python's own handlers run later, and only in the main thread.
    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def on_limit(_):
        lift_limit()
        fire(fault, f"{path} after {length} bytes")

    handlers.append(on_limit)
    ctypes.CDLL(None).signal(SIGXFSZ, on_limit)
    is_limited = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (length, NO_LIMIT[1]))


def lift_limit():
    global is_limited
    is_limited = False
    resource.setrlimit(resource.RLIMIT_FSIZE, NO_LIMIT)


def on_step(event, arguments):
    armed = read("armed")
    if not armed:
        return
    number, fault, length = armed.split()
    step = append("steps", ".")
    if step < int(number):
        return
    if step == int(number):
        append("hit", f"{os.uname().nodename} {disk()} {sys.argv[1:2]} {event} {arguments[:2]!r:.200}\n")
        if fault == "die":
            fire(fault, event)
        while fault not in OWN and read("armed") == armed:
            time.sleep(0.01)
    fired = read("fired")
    if fault.endswith("in_write") and not fired and event == "open":
        path, _, flags = arguments
        size = os.path.getsize(path) if flags & os.O_APPEND and os.path.exists(path) else 0
        cut_short(fault, path, size + int(length))
    full = {"full_disk": read("hit").split()[1:2], "full_in_write": fired.split()[:1]}.get(fault)
    if full == [disk()] and event in CREATING and (event == "os.link" or not os.path.exists(arguments[0])):
        fire(fault, event)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def listen(event, arguments):
    global inside
    if inside or event not in STEPS or (event == "open" and isinstance(arguments[0], int)):
        return
    if is_limited:  # it is for one file, and no child may inherit it
        lift_limit()
    if (event == "open" and not arguments[2] & os.O_CREAT) or "__pycache__" in str(arguments[:1]):
        return
    inside = True
    try:
        on_step(event, arguments)
    finally:
        inside = False


if __name__ == "__main__":
    words = [word for word in sys.argv[1:3] if word not in ("-I", "-S")] + sys.argv[3:]
    sys.executable = os.environ["TRIPWIRE"]
    source = words[1] if words[0] == "-c" else open(words[0]).read()  # noqa: SIM115
    sys.argv = words[1:] if words[0] == "-c" else words
    sys.addaudithook(listen)
    exec(compile(source, sys.argv[0][:200], "exec"), {"__name__": "__main__", "__file__": sys.argv[0]})
