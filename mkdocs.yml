site_name: offsite
site_description: Run your training command, unchanged, on any GPUs you can reach, and get the results back.

theme:
  name: material
  font: false  # The site fetches nothing from outside.
  features:
    - navigation.sections
    - navigation.footer

# The pages are also read on GitHub and in a terminal, so they use nothing beyond plain Markdown.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# `mkdocs build --strict` fails on each of these.
validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Install: index.md
      - Tutorial: tutorial.md
      - Glossary: glossary.md
  - Where to run:
      - Lab servers: targets/ssh.md
      - A rented container: targets/rented.md
      - Slurm: targets/slurm.md
      - PBS: targets/pbs.md
      - Grid Engine: targets/grid-engine.md
      - Kubernetes: targets/kubernetes.md
      - Google Cloud: targets/google-cloud.md
      - An archive in S3: targets/s3.md
  - How to:
      - how-to/running.md
      - how-to/configuration.md
      - how-to/environments.md
      - how-to/containers.md
      - how-to/code-and-data.md
      - how-to/results.md
      - how-to/secrets.md
      - how-to/watching.md
      - how-to/debugging.md
      - how-to/checkpoints.md
      - how-to/hangs.md
      - how-to/several-nodes.md
      - how-to/batch-scripts.md
      - how-to/holds.md
      - how-to/sharing-gpus.md
      - how-to/budgets.md
      - how-to/sweeps.md
      - how-to/searching.md
      - how-to/early-stopping.md
      - how-to/chains.md
      - how-to/pipelines.md
      - how-to/finding-runs.md
      - how-to/comparing.md
      - how-to/reproducing.md
      - how-to/python.md
      - how-to/functions.md
      - how-to/hydra.md
      - how-to/agents.md
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/targets.md
      - reference/python.md
      - reference/json.md
      - reference/exit-statuses.md
      - reference/sweep-files.md
      - reference/file-rules.md
      - reference/dependency-files.md
      - reference/scheduler-details.md
      - reference/cloud-details.md
      - reference/platforms.md
      - reference/compatibility.md
  - Explanation:
      - promises.md
      - performance.md
  - Contributing:
      - architecture.md
      - extending.md
      - records.md
      - testing.md
