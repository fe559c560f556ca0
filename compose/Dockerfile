# docker build -f compose/Dockerfile --target cpu .     (or --target cuda)
FROM python:3.12-slim-bookworm AS base
# The compiler builds the CPU kernels, and Triton's launcher when a GPU worker starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 splitserve \
    && install -d -o splitserve /models /kernels
ENV PIP_NO_CACHE_DIR=1 HF_HOME=/models/huggingface XDG_CACHE_HOME=/models SPLITSERVE_KERNEL_CACHE=/kernels
COPY constraints.txt /src/
ENTRYPOINT ["splitserve"]

# PyPI's torch brings CUDA and Triton; the host supplies the driver.
FROM base AS cuda
RUN pip install --constraint /src/constraints.txt torch
COPY . /src
RUN pip install --constraint /src/constraints.txt /src
USER splitserve

FROM base AS cpu
RUN pip install --constraint /src/constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
COPY . /src
RUN pip install --constraint /src/constraints.txt /src
USER splitserve
