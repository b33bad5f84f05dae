"""Recognizing video container formats by content, and detecting truncated files."""

import os
import re
import struct
from typing import IO

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
_MP4_MEDIA_BOXES = (b"moov", b"mdat", b"moof")  # cameras append other data that is not a box
_STILL_IMAGE_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avif", b"avis", b"crx")  # HEIF, AVIF, raw
_EBML_ID, _SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"  # Matroska elements
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF  # the placeholder of a writer that did not fill in the size
_GIF_SIGNATURES, _GIF_TRAILER = (b"GIF87a", b"GIF89a"), b"\0;"
_MAX_GIF_PADDING_BYTES = 1024  # after the trailer
_CLUSTER_ID = b"\x1f\x43\xb6\x75"  # the Matroska element that holds frames
_ASF_HEADER_ID = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_DATA_ID = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")
_TS_SYNC_BYTE, _TS_PROBE_PACKETS = 0x47, 4
_TS_PACKET_LAYOUTS = ((188, 0), (192, 4))  # the size and the sync byte's offset: plain; AVCHD
_DV_FRAME_BYTES = (120_000, 144_000)  # NTSC and PAL
_PREFIX_BYTES = 1024  # holds `_TS_PROBE_PACKETS` packets
_START_CODE = rb"\0?\0\0\x01"
# FFmpeg's name of each format that a regular expression recognizes at the start of the file.
_SIGNATURES = {
    "matroska": re.escape(_EBML_ID),
    "avi": rb"RIFF....AVI ",
    "asf": re.escape(_ASF_HEADER_ID),
    "flv": rb"FLV\x01",
    "ogg": rb"OggS",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
    "dv": rb"\x1f\x07\0[\x3f\xbf]",
    "dhav": rb"DHAV|DAHUA",
    "yuv4mpegpipe": rb"YUV4MPEG2",
    "mpeg": _START_CODE + rb"\xba",
    "mpegvideo": _START_CODE + rb"\xb3",
    "h264": _START_CODE + rb"[\x09\x06\x27\x47\x67]",  # a delimiter, SEI or parameter set
    "hevc": _START_CODE + rb"[\x40\x46]\x01",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()),
    re.DOTALL,
)
_IMAGE_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"BM", b"RIFF", b"P")  # pixels may mimic sync bytes


def detect_video_format(file: IO[bytes]) -> str | None:
    """Return FFmpeg's name of the format, or None. Only self-contained formats are recognized."""
    file.seek(0)
    prefix = file.read(_PREFIX_BYTES)
    if prefix[4:8] in _MP4_FIRST_BOXES:
        return None if prefix[8:].startswith(_STILL_IMAGE_BRANDS) else "mov"
    if prefix.startswith(_GIF_SIGNATURES):
        from PIL.GifImagePlugin import GifImageFile

        file.seek(0)
        return "gif" if GifImageFile(file).is_animated else None
    if match := _SIGNATURE.match(prefix):
        return match.lastgroup
    is_image = prefix.startswith(_IMAGE_SIGNATURES)
    return "mpegts" if not is_image and _get_ts_packet_size(prefix) else None


def is_truncated(file: IO[bytes], video_format: str) -> bool:
    """Compare the declared and actual sizes. FFmpeg silently treats EOF as the video's end."""
    size = file.seek(0, os.SEEK_END)
    if video_format == "gif":
        tail = _read_at(file, max(size - _MAX_GIF_PADDING_BYTES, 0), _MAX_GIF_PADDING_BYTES)
        return not tail.rstrip(b"\0\r\n ").endswith(_GIF_TRAILER)
    if video_format == "mpegts":
        return bool(size % _get_ts_packet_size(_read_at(file, 0, _PREFIX_BYTES)))
    if video_format == "dv":
        return all(size % frame_size for frame_size in _DV_FRAME_BYTES)
    read_size = {
        "mov": _read_mp4_size,
        "matroska": _read_matroska_size,
        "avi": _read_riff_size,
        "asf": _read_asf_size,
        "flv": _read_flv_size,
        "ogg": _read_ogg_size,
    }.get(video_format)
    return bool(read_size and read_size(file) > size)


def _get_ts_packet_size(prefix: bytes) -> int:
    """Return 0 unless `prefix` is the start of an MPEG transport stream."""
    expected = bytes([_TS_SYNC_BYTE] * _TS_PROBE_PACKETS)
    return next((n for n, at in _TS_PACKET_LAYOUTS if prefix[at::n].startswith(expected)), 0)


def _read_mp4_size(file: IO[bytes]) -> int:
    offset = end = 0
    while len(header := _read_at(file, offset, 16)) == 16:
        size, box_type, large_size = struct.unpack(">I4sQ", header)
        size = large_size if size == 1 else size
        if size < 8 or not box_type.isalnum():  # a size of 0 means the rest of the file
            break
        offset += size
        end = offset if box_type in _MP4_MEDIA_BOXES else end
    return end


def _read_riff_size(file: IO[bytes]) -> int:
    end = 0
    while len(header := _read_at(file, end + end % 2, 8)) == 8 and header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size in (0, _UNKNOWN_RIFF_SIZE):
            break
        end += end % 2 + 8 + size
    return end


def _read_asf_size(file: IO[bytes]) -> int:
    header_size = int.from_bytes(_read_at(file, 16, 8), "little")
    data = _read_at(file, header_size, 24)
    return header_size + (int.from_bytes(data[16:], "little") if data[:16] == _ASF_DATA_ID else 0)


def _read_flv_size(file: IO[bytes]) -> int:
    end = int.from_bytes(_read_at(file, 5, 4)) + 4
    while (header := _read_at(file, end, 4)) and header[0]:
        end += 11 + int.from_bytes(header[1:]) + 4  # a tag's header, its data and a back pointer
    return end


def _read_ogg_size(file: IO[bytes]) -> int:
    end = 0
    while (header := _read_at(file, end, 27)).startswith(b"OggS"):
        segment_count = header[-1]
        end += 27 + segment_count + sum(_read_at(file, end + 27, segment_count))
    return end


def _read_matroska_size(file: IO[bytes]) -> int:
    """Sum the elements' sizes, and descend into those of unknown size, as in a live recording."""
    end = 0
    while header := _read_at(file, end, 12):
        id_width = 9 - header[0].bit_length()  # both fields mark their width by the first set bit
        if id_width > 4:  # padding after the last element
            break
        size_width = 9 - header[id_width].bit_length() if id_width < len(header) else 1
        unknown_size = 2 ** (7 * size_width) - 1
        size = int.from_bytes(header[id_width : id_width + size_width]) & unknown_size
        end += id_width + size_width
        if size == unknown_size and header[:id_width] in (_SEGMENT_ID, _CLUSTER_ID):
            continue
        end += size
        if size and header[:id_width] == _SEGMENT_ID:
            break
    return end


def _read_at(file: IO[bytes], offset: int, byte_count: int) -> bytes:
    if offset >= file.seek(0, os.SEEK_END):
        return b""
    file.seek(offset)
    return file.read(byte_count)
