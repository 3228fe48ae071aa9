"""Reads an inline image's size from its first bytes, with no image library."""

import binascii
import struct

# A JPEG's size follows its metadata, which may hold a thumbnail.
_JPEG_CHARACTERS = 128 * 1024
_JPEG_SEGMENTS = 64
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def image_pixels(source: str) -> int:
    """Width times height of a PNG, JPEG, GIF or WebP in base64 or a data URL; otherwise 0."""
    start = source.find(",", 0, 256) + 1 if source.startswith("data:") else 0
    length = _JPEG_CHARACTERS if source.startswith("/9j/", start) else 64
    try:
        width, height = _size(binascii.a2b_base64(source[start : start + length]))
    except (ValueError, struct.error):
        return 0
    return width * height


def _size(head: bytes) -> tuple[int, ...]:
    if head.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", head, 16)
    if head.startswith(b"GIF8"):
        return struct.unpack_from("<HH", head, 6)
    if head.startswith(b"\xff\xd8"):
        return _jpeg_size(head)
    if head.startswith(b"WEBPVP8 ", 8):
        return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", head, 26))
    if head.startswith(b"WEBPVP8L", 8):
        (bits,) = struct.unpack_from("<I", head, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if head.startswith(b"WEBPVP8X", 8):
        return tuple(int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
    return 0, 0


def _jpeg_size(head: bytes) -> tuple[int, int]:
    at = 2
    for _ in range(_JPEG_SEGMENTS):
        marker, length = struct.unpack_from(">xBH", head, at)
        if marker in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", head, at + 5)
            return width, height
        at += 2 + length
    return 0, 0
