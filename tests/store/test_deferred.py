"""Deferred tensors, and the files that are written and read a piece at a time."""

import tempfile
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from vlmcore.errors import DamagedError
from vlmcore.hashing import digest_file
from vlmcore.store.deferred import Deferred, forget, mapped, read
from vlmcore.store.tensor_files import TensorPiece, read_pieces, write_pieces, write_tensors

CHANGES = {
    "cast": lambda x: x.bfloat16().float(),
    "transpose": lambda x: x.transpose(0, -1),
    "contiguous": lambda x: x.contiguous(),
    "stack": lambda x: torch.stack([x, x * 2]),
    "cat": lambda x: torch.cat([x, x + 1], -1),
    "chunk": lambda x: x.chunk(2, -1)[-1],
    "reshape": lambda x: x.reshape(1, -1),
    "index": lambda x: x[None][0][...],
}
SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=3)


@given(SHAPES, st.lists(st.sampled_from([*CHANGES]), max_size=5), st.data())
def test_any_range_of_any_conversion_is_that_of_the_real_tensor(shape, changes, data):
    real = torch.randn(shape)
    put_off = mapped(real)
    for name in changes:
        real, put_off = CHANGES[name](real), CHANGES[name](put_off)
    span = slice(*sorted(data.draw(st.integers(0, real.numel())) for _ in range(2)))
    assert isinstance(put_off, Deferred) and torch.equal(read(put_off), real)
    assert torch.equal(read(put_off, span), real.flatten()[span])


def test_a_cast_reads_only_the_range_and_a_tensor_that_is_cut_up_is_read_once():
    asked, real = [], torch.randn(4, 3)
    counted = Deferred(real, lambda span: asked.append(span) or read(real, span))
    read(counted.bfloat16().detach(), slice(2, 5))
    assert asked == [slice(2, 5)]
    assert torch.equal(torch.stack([*map(read, counted.unbind())]), real)
    assert asked[1:] == [None]
    forget()


def test_it_works_with_real_tensors_and_refuses_to_change():
    real = torch.randn(3, 3)
    put_off = mapped(real)
    assert torch.equal(torch.ones(3) @ put_off, real.sum(0)) and put_off[0, 0].item() == real[0, 0]
    with pytest.raises(TypeError, match="in place"):
        put_off[0] = 1
    with pytest.raises(TypeError, match="in place"):
        put_off.data = real[:2]
    put_off.data = put_off * 2
    assert torch.equal(read(put_off), real * 2)


def test_a_file_has_the_bytes_that_the_library_writes(tmp_path):
    tensors = {"b": torch.randn(3, 2).bfloat16(), "é": torch.randn(5), "a": torch.randn(2, 2).T}
    tensors |= {"ids": torch.arange(3), "no": torch.zeros(0, 2), "on": torch.tensor(True)}
    save_file({n: x.contiguous() for n, x in tensors.items()}, tmp_path / "a", {"format": "pt"})
    facts = write_tensors(tmp_path / "b", tensors | {"b": mapped(tensors["b"])}, {"format": "pt"})
    assert (tmp_path / "b").read_bytes() == (content := (tmp_path / "a").read_bytes())
    assert facts == {"bytes": len(content), "checksum": digest_file(tmp_path / "a")}


@given(SHAPES, st.data())
def test_pieces_that_were_cut_anywhere_give_any_range(shape, data):
    whole = torch.randn(shape)
    places = st.integers(0, whole.numel())
    cuts = [0, *sorted(data.draw(st.lists(places, max_size=4))), whole.numel()]
    span = slice(*sorted(data.draw(places) for _ in range(2)))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(len(cuts) - 1)]
        for path, (start, stop) in zip(paths, pairwise(cuts), strict=True):
            write_pieces(path, {"w": TensorPiece(whole.shape, start, whole.flatten()[start:stop])})
        found = read_pieces(reversed(paths))["w"]
        assert torch.equal(read(found), whole)
        assert torch.equal(read(found, span), whole.flatten()[span])


def test_a_piece_that_is_missing_is_never_read_as_zeros(tmp_path):
    write_pieces(tmp_path / "0", {"w": TensorPiece(torch.Size([2, 2]), 0, torch.ones(3))})
    with pytest.raises(DamagedError, match="pieces of w"):
        read_pieces([tmp_path / "0"])
