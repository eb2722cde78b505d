"""Run as a script: `entry.py MODULE ARGUMENTS...` calls that module's `main(arguments)`."""

import importlib
import os
import sys

if __name__ == "__main__":
    parent, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    sys.path.insert(0, parent)
    importlib.import_module(package + ".host").restore_variables()
    sys.exit(importlib.import_module(package + "." + sys.argv[1]).main(sys.argv[2:]))
