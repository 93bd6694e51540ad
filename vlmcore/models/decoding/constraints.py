"""Answers that are valid under a JSON Schema. llguidance says which tokens may come next."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonschema import SchemaError, ValidationError, validate
from jsonschema.validators import validator_for
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from vlmcore.encodings import decoded
from vlmcore.errors import InputError, RowError

_LARGEST = 2**20
_SPACE = {"whitespace_pattern": r"[ \n\t]{1,40}"}
_CLOSERS = b'"}],:0123456789'  # tried in this order, and then any other byte
_LONGEST_CLOSING = 100_000


def read_schema(path: Path) -> str:
    """As JSON text, with its keys in their order, which answers follow."""
    if not path.is_file() or path.stat().st_size > _LARGEST:
        raise InputError(f"{path} is not a file of up to {_LARGEST // 2**20} MiB")
    try:
        schema = json.loads(decoded(path.read_bytes(), str(path)))
        if not isinstance(schema, dict):
            raise InputError(f"{path} should hold one object, which is a JSON Schema")
        validator_for(schema).check_schema(schema)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    except SchemaError as error:
        raise InputError(
            f"{path} is no JSON Schema at {error.json_path}: {error.message}"
        ) from None
    has_failed, problems = LLMatcher.validate_grammar_with_warnings(
        _grammar(text := json.dumps(schema))
    )
    if has_failed or problems:
        raise InputError(f"{path} cannot be enforced: {' '.join(problems[0].split())[:300]}")
    return text


def made_valid(schema: str, answer: str, is_cut: bool) -> str:
    """One that was cut is closed at once, with the least that its schema still requires."""
    if is_cut:
        answer = _closed(schema, answer)
    try:
        validate(json.loads(answer), json.loads(schema))
    except (ValueError, ValidationError) as error:
        cause = getattr(error, "message", error)
        raise RowError(f"its answer does not fit the schema: {cause!s:.200}") from None
    return answer


class Constraint:
    """A schema over one model's tokens. Each answer that is being written has a number."""

    def __init__(self, schema: str, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        self._first = LLMatcher(_tokens(tokenizer, tuple(stop_ids)), _grammar(schema), log_level=0)
        self._answers: list[LLMatcher] = []

    def begin(self, count: int) -> range:
        self._answers += [self._first.deep_copy() for _ in range(count)]
        return range(len(self._answers) - count, len(self._answers))

    def masked(self, logits: Tensor, answers: Sequence[int | None]) -> Tensor:
        """logits [answers, vocabulary]. None stands for one that has ended."""
        allowed = np.zeros(logits.shape, bool)
        for row, number in zip(allowed, answers, strict=True):
            if number is None:
                row[:] = True
                continue
            if (matcher := self._answers[number]).is_error():
                raise RowError(f"the schema could not be followed: {matcher.get_error():.200}")
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            row[:] = np.unpackbits(bits, count=len(row), bitorder="little")
        return logits.where(torch.from_numpy(allowed).to(logits.device), -torch.inf)

    def advance(self, tokens: Tensor, answers: Sequence[int | None]) -> None:
        for token, number in zip(tokens.tolist(), answers, strict=True):
            if number is not None and not self._answers[number].is_stopped():
                self._answers[number].consume_token(token)


def _grammar(schema: str) -> str:
    try:
        return LLMatcher.grammar_from_json_schema(schema, overrides=_SPACE)  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(f"the schema cannot be enforced: {error}") from None


@lru_cache(maxsize=4)
def _tokens(tokenizer: Any, stop_ids: tuple[int, ...]) -> LLTokenizer:
    return from_tokenizer(tokenizer, eos_token=list(stop_ids))


def _closed(schema: str, answer: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), _grammar(schema), log_level=0)
    text = bytearray(answer.encode())
    del text[matcher.try_consume_tokens(list(text)) :]  # half a character may have been cut off
    for _ in range(_LONGEST_CLOSING):
        if matcher.is_accepting() or matcher.is_error():
            break
        allowed = matcher.compute_logit_bias()
        choices = (byte for byte in (*_CLOSERS, *range(33, 256), 32) if allowed[byte])
        if (byte := next(choices, None)) is None or not matcher.consume_token(byte):
            break
        text.append(byte)
    return text.decode(errors="replace")
