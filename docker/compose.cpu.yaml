# The same stack without CUDA: docker compose -f docker/compose.yaml -f docker/compose.cpu.yaml
services:
  prefect: {image: "vlmflow:cpu"}
  mlflow: {image: "vlmflow:cpu"}
  worker:
    image: vlmflow:cpu
    build:
      args:
        BASE: ubuntu:noble-20251013
        TORCH_INDEX: https://download.pytorch.org/whl/cpu
    deploy: !reset null
