"""How busy this machine and a run's GPUs are, under the names that MLflow charts."""

from collections.abc import Sequence
from contextlib import suppress

import psutil
import pynvml


def sample_usage(gpus: Sequence[str]) -> dict[str, float]:
    """`gpus` are UUIDs. They are numbered as the run's ranks are."""
    usage = {
        "cpu_utilization_percentage": psutil.cpu_percent(interval=0.2),
        "system_memory_usage_megabytes": psutil.virtual_memory().used / 1e6,
    }
    for index, uuid in enumerate(gpus):
        with suppress(pynvml.NVMLError):  # a MIG slice reports its memory alone
            pynvml.nvmlInit()
            gpu, name = pynvml.nvmlDeviceGetHandleByUUID(uuid), f"gpu_{index}"
            usage[f"{name}_memory_usage_megabytes"] = pynvml.nvmlDeviceGetMemoryInfo(gpu).used / 1e6
            usage[f"{name}_utilization_percentage"] = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
            usage[f"{name}_power_usage_watts"] = pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000
    return usage
