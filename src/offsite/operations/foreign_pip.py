"""Run as a script: pip, as it would choose on another machine. The first argument holds that machine's markers.

pip's --platform picks the right files but still decides `; sys_platform == "linux"` by this machine, so a Mac would
leave out PyTorch's CUDA libraries. pip has no option for that, nor one that forbids every build from source.
"""

import importlib
import json
import runpy
import sys

if __name__ == "__main__":
    markers = json.loads(sys.argv.pop(1))
    vars(importlib.import_module("pip._vendor.packaging.markers"))["default_environment"] = markers.copy
    source_package = importlib.import_module("pip._internal.distributions.sdist").SourceDistribution
    source_package.prepare_distribution_metadata = lambda self, *_, **__: sys.exit(f"{self.req} is not a wheel")
    runpy.run_module("pip", run_name="__main__")
