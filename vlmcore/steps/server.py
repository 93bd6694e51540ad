"""A model's answers from an OpenAI-compatible server, such as vLLM's."""

import io
import json
import os
from base64 import b64encode
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import pyarrow as pa
from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_exponential

from vlmcore.config.server import KEY_VARIABLE, Server
from vlmcore.data.examples import Example, Examples
from vlmcore.data.images import StoredImage, load
from vlmcore.data.rows import Image, Turn
from vlmcore.errors import InputError, RowError, RunError, describe
from vlmcore.hashing import seed_from
from vlmcore.precompute.computation import RowByRow
from vlmcore.store.tables import Value

ANSWER_SCHEMA = pa.schema([("answer", pa.string()), ("cut", pa.bool_())])
_OF_THE_ROW = (400, 413, 422)
_REMEDIES = {
    401: f"Set {KEY_VARIABLE} to its key.",
    403: f"Set {KEY_VARIABLE} to a key that may use this model.",
    404: "Check {0}: its address mostly ends in /v1, and its model must be served.",
    429: "Lower {0}.concurrency.",
}
_LONGEST_CAUSE = 300
_NO_TEXT = ("content_filter", "tool_calls", "function_call")  # and so it would be the next time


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
    """OpenAI's own client tries again after 408, 409, 429, 5xx and a lost connection. It waits
    as `Retry-After` says, or else twice as long each time.

    Only an answer that ends on `stop` is whole, and one that ends on `length` is cut. Any other
    ending, such as `abort` or none, leaves a fragment, which is never stored.
    """

    name = "server_answers"
    version = 2
    schema = ANSWER_SCHEMA

    server: Server
    setting: str  # the section that names it
    max_new_tokens: int
    temperature: float
    seed: int
    session: str | None  # stands for the weights, where `server.revision` does not
    needs_text: bool = True  # else an empty or withheld answer is stored as empty
    _is_down: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        server, section = self.server, self.setting.partition(".")[0]
        own = {"server.model": server.model, "max_new_tokens": self.max_new_tokens}
        own |= {"temperature": self.temperature, "server.revision": server.revision}
        own["server.session"] = None if server.revision else self.session
        seed = {"seed": self.seed} if self.temperature else {}
        return seed | {f"{section}.{name}": value for name, value in own.items()}

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 4 * self.max_new_tokens] * len(examples)

    def each(self, examples: Iterable[Example]) -> Iterator[Value | RowError]:
        import openai

        key, server = os.environ.get(KEY_VARIABLE, "").strip(), self.server
        # Once one shard has waited in vain, the others need not each do so.
        retries = 0 if self._is_down else server.retries
        client = openai.OpenAI(
            base_url=server.url, api_key=key or "none", max_retries=retries, timeout=server.seconds
        )
        threads, asked = ThreadPoolExecutor(server.concurrency), deque[Future[Value | RowError]]()
        try:
            for row in examples:
                asked.append(threads.submit(self._ask, client, row, key))
                # More than can be under way, so that one long answer leaves no thread idle.
                if len(asked) >= 8 * server.concurrency:
                    yield asked.popleft().result()
            while asked:
                yield asked.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            client.close()

    def _ask(self, client: Any, row: Example, key: str) -> Value | RowError:
        asking = Retrying(
            retry=retry_if_result(_is_a_fragment),
            stop=stop_after_attempt(1 + self.server.retries),
            wait=wait_exponential(0.5, max=8),
            retry_error_callback=lambda tries: tries.outcome and tries.outcome.result(),
        )
        if isinstance(reply := asking(self._request, client, row, key), RowError):
            return reply
        text, ending = reply
        if _is_a_fragment(reply):
            return RowError(f"the server never finished its answer (it ended on {ending!r:.40})")
        if ending in ("stop", "length") and isinstance(text, str) and text.strip():
            answer = text.strip().encode(errors="replace").decode()
            return {"answer": answer, "cut": ending == "length"}
        if not self.needs_text:
            return {"answer": "", "cut": ending == "length"}
        return RowError(f"the server's answer is empty or withheld (it ended on {ending!r})")

    def _request(self, client: Any, row: Example, key: str) -> tuple[object, object] | RowError:
        """The answer's text, and why it ended."""
        import openai

        try:
            reply = client.chat.completions.create(
                model=self.server.model,
                messages=_with_images(row["messages"], row["images"]),
                max_tokens=self.max_new_tokens,
                temperature=self.temperature,
                seed=seed_from(self.seed, row["key"]) % 2**31,
            )
            text, ending = reply.choices[0].message.content, reply.choices[0].finish_reason
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            status = getattr(error, "status_code", None)
            cause = " ".join(describe(error).replace(key or "\0", "…").split())[:_LONGEST_CAUSE]
            if status in _OF_THE_ROW:
                return RowError(f"the server refused it: {cause}")
            self._is_down = True
            remedy = _REMEDIES.get(status or 0, "Check that it is up, and serves OpenAI's API.")
            remedy = remedy.format(self.setting)
            raise RunError(f"{self.server.url} gave no answer ({cause}). {remedy}") from None
        self._is_down = False
        return text, ending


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
    address = f"data:image/png;base64,{b64encode(as_png(image)).decode()}"
    return {"type": "image_url", "image_url": {"url": address}}


def _is_a_fragment(reply: tuple[object, object] | RowError) -> bool:
    return not isinstance(reply, RowError) and reply[1] not in ("stop", "length", *_NO_TEXT)
