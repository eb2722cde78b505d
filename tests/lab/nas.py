"""Runs a command for which the kernel refuses file locks and changes of owner, as some network disks do."""

import ctypes
import errno
import os
import struct
import sys

# The number of fcntl, then those of flock and the chown family.
CALLS = {"x86_64": (72, [73, 92, 93, 94, 260]), "aarch64": (25, [32, 54, 55])}
LOCK_REQUESTS = [6, 7, 37, 38]
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, REFUSE = (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x50000 | errno.ENOSYS)
CALL_NUMBER, SECOND_ARGUMENT = 0, 24
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER_MODE = 38, 22, 2


def refuse_any(offset, values):
    return [(LOAD, 0, 0, offset), *(step for value in values for step in ((JUMP_IF_EQUAL, 0, 1, value), REFUSE))]


def main():
    fcntl, refused = CALLS[os.uname().machine]
    steps = [*refuse_any(CALL_NUMBER, refused), (JUMP_IF_EQUAL, 1, 0, fcntl), ALLOW]
    steps += [*refuse_any(SECOND_ARGUMENT, LOCK_REQUESTS), ALLOW]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(PR_SET_SECCOMP, FILTER_MODE, program):
        sys.exit("this kernel has no seccomp filters")
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
