"""The files of a request: taking a form apart, and weighing pictures before any is decoded."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import Request

from scoreguard.errors import InputError, UnreadableImageError
from scoreguard.images.decode import Picture, opened, readable_formats
from scoreguard.images.image_set import ImageSet, Label
from scoreguard.images.readings import frame_areas

MAX_FILES = 1000
PICTURES_A_REQUEST = 10
"""A request may hold as many pixels as this many of the largest picture."""
_LONGEST_NOTE, _LONGEST_HEADERS = 256, 8192
_SLICE_BYTES, _TURN_SECONDS = 2**14, 0.005
# These wrap other pictures, whose size their own header does not tell.
_CONTAINERS = {"ICO", "ICNS", "CUR", "BLP", "IPTC"}
_SMALL_PIXELS = 2**18

Lane = tuple[bool, bool]
"""Whether a request holds a large picture, and whether an animated one."""
LIGHT: Lane = (False, False)
LARGE: Lane = (True, False)


@dataclass
class Upload:
    name: str
    content: bytes
    is_note: bool = False
    """A form field that holds a few words, and so no picture."""


@dataclass
class _Form:
    uploads: list[Upload] = field(default_factory=list)
    headers: bytearray = field(default_factory=bytearray)
    data: list[bytes] = field(default_factory=list)
    is_whole: bool = False

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._header(data[start:end].lower()),
            "on_header_value": lambda data, start, end: self._value(data[start:end]),
            "on_header_end": lambda: self._header(b"\n"),
            "on_part_data": lambda data, start, end: self.data.append(data[start:end]),
            "on_part_end": self._end_part,
            "on_end": lambda: setattr(self, "is_whole", True),
        }

    def _header(self, text: bytes) -> None:
        self.headers += text
        if len(self.headers) > _LONGEST_HEADERS:
            raise ValueError(f"a part's headers are over {_LONGEST_HEADERS} bytes")

    def _value(self, text: bytes) -> None:
        self._header(text if b":" in self.headers.rpartition(b"\n")[2] else b":" + text)

    def _end_part(self) -> None:
        if len(self.uploads) == MAX_FILES:
            raise InputError(f"the form has more parts than the limit of {MAX_FILES}")
        headers = dict(line.partition(b":")[::2] for line in bytes(self.headers).split(b"\n"))
        options = parse_options_header(headers.get(b"content-disposition", b""))[1]
        name, content = options.get(b"filename", options.get(b"name", b"")), b"".join(self.data)
        is_note = (
            b"filename" not in options
            and not headers.get(b"content-type", b"").startswith(b"image/")
            and len(content) <= _LONGEST_NOTE
            and "\N{REPLACEMENT CHARACTER}" not in (text := content.decode(errors="replace"))
            and text.isprintable()
        )
        self.uploads.append(Upload(name.decode(errors="replace"), content, is_note))
        self.headers, self.data = bytearray(), []


async def read_uploads(request: Request) -> list[Upload]:
    """Every part of a form, under any field names, or else the body as one image."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind.lower() != b"multipart/form-data":
        return [Upload("", await request.body())]
    form, spent = _Form(), 0.0
    try:
        parser = MultipartParser(options.get(b"boundary", b""), form.callbacks())
        async for chunk in request.stream():
            for start in range(0, len(chunk), _SLICE_BYTES):
                began = time.perf_counter()
                parser.write(chunk[start : start + _SLICE_BYTES])
                # Some bytes parse slowly, and others must get as much time as they take.
                if (spent := spent + time.perf_counter() - began) > _TURN_SECONDS:
                    await asyncio.sleep(4 * spent)
                    spent = 0
        if not form.is_whole:
            raise ValueError("it ends before its last boundary")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the form is malformed ({error})") from error
    return form.uploads


def weigh(contents: Sequence[bytes], max_pixels: int) -> tuple[ImageSet, Lane]:
    """The pictures, with those over `max_pixels` as unreadable, from their headers alone."""
    formats = tuple(name for name in readable_formats() if name not in _CONTAINERS)
    errors: dict[int, str] = {}
    total, is_large, is_animated = 0, False, False
    for row, content in enumerate(contents):
        try:
            with opened(content, formats) as image:
                # Decoding JPEG takes half the memory of the other formats, or less.
                is_jpeg = image.format in ("JPEG", "MPO")
                areas = [area // (1 + is_jpeg) for area in frame_areas(image)]
        except UnreadableImageError as error:
            errors[row] = str(error)
            continue
        if (total := total + sum(areas)) > PICTURES_A_REQUEST * max_pixels:
            raise HTTPException(
                413, f"the request is over the limit of {PICTURES_A_REQUEST * max_pixels:,} pixels"
            )
        if max(areas) > max_pixels:
            limit = max_pixels * (1 + is_jpeg)
            errors[row] = f"it is over this server's limit of {limit:,} pixels (--max-megapixels)"
            continue
        is_large |= max(areas) > _SMALL_PIXELS
        is_animated |= len(areas) > 1

    def fetch(row: int) -> tuple[Picture, Label]:
        if row in errors:
            raise UnreadableImageError(errors[row])
        return contents[row], None

    return ImageSet(len(contents), fetch), (is_large, is_animated)
