"""Encode answers as JSON, or as typed arrays behind a JSON header."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from starlette.responses import JSONResponse, Response

from molpath_platform.viewer.errors import ViewerError

_ALIGNMENT_BYTES = 8
_LENGTH_FORMAT = struct.Struct("<I")
# Enough for the name, type, shape and offset of one array.
_MAX_ARRAY_ENTRY_BYTES = 128

type Json = dict[str, Any]
type PackedArrays = tuple[Json, Mapping[str, np.ndarray]]
"""A header, and the arrays that follow it by name."""


def build_error_response(error: ViewerError) -> Response:
    """Return the response that describes `error`."""
    return JSONResponse({"error": error.to_json()}, error.code.http_status)


def build_packed_response(packed: PackedArrays) -> Response:
    """Encode the header's length as a uint32, then the header, then each array, little-endian.

    The header's `arrays` gives the `dtype`, `shape` and `offset` of each array in the body. Offsets
    are aligned, so that the page can view the arrays without a copy.
    """
    header, arrays = packed
    max_header_bytes = len(json.dumps(header)) + _MAX_ARRAY_ENTRY_BYTES * (len(arrays) + 1)
    data_offset = _align_size(_LENGTH_FORMAT.size + max_header_bytes)
    offset = data_offset
    entries = {}
    chunks = []
    for name, array in arrays.items():
        entries[name] = {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        content = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        chunks.append(content.ljust(_align_size(len(content)), b"\0"))
        offset += len(chunks[-1])
    text = json.dumps(header | {"arrays": entries}, allow_nan=False).encode()
    prefix = (_LENGTH_FORMAT.pack(len(text)) + text).ljust(data_offset, b"\0")
    return Response(b"".join([prefix, *chunks]), media_type="application/octet-stream")


def encode_columns(frame: pl.DataFrame) -> Json:
    """Return the `row_count` of `frame`, and its `columns` as lists."""
    return {"row_count": len(frame), "columns": frame.to_dict(as_series=False)}


def _align_size(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
