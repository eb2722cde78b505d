FROM python:3.12-slim
ARG CUDA=cu124
ENV CUDA_WHEELS=$CUDA
COPY requirements.txt /tmp/
# For PyTorch, add the index of its $CUDA wheels with --extra-index-url.
RUN python -m pip install --no-cache-dir -r /tmp/requirements.txt
