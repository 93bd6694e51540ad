"""The settings of third-party libraries. They are read at import, so this runs first."""

import gc
import logging
import os
import signal

from vlmcore.config.store import home


def configure() -> None:
    """Embedded services under `VLMFLOW_HOME`, and no telemetry. The user's own values win."""
    defaults = {
        "DO_NOT_TRACK": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PREFECT_HOME": str(home() / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Prefect's log, tracebacks and all, goes to its UI. The terminal gets one clear message.
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_LOGGING_LEVEL": "ERROR",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        # The tracker tries again by itself, from the run's own files.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
        # Packs differ in size, which would fragment a GPU's fixed segments.
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        "TRANSFORMERS_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it advertises other packages
    bypass_proxy("127.0.0.1")
    # No child process may import a file of the user's that has a library's name.
    os.environ["PYTHONSAFEPATH"] = "1"
    # A scheduler's warning then stays pending until it is looked for, here and in children.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
    # Importing torch and transformers makes millions of objects that all stay. Looking for
    # garbage among them as often as Python does by default takes a quarter of the start-up.
    gc.set_threshold(100_000)


def bypass_proxy(host: str) -> None:
    """A cluster's proxy cannot reach this machine's own servers."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if host not in direct.split(",") and direct != "*":
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{host},{direct}".strip(",")))
