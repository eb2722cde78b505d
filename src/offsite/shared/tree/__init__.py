"""One tree sync for code, data, results and moves. Both ends use it, so it also runs on Windows.

A Source lists a tree, a Receiver says what it wants of it, and the Source streams that as packets.
"""
