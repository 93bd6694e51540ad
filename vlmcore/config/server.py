"""A model behind an OpenAI-compatible server."""

import os
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, field_validator, model_validator

from vlmcore.config.fields import Section
from vlmcore.config.keys import Indirect, Inert

KEY_VARIABLE = "OPENAI_API_KEY"


def is_address(name: object) -> bool:
    return str(name).strip().lower().startswith(("http://", "https://"))


class Server(Section):
    """A model behind an OpenAI-compatible server."""

    url: Inert[str]
    """An OpenAI-compatible API, such as `http://gpu-1:8000/v1`. Its key is `OPENAI_API_KEY`."""
    model: Indirect[str] = Field(min_length=1)
    """As the server names it."""
    revision: Indirect[str | None] = Field(None, min_length=1)
    """Your name for the weights behind `model`. With it, other runs reuse the answers."""
    concurrency: Inert[int] = Field(16, ge=1, le=1024)
    """Requests under way at once."""
    retries: Inert[int] = Field(6, ge=0, le=100)
    """Further tries of a request that was limited, failed, was aborted or got no answer."""
    seconds: Inert[PositiveFloat] = 600
    """How long to wait for one answer, or for a `Retry-After`."""
    extra_body: Indirect[dict[str, Any]] = Field(default_factory=dict)
    """Sent with each request, as in `{chat_template_kwargs: {enable_thinking: false}}`."""

    @property
    def key(self) -> str:
        return os.environ.get(KEY_VARIABLE, "").strip()

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys(cls, value: Any) -> Any:
        """Here, because an error of the field itself would repeat its value."""
        if isinstance(value, dict) and {*"@?"} & {*str(value.get("url"))}:
            raise ValueError(f"url may hold no key or query. Put the key in {KEY_VARIABLE}")
        return value

    @field_validator("url")
    @classmethod
    def tidy_url(cls, typed: str) -> str:
        url = typed.strip().rstrip("/").removesuffix("/chat/completions")
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("should be an address such as http://gpu-1:8000/v1")
        _ = parts.port  # which raises for one that is no number
        return url if parts.path else f"{url}/v1"
