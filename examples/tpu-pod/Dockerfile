# The code is mounted, not copied, so an edit needs no new image.
ARG BASE=python:3.12-slim
FROM ${BASE}
ARG DEVICE=tpu
RUN pip install --no-cache-dir "jax[${DEVICE}]" tensorboard
