"""The random fault test.

user.py acts at random and checks the promises, against the evidence in witness.py. tripwire.py stops offsite at a
chosen step, trap.py is the test's side of it, and harms.py holds what can then happen. plan.py says how many faults
each variant gets, and prints how many fired.
"""
