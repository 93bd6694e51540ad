"""A model's answers from an OpenAI-compatible server, such as vLLM's."""

import io
import json
import logging
import re
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from threading import Event
from typing import Any, NamedTuple

import pyarrow as pa
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    retry_if_result,
    sleep_using_event,
    stop_after_attempt,
    stop_when_event_set,
)

from vlmcore.config.fields import KEYS_VARIABLE
from vlmcore.config.server import Server
from vlmcore.data.examples import Example, Examples
from vlmcore.data.images import StoredImage, load
from vlmcore.data.rows import Image, Turn
from vlmcore.errors import InputError, RowError, RunError, describe
from vlmcore.hashing import digest, seed_from
from vlmcore.models.decoding.constraints import made_valid
from vlmcore.precompute.computation import RowByRow
from vlmcore.store.tables import Value

ANSWER_SCHEMA = pa.schema([("answer", pa.string()), ("cut", pa.bool_())])
_OF_THE_ROW = (400, 413, 422)
_REMEDIES = {
    401: f"Give its key as {KEYS_VARIABLE}={{1}}=KEY.",
    403: f"Give a key that may use this model, as {KEYS_VARIABLE}={{1}}=KEY.",
    404: "Check {0}: its address mostly ends in /v1, and its model must be served.",
    429: "Lower {0}.concurrency.",
}
_LONGEST_CAUSE, _LARGEST_PNG = 300, 2**20
_NO_THINKING = "{chat_template_kwargs: {enable_thinking: false}}"
_UNSHAPED = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
_NOT_OPENAIS = _UNSHAPED.keys() - {"top_p"}  # suspected, if a refusal names nothing
_NO_TEXT = ("content_filter", "tool_calls", "function_call")  # and so it would be the next time

log = logging.getLogger(__name__)


def require_client(setting: str) -> None:
    if not find_spec("openai"):
        raise InputError(f"{setting} needs openai: pip install 'vlmflow[server]'")


def as_messages(turns: Sequence[Turn], system_prompt: str | None) -> str:
    """As JSON, with `null` for each image, whose pixels are not stored twice."""
    if any(turn.calls or turn.tools or turn.role == "tool" for turn in turns):
        raise RowError("it has tools, which are not sent to a server")
    if system_prompt and turns[0].role != "system":
        turns = [Turn("system", (system_prompt,)), *turns]
    return json.dumps(
        [
            [turn.role, [None if isinstance(x, Image) else str(x) for x in turn.parts]]
            for turn in turns
        ]
    )


