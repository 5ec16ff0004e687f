"""What frames hold. Fields may be appended, with defaults, without a new format version."""

from __future__ import annotations

import struct
import threading
from typing import Annotated, Any, TypeVar

import msgspec
import zstandard

MAX_SECTION_BYTES = 1 << 30
# Compressing what one call adds would save about a kilobyte, and add half to the cost of its progress frame.
_RAW_BYTES, _RAW_PROGRESS_BYTES = 512, 4096
# RFC 8878: the magic number, the descriptor, the size, and a block header of 3 bytes that says "last, raw, this long".
_RAW_FRAME_HEADER, _SIZE_IN_FOUR_BYTES = struct.Struct("<IBIHB"), 0xA0
_encode = msgspec.msgpack.Encoder().encode

Captured = Any
"""A tree of plain values and `values.Code` extensions."""

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Time = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Tag = bool | Int64 | float | str | None
T = TypeVar("T")


class UnreadableRecordError(Exception):
    """A frame whose checksum holds but whose content makes no sense."""


class _PerThread(threading.local):
    """Making a decompressor costs more than using it on a small section, and threads cannot share one."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


_own = _PerThread()


class Process(msgspec.Struct, frozen=True):
    """The identity of a process, by which a reader tells whether it still runs."""

    host: str
    pid: int
    machine: str
    """The kernel and pid namespace within which `pid` means something."""
    started: str
    """Tells this process from a later one with the same pid."""


class WriterRecord(msgspec.Struct):
    """The record that opens a file: who writes it, for which run, and for which backends."""

    process: Process
    project_name: str
    experiment_name: str
    created_ns: int
    resource: dict[str, Any]
    backends: list[str]
    route: str
    shipper: str
    variables: dict[str, str | None]
    """Where the traces were meant to go. None stands for a value withheld because it held a credential."""
    launch: str = ""
    """Names the `otel-rollout run` that started the program, if one did."""


class SpanRecord(msgspec.Struct, array_like=True):
    """One span as the journal stores it. `end_ns` is None while it is open."""

    span_id: int
    parent_id: int | None
    name: str
    kind: str | None
    start_ns: Time
    inputs: Captured = None
    tokenizer: str | None = None
    end_ns: Time | None = None
    outputs: Captured = None
    outcome: str | None = None
    error: Captured = None
    attributes: Captured = None
    text: Captured = None
    """Set where the worker had to decode the tokens itself."""
    details: Captured = None
    """Events, links, and the kind and scope of another library's span."""


class SegmentRecord(msgspec.Struct, array_like=True):
    """Part of one rollout, as one process saw it."""

    written_ns: Time
    project_name: str
    tags: dict[str, Tag]
    group_id: str | None
    context: dict[str, str]
    fields: Captured
    spans: list[SpanRecord]
    sender: Captured = None
    """The resource of the process that sent the spans over OTLP. Their attributes are then as it sent them."""


class AnnotationRecord(msgspec.Struct, array_like=True):
    """Fields that were set on a rollout after it had ended."""

    written_ns: Time
    project_name: str
    span_id: int
    fields: Captured


class TapeChunk(msgspec.Struct, array_like=True):
    """The bytes that one frame adds to one tape."""

    tape: int
    offset: int
    data: bytes


class Body(msgspec.Struct, array_like=True):
    """The body of a rollout or annotation frame. `record` and each chunk's data are compressed on their own."""

    record: bytes
    chunks: list[TapeChunk]


def pack_body(
    record: object, chunks: list[TapeChunk], compressor: zstandard.ZstdCompressor, is_progress: bool = False
) -> bytes:
    raw_bytes, packed = _RAW_PROGRESS_BYTES if is_progress else _RAW_BYTES, []
    for chunk in chunks:
        packed.append(TapeChunk(chunk.tape, chunk.offset, _section(chunk.data, compressor, raw_bytes)))
    return _encode(Body(_section(_encode(record), compressor, raw_bytes), packed))


def _section(data: bytes, compressor: zstandard.ZstdCompressor, raw_bytes: int) -> bytes:
    """A Zstandard frame. A small section goes into it as one raw block, since compressing would gain little."""
    if (size := len(data)) > raw_bytes:
        return compressor.compress(data)
    return _RAW_FRAME_HEADER.pack(zstandard.MAGIC_NUMBER, _SIZE_IN_FOUR_BYTES, size, size << 3 | 1, 0) + data


def explained(error: zstandard.ZstdError) -> Exception:
    """Tells a damaged section from a lack of memory, for which Zstandard raises the same error."""
    is_memory = "memory" in str(error).lower() or "alloc" in str(error).lower()
    return MemoryError(str(error)) if is_memory else UnreadableRecordError(str(error))


def decompressed_size(data: bytes | memoryview) -> int:
    try:
        size = zstandard.frame_content_size(data)
    except zstandard.ZstdError as error:
        raise explained(error) from error
    if not 0 <= size <= MAX_SECTION_BYTES:
        raise UnreadableRecordError("a section claims an impossible size")
    return size


def decompress(data: bytes | memoryview) -> bytes:
    decompressed_size(data)
    try:
        return _own.decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise explained(error) from error


def decode(data: bytes, record_type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=record_type)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UnreadableRecordError(str(error)) from error
