"""The Python API, which any number of threads may call. It raises OffsiteError, and its notices are warnings."""
