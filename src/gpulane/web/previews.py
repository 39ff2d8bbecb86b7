"""Tell from a file's first bytes how a page can show it. Its name alone decides nothing."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

from msgspec import Struct

from gpulane.web.rendering import terminal_text

TEXT_BYTES = 128 << 10
IMAGE_BYTES = 8 << 20
_IMAGES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
}
_SVG_ROOT = re.compile(rb"<svg\s[^>]*\bxmlns\s*=")  # without that, no browser draws it
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
_MOST_CONTROLS = 0.1  # of a text's characters


class FilePreview(Struct, frozen=True):
    """An image's type, a text's start, both for SVG, or neither for any other file."""

    image_type: str | None = None
    text: str | None = None
    is_cut: bool = False


def start_of(chunks: Iterator[bytes]) -> bytes:
    """Read until there is more than a page shows as text, or to the end."""
    start = b""
    while len(start) <= TEXT_BYTES and (chunk := next(chunks, None)) is not None:
        start += chunk
    return start


def preview_of(name: str, start: bytes) -> FilePreview:
    """How to show the file that begins with `start`, as `start_of` gives it."""
    for image_type, signature in _IMAGES.items():
        if signature.match(start):
            return FilePreview(image_type)
    is_cut = len(start) > TEXT_BYTES
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")(errors="replace")
    text = decoder.decode(start[:TEXT_BYTES], final=not is_cut)
    if "\0" in text or len(_CONTROLS.findall(text)) > max(_MOST_CONTROLS * len(text), 2):
        return FilePreview()
    if "\n" not in text:  # its lines end as on old Macs, and are no progress bar to be redrawn
        text = text.replace("\r", "\n")
    is_svg = name.lower().endswith(".svg") and _SVG_ROOT.search(start)
    return FilePreview("image/svg+xml" if is_svg else None, terminal_text(text), is_cut)
