import sys

import submitit
from work import square

count = int(sys.argv[1])
executor = submitit.AutoExecutor("submitit-logs", cluster="slurm")
executor.update_parameters(timeout_min=5, slurm_gres="gpu:1")
results = [job.result() for job in executor.map_array(square, range(count))]
assert results == [x * x for x in range(count)]
