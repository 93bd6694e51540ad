# Build from the repository's root. compose.cpu.yaml has the arguments for an image without CUDA.
# DeepSpeed, Triton and torch.compile compile code as they run, hence the `devel` base and g++.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

ARG TORCH_INDEX=https://pypi.org/simple
COPY requirements.lock /src/
RUN pip install --constraint /src/requirements.lock --index-url "$TORCH_INDEX" torch torchvision
COPY . /src
RUN pip install --constraint /src/requirements.lock '/src[postgres,s3]' && rm -r /src

# A new named volume takes its owner from this folder.
RUN useradd --create-home --uid 10001 vlmflow && install -d -o vlmflow -g vlmflow /data /work
USER vlmflow
ENV VLMFLOW_HOME=/data HF_HOME=/data/huggingface
WORKDIR /work
CMD ["vlmflow", "--help"]
