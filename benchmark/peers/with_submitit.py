import os

import submitit

executor = submitit.SlurmExecutor(os.path.expanduser("~/submitit-logs"))
executor.update_parameters(gres="gpu:1", time=5)
executor.submit(submitit.helpers.CommandFunction(["bash", "train.sh"]))
