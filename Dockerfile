ARG NVIDIA_TAG=26.06-py3

# This target comes first because Docker's legacy builder builds every stage above the one asked for.
FROM python:3.12-slim-bookworm AS cpu

# torch.compile needs g++. Debian drops superseded versions, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git make \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/fp8_distopt
COPY constraints.txt ./
# constraints.txt holds the version.
# hadolint ignore=DL3013
RUN python -m pip install --no-cache-dir --constraint constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu torch
COPY pyproject.toml ./
COPY .ci/install_dependencies.py .ci/install_transformer_engine.py .ci/
RUN python .ci/install_dependencies.py --no-cache-dir --constraint constraints.txt \
    && PIP_NO_CACHE_DIR=1 python .ci/install_transformer_engine.py

COPY . .
RUN python -m pip install --no-cache-dir --no-deps --no-build-isolation -e . \
    && mkdir -m 1777 /home/ci

# Jenkins runs as a user with no passwd entry. Caches then need HOME, and getpass.getuser() needs USER.
ENV HOME=/home/ci USER=ci VENV=none
CMD ["fp8-distopt", "doctor"]


# NVIDIA's image brings torch, Triton, Apex and Transformer Engine, so constraints.txt does not apply.
FROM nvcr.io/nvidia/pytorch:${NVIDIA_TAG} AS gpu

WORKDIR /opt/fp8_distopt
COPY pyproject.toml ./
COPY .ci/install_dependencies.py .ci/
RUN python .ci/install_dependencies.py --no-cache-dir

COPY . .
RUN python -m pip install --no-cache-dir --no-deps --no-build-isolation -e . \
    && mkdir -m 1777 /home/ci

ENV HOME=/home/ci USER=ci VENV=none
CMD ["fp8-distopt", "doctor"]