@dataclass
class ServerAnswers(RowByRow):
    """A request is tried again after 408, 409, 429, a 5xx or a lost connection.

    Only an answer that ends on `stop` is whole, and one that ends on `length` is cut. Any other
    ending, such as `abort` or none, leaves a fragment, which is never stored.
    """

    name = "server_answers"
    version = 3
    schema = ANSWER_SCHEMA

    server: Server
    setting: str  # the section that names it
    max_new_tokens: int | None  # by default as many as the server allows
    temperature: float
    seed: int
    session: str | None  # stands for the weights, where `server.revision` does not
    needs_text: bool = True  # else an empty or withheld answer is stored as empty
    json_schema: str | None = None
    _is_down: bool = False
    _refused: set[str] = field(default_factory=set)  # the parameters that this server does not take
    _asking: "_Asking | None" = None

    @property
    def settings(self) -> dict[str, Any]:
        server, section = self.server, self.setting.partition(".")[0]
        own: dict[str, Any] = {"server.model": server.model, "max_new_tokens": self.max_new_tokens}
        own |= {"temperature": self.temperature, "server.revision": server.revision}
        own["server.session"] = None if server.revision else self.session
        own |= {"server.extra_body": server.extra_body} if server.extra_body else {}
        own |= {"schema": digest(self.json_schema)} if self.json_schema else {}
        # Two servers may have one name for different weights, in one run too.
        own |= {} if server.revision else {"server.url": server.url}
        seed = {"seed": self.seed} if self.temperature else {}
        return seed | {f"{section}.{name}": value for name, value in own.items()}

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 4 * (self.max_new_tokens or 128)] * len(examples)

    def each(self, examples: Iterable[Example]) -> Iterator[Value | RowError]:
        # Once one shard has waited in vain, the others need not each do so.
        self._asking = asking = _Asking(self.server, 0 if self._is_down else self.server.retries)
        try:
            for row in examples:
                asking.waiting.append((row["key"], asking.threads.submit(self.ask, asking, row)))
                # More than can be under way, so that one long answer leaves no thread idle.
                if len(asking.waiting) >= 8 * self.server.concurrency:
                    yield asking.waiting.popleft()[1].result()
            while asking.waiting:
                yield asking.waiting.popleft()[1].result()
        finally:
            asking.stop()

    def salvage(self) -> dict[str, Value]:
        if not (asking := self._asking):
            return {}
        asking.stop()
        ended = ((key, own) for key, own in asking.waiting if not own.cancelled())
        found = ((key, own.result()) for key, own in ended if not own.exception())
        return {key: value for key, value in found if not isinstance(value, RowError)}

    def ask(self, asking: "_Asking", row: Example) -> Value | RowError:
        import openai

        trying = Retrying(
            retry=retry_if_exception(_may_pass) | retry_if_result(_is_a_fragment),
            stop=stop_after_attempt(1 + asking.retries) | stop_when_event_set(asking.stopped),
            wait=partial(_pause, self.server.seconds),
            sleep=sleep_using_event(asking.stopped),
            retry_error_callback=lambda tries: tries.outcome and tries.outcome.result(),
        )
        try:
            reply = trying(self._request, asking.client, row)
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            status = getattr(error, "status_code", None)
            cause = " ".join(describe(error).replace(asking.key or "\0", "…").split())[
                :_LONGEST_CAUSE
            ]
            if status in _OF_THE_ROW:
                return RowError(f"the server refused it: {cause}")
            self._is_down = self._is_down or not asking.stopped.is_set()
            remedy = _REMEDIES.get(status or 0, "Check that it is up, and serves OpenAI's API.")
            remedy = remedy.format(self.setting, self.server.url)
            raise RunError(f"{self.server.url} gave no answer ({cause}). {remedy}") from None
        self._is_down = False
        return self._value(reply)

    def _value(self, reply: "_Reply") -> Value | RowError:
        text, thought, ending = reply
        if _is_a_fragment(reply):
            return RowError(f"the server never finished its answer (it ended on {ending!r:.40})")
        if ending in ("stop", "length") and self.json_schema:
            try:
                answer = made_valid(self.json_schema, text, ending == "length")
            except RowError as error:
                return RowError(f"{error}. The server may not obey response_format")
            return {"answer": answer, "cut": ending == "length"}
        if ending in ("stop", "length") and text:
            answer = f"<think>\n{thought}\n</think>\n\n{text}" if thought else text
            return {"answer": answer, "cut": ending == "length"}
        if not self.needs_text:
            return {"answer": "", "cut": ending == "length"}
        if ending == "length":
            section = self.setting.partition(".")[0]
            return RowError(
                f"the model was still thinking after {self.max_new_tokens:,} tokens. Raise "
                f"{section}.max_new_tokens, or set {self.setting}.extra_body to {_NO_THINKING}"
            )
        return RowError(f"the server's answer is empty or withheld (it ended on {ending!r})")

    def _request(self, client: Any, row: Example) -> "_Reply":
        """A parameter that the server refuses is left out from then on, if that helps."""
        import openai

        messages, own = _with_images(row["messages"], row["images"]), self.server.extra_body
        if self.json_schema:
            form = {"name": "answer", "schema": json.loads(self.json_schema), "strict": True}
            own = {"response_format": {"type": "json_schema", "json_schema": form}} | own
        refused = set(self._refused)
        while True:
            body = self._parameters(row, refused)
            try:
                reply = client.chat.completions.create(
                    model=self.server.model, messages=messages, extra_body=body | own
                )
                break
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                ours = body.keys() - own.keys()
                if not (named := _named_in(error.message, ours) or ours & _NOT_OPENAIS):
                    raise
                refused |= named
        if "temperature" in refused - self._refused:
            log.warning("%s takes no temperature, and samples at its own", self.server.model)
        self._refused = self._refused | refused
        message, ending = reply.choices[0].message, reply.choices[0].finish_reason
        thought = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)
        return _Reply(_tidy(message.content), _tidy(thought), ending)

    def _parameters(self, row: Example, refused: Set[str]) -> dict[str, Any]:
        """vLLM would take any that is left out from the model's config, which may be greedy."""
        limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        own = {limit: self.max_new_tokens, "temperature": self.temperature, **_UNSHAPED}
        own["seed"] = seed_from(self.seed, row["key"]) % 2**31
        return {name: x for name, x in own.items() if name not in refused and x is not None}


