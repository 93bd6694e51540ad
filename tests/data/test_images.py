import base64
import io
import struct
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from PIL.PngImagePlugin import PngInfo

from tests.support.vision import picture
from vlmcore.data import limits
from vlmcore.data.images import ImageReader, load
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Image, Row, Turn
from vlmcore.data.sources import DataFile
from vlmcore.errors import ChangedError, RowError

PICTURE = picture(80, 60)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(source, root=None, allow_urls=False):
        read.place = Place(DataFile(tmp_path / "rows.json", "rows.json"), 1)
        return ImageReader(root, allow_urls, shortest_side=56).read(Image(source), read.place)

    return read


@pytest.fixture
def server(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_every_source_gives_the_same_image(tmp_path, read, server):
    path = tmp_path / "my images" / "é.png"
    path.parent.mkdir()
    path.write_bytes(content := saved(PICTURE))
    images = [
        *map(read, ("my images/é.png", "my images\\é.png", str(path), path.as_uri(), content)),
        read("é.png", root=str(path.parent)),
        read(f"data:image/png;base64,{base64.b64encode(content).decode()}"),
        read(f"{server}/my%20images/%C3%A9.png", allow_urls=True),
    ]
    assert len({image["digest"] for image in images}) == 1
    assert all(load(image).tobytes() == PICTURE.tobytes() for image in images)
    assert images[0]["content"] is None  # a file's pixels are not kept


def test_a_path_typed_on_windows_or_a_mac_finds_its_file(tmp_path, read, monkeypatch):
    (tmp_path / "Photos").mkdir()
    PICTURE.save(path := tmp_path / "Photos/Caf\u00e9.png")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("photos\\CAF\u00c9.PNG", "Photos/Cafe\u0301.png", "~/Photos/Caf\u00e9.png"):
        assert read(name)["path"] == str(path) and read.place.watched[str(path)]
    for name in ("a.png", "A.png"):
        PICTURE.save(tmp_path / name)
    assert read("A.png")["path"] == str(tmp_path / "A.png")
    with pytest.raises(RowError, match="there is no image"):
        read("a.PNG")
    with pytest.raises(RowError, match="on a Windows drive"):
        read("C:\\Users\\me\\a.png")


def test_an_address_needs_consent_and_its_secret_is_not_repeated(read, server):
    with pytest.raises(RowError, match=r"a\.png' is a web address\. Set data\.allow_urls"):
        read(f"{server}/a.png?signature=secret")
    with pytest.raises(RowError, match=r"a\.png' did not download: HTTP Error 404"):
        read(f"{server}/a.png?signature=secret", allow_urls=True)
    assert read.place.watched  # so the next run tries again


def test_exif_orientation_6_is_turned_upright(read):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    sideways = PICTURE.transpose(PIL.Image.Transpose.ROTATE_90)
    assert load(read(saved(sideways, exif=exif))).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "AVIF"])
def test_each_format_is_turned_once(read, kind):
    """Pillow turns a TIFF itself, and the others only when asked."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    sideways = PIL.Image.new("RGB", (60, 80), "black")
    sideways.paste("white", (0, 40, 60, 80))
    upright = load(read(saved(sideways, kind, exif=exif.tobytes())))
    assert upright.size == (80, 60)
    assert upright.getpixel((5, 30))[0] > 200 > 50 > upright.getpixel((75, 30))[0]


def test_faulty_or_large_metadata_costs_no_image(read):
    notes = PngInfo()
    notes.add_text("history", "x" * 2**21, zip=True)
    for content in (saved(PICTURE, pnginfo=notes), saved(PICTURE, exif=b"Exif\0\0not a table")):
        assert load(read(content)).tobytes() == PICTURE.tobytes()


def palette(transparent):
    image = PIL.Image.new("P", (60, 60), 1)
    image.putpalette([0, 0, 0, 200, 10, 20])
    return saved(image, **{"transparency": 1} if transparent else {})


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(PIL.Image.new("RGBA", (60, 60), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(PIL.Image.new("RGBA", (60, 60), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(PIL.Image.new("LA", (60, 60), (0, 0))), (255, 255, 255)),
        (palette(transparent=False), (200, 10, 20)),
        (palette(transparent=True), (255, 255, 255)),
        (saved(PIL.Image.new("CMYK", (60, 60), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(PIL.Image.fromarray(np.full((60, 60), 0x8000, np.uint16))), (128, 128, 128)),
        (saved(PIL.Image.new("1", (60, 60), 1)), (255, 255, 255)),
    ],
    ids=[
        "clear",
        "half clear",
        "grey alpha",
        "palette",
        "clear palette",
        "CMYK",
        "16-bit",
        "1-bit",
    ],
)
def test_every_mode_looks_as_a_viewer_shows_it(read, content, colour):
    assert load(read(content)).getpixel((5, 5)) == pytest.approx(colour, abs=2)


def test_a_tiny_image_is_scaled_up_and_a_thin_one_padded_with_white(read):
    assert load(read(saved(picture(10, 20)))).size == (56, 112)
    thin = load(read(saved(PIL.Image.new("RGB", (22700, 100), "black"))))
    assert thin.size == (22700, 115)
    assert (thin.getpixel((9, 0)), thin.getpixel((9, 57))) == ((255, 255, 255), (0, 0, 0))


def claiming_size(side):
    content = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is damaged, or is none of JPEG"),
        (saved(PICTURE, "JPEG")[:-900], "cannot be decoded.*truncated"),
        (saved(PICTURE)[:-900], "cannot be decoded.*truncated"),
        (b"\0\0\0\x18ftypheic", "is HEIC"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (saved(PIL.Image.new("1", (200_000, 1))), "past the limit of 120,000,000 pixels"),
        (claiming_size(12_000), "past the limit of 120,000,000 pixels"),
        (claiming_size(90_000), "past the limit of 120,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_rejected_by_name(tmp_path, read, content, reason):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(RowError, match=rf"a\.png' .*{reason}"):
        read("a.png")


def test_too_many_images_are_refused_before_any_is_read():
    with pytest.raises(RowError, match="257 images, past the limit"):
        ImageReader(None, False, 56).read_all(Row((Turn("user", (Image("a"),) * 257),)), None)


def test_the_images_stored_with_a_row_have_a_limit_together(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2 * len(content := saved(PICTURE)))
    with pytest.raises(RowError, match="the sum of its images is past the limit"):
        ImageReader(None, False, 56).read_all(Row((Turn("user", (Image(content),) * 3),)), None)


def test_an_image_that_changes_after_prepare_is_not_used(tmp_path, read):
    PICTURE.save(tmp_path / "a.png")
    image = read("a.png")
    for change in (picture(80, 60, seed=1).save, Path.unlink, Path.mkdir):
        change(tmp_path / "a.png")
        with pytest.raises(ChangedError, match=r"a\.png was changed .* afresh with `vlmflow run`"):
            load(image)
