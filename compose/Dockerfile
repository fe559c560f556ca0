# docker build -f compose/Dockerfile --target cpu .     (or --target cuda)
FROM python:3.12-slim-bookworm AS base
# UCX drives RDMA cards through these providers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers librdmacm1 libhwloc15 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 splitserve \
    && install -d -o splitserve /models /kernels
ENV PIP_NO_CACHE_DIR=1 HF_HOME=/models/huggingface XDG_CACHE_HOME=/models SPLITSERVE_KERNEL_CACHE=/kernels
ENTRYPOINT ["splitserve"]

# The compiler builds the CPU kernels, and Triton's launcher when a GPU worker starts.
FROM base AS compiler
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The dependencies' layers follow from these lists alone, so a change of code does not rebuild them.
FROM base AS lists
COPY pyproject.toml constraints.txt /lists/
WORKDIR /lists
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
    && rm pyproject.toml

FROM compiler AS package
COPY . /src
RUN pip install --no-deps --prefix /package /src

FROM base AS cpu
COPY --from=lists /lists /lists
# PyTorch's index lacks the pinned versions of torch's own dependencies, so those come from PyPI.
RUN pip install --constraint /lists/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN pip install --constraint /lists/constraints.txt --requirement /lists/requirements.txt
COPY --from=package /package /usr/local
# Kubernetes' runAsNonRoot takes only a number.
USER 1000

# PyPI's torch brings CUDA and Triton, and the host supplies the driver.
FROM compiler AS cuda
COPY --from=lists /lists /lists
RUN pip install --constraint /lists/constraints.txt --requirement /lists/requirements.txt
COPY --from=package /package /usr/local
USER 1000