class _Reply(NamedTuple):
    text: str
    thought: str
    ending: object


class _Asking:
    """One shard's requests."""

    def __init__(self, server: Server, retries: int) -> None:
        import openai

        self.key, self.retries, self.stopped = server.key, retries, Event()
        self.client = openai.OpenAI(
            base_url=server.url, api_key=self.key or "none", max_retries=0, timeout=server.seconds
        )
        if not server.is_openai:  # OpenAI's account is no other server's concern
            self.client.organization = self.client.project = None
        self.threads = ThreadPoolExecutor(server.concurrency)
        self.waiting: deque[tuple[str, Future[Value | RowError]]] = deque()

    def stop(self) -> None:
        """Requests that are under way go on, since they are paid for."""
        self.stopped.set()
        self.threads.shutdown(wait=False, cancel_futures=True)


def _may_pass(error: BaseException) -> bool:
    import openai

    status = getattr(error, "status_code", 0)
    return (
        isinstance(error, openai.APIConnectionError) or status in (408, 409, 429) or status >= 500
    )


def _pause(longest: float, tries: RetryCallState) -> float:
    """As `Retry-After` says, or twice as long each time. A limit's window is mostly a minute."""
    response = getattr(tries.outcome and tries.outcome.exception(), "response", None)
    if response is None:
        return min(8, 0.25 * 2**tries.attempt_number)
    with suppress(KeyError, ValueError):
        return max(0.0, min(longest, float(response.headers["Retry-After"])))
    first, most = (1, 60) if response.status_code == 429 else (0.25, 8)
    return min(most, first * 2**tries.attempt_number)


def _named_in(message: str, parameters: Set[str]) -> set[str]:
    """The limit is never left out. It goes by its other name, if the message has that."""
    words = set(re.findall(r"\w+", message))
    limit = {"max_tokens"} if "max_completion_tokens" in words else set()
    return {*parameters} & (words - {"max_tokens", "max_completion_tokens"} | limit)


def _tidy(text: object) -> str:
    return text.strip().encode(errors="replace").decode() if isinstance(text, str) else ""


def _with_images(messages: str, images: list[StoredImage]) -> list[dict[str, Any]]:
    remaining, found = iter(images), []
    for role, parts in json.loads(messages):
        content: Any = [_image(next(remaining)) if x is None else _text(x) for x in parts]
        found.append({"role": role, "content": content if None in parts else "".join(parts)})
    return found


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def as_png(image: StoredImage) -> bytes:
    """Upright and in RGB, as the run's model sees it, whatever a server would make of the file."""
    load(image).save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


def _image(image: StoredImage) -> dict[str, Any]:
    """A photo as a PNG would be past many servers' limits."""
    kind, content = "png", as_png(image)
    if len(content) > _LARGEST_PNG:
        load(image).save(smaller := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        kind, content = "jpeg", smaller.getvalue()
    address = f"data:image/{kind};base64,{b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}


def _is_a_fragment(reply: _Reply) -> bool:
    return reply.ending not in ("stop", "length", *_NO_TEXT)
