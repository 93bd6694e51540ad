"""A model behind an OpenAI-compatible server."""

import os
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from vlmcore.config.fields import KEYS_VARIABLE, PathOrHubName, Section, is_address
from vlmcore.config.keys import Indirect, Inert

_OPENAI = "https://api.openai.com"


class Requests(Section):
    """How a server is asked."""

    concurrency: Inert[int] = Field(16, ge=1, le=1024)
    """Requests under way at once."""
    retries: Inert[int] = Field(6, ge=0, le=100)
    """Further tries of a request that was limited, failed, was aborted or got no answer."""
    seconds: Inert[PositiveFloat] = 600
    """How long to wait for one answer, or for a `Retry-After`."""
    extra_body: Indirect[dict[str, Any]] = Field(default_factory=dict)
    """Sent with each request, as in `{chat_template_kwargs: {enable_thinking: false}}`."""


class Server(Requests):
    """A model behind an OpenAI-compatible server."""

    url: Inert[str]
    """An OpenAI-compatible API, such as `http://gpu-1:8000/v1`. Its key is in `VLMFLOW_KEYS`."""
    model: Indirect[str] = Field(min_length=1)
    """As the server names it."""
    revision: Indirect[str | None] = Field(None, min_length=1)
    """Your name for the weights behind `model`. With it, other runs reuse the answers."""

    @classmethod
    def named(cls, name: str, **settings: Any) -> Self:
        url, _, model = name.partition("#")
        return cls(url=url, model=model, **settings)

    @property
    def is_openai(self) -> bool:
        return _origin(self.url) == _origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI)

    @property
    def key(self) -> str:
        """Only one that was given for this very scheme, host and port."""
        given = [x.partition("=")[::2] for x in os.environ.get(KEYS_VARIABLE, "").split(",")]
        given += [(self.url, os.environ.get("OPENAI_API_KEY", ""))] * self.is_openai
        return next((key.strip() for url, key in given if _origin(url) == _origin(self.url)), "")

    @field_validator("url")
    @classmethod
    def tidy_url(cls, typed: str) -> str:
        url = typed.strip().rstrip("/").removesuffix("/chat/completions")
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("should be an address such as http://gpu-1:8000/v1")
        _ = parts.port  # which raises for one that is no number
        return url if parts.path else f"{url}/v1"


def _origin(url: str) -> tuple[str, str]:
    scheme, place, *_ = urlsplit(url.strip().lower())
    return scheme, place.removesuffix(":443" if scheme == "https" else ":80")


def _model_or_server(name: Any, info: ValidationInfo) -> str:
    if not is_address(name):
        return TypeAdapter(PathOrHubName).validate_python(name, context=info.context)
    url, _, model = name.strip().partition("#")
    if not model:
        raise ValueError("should end in the server's name for it, as in http://host/v1#NAME")
    return f"{Server.tidy_url(url)}#{model}"


def as_server_section(address: str) -> dict[str, str]:
    url, _, model = address.strip().partition("#")
    return {"url": url} | ({"model": model} if model else {})


def _as_section(value: Any, info: ValidationInfo) -> Any:
    return as_server_section(_model_or_server(value, info)) if is_address(value) else value


ModelOrServer = Annotated[str, BeforeValidator(_model_or_server)]
NamedServer = Annotated[
    Server | None, BeforeValidator(_as_section, json_schema_input_type=str | Server | None)
]
"""A section, or `http://host:8000/v1#NAME`."""
