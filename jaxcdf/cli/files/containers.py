"""Opening a file or standard input, undoing any compression, and naming the format inside."""

import contextlib
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import pyarrow as pa
from pandas.io.common import get_handle

MAX_BYTES = 2**31
STANDARD_INPUT = Path("-")
_MAX_LAYERS = 3
_METADATA = re.compile(r"(^|/)(__MACOSX/|\._[^/]*$|(\.DS_Store|Thumbs\.db|desktop\.ini)$)")
_COMPRESSED = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK\x03\x04",
    "tar": rb".{257}ustar[\0 ]",
}
_READABLE = {
    "parquet": rb"PAR1\x15",
    "feather": rb"ARROW1\0|FEA1\0",
    "stata": rb"<stata_dta>|[\x66-\x73][\x00-\x02]\x01\0",
    "workbook": rb"\xd0\xcf\x11\xe0",
}
_UNREADABLE = {
    "an R data file": rb"RD[ABX]\d\n|X\n\0\0",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "an SPSS file": rb"\$FL[23]",
    "a SAS file": rb"\0{12}\xc2\xea|HEADER RECORD\*",
    "a NumPy array": rb"\x93NUMPY",
    "an HDF5 or NetCDF file": rb"\x89HDF|CDF[\x01\x02\x05]",
    "an SQLite database": rb"SQLite format 3\0",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "a PDF document": rb"%PDF-",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
    "a 7z or RAR archive": rb"7z\xbc\xaf|Rar!\x1a",
}


def make_format_error(what: str) -> ValueError:
    return ValueError(
        f"The file is {what}, which cannot be read. "
        "Save it as CSV, Parquet, Feather, Stata or a workbook."
    )


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"The file is larger than the limit of {MAX_BYTES // 2**30} GiB.")


def _read_into_memory(stream: IO[bytes]) -> IO[bytes]:
    copy = io.BytesIO()
    while block := stream.read(2**24):
        copy.write(block)
        _check_size(copy.tell())
    copy.seek(0)
    return copy


def _detect_format(stream: IO[bytes]) -> str:
    start = stream.read(512)
    stream.seek(0)
    signatures = _COMPRESSED | _READABLE | _UNREADABLE
    matches = (name for name, mark in signatures.items() if re.match(mark, start, re.S))
    file_format = next(matches, "text")
    if file_format == "zip":  # so are workbooks
        with zipfile.ZipFile(stream) as archive:
            is_workbook = {"[Content_Types].xml", "mimetype"} & set(archive.namelist())
        stream.seek(0)
        return "workbook" if is_workbook else file_format
    return file_format


def _select_member(names: list[str], compression: str) -> str:
    """Return the archive's one data file, ignoring the metadata that file managers add."""
    data_names = [name for name in names if not _METADATA.search(name)]
    if len(data_names) != 1:
        raise ValueError(
            f"The {compression} archive must hold exactly one file, not {len(data_names)}."
        )
    return data_names[0]


def _decompress(stream: IO[bytes], compression: str) -> IO[bytes]:
    if compression == "zstd":  # pandas would need one more package for it
        return _read_into_memory(pa.CompressedInputStream(stream, "zstd"))
    if compression == "zip":
        with zipfile.ZipFile(stream) as archive:
            names = [member.filename for member in archive.infolist() if not member.is_dir()]
            return _read_into_memory(archive.open(_select_member(names, compression)))
    if compression == "tar":
        with tarfile.open(fileobj=stream) as tar:
            name = _select_member([member.name for member in tar if member.isfile()], compression)
            return _read_into_memory(cast(IO[bytes], tar.extractfile(name)))
    with get_handle(stream, "rb", compression=compression, is_text=False) as handles:
        return _read_into_memory(handles.handle)


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The format, which is "text" or a key of `_READABLE`, and the bytes without compression."""
    if path != STANDARD_INPUT:
        _check_size(path.stat().st_size)
    with contextlib.ExitStack() as stack:
        is_file = path != STANDARD_INPUT
        stream = stack.enter_context(path.open("rb")) if is_file else sys.stdin.buffer
        stream = stream if is_file and stream.seekable() else _read_into_memory(stream)
        try:
            for _ in range(_MAX_LAYERS):
                if (file_format := _detect_format(stream)) in _COMPRESSED:
                    stream = _decompress(stream, file_format)
        except (
            EOFError,
            OSError,
            RuntimeError,
            lzma.LZMAError,
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(f"The compressed file is damaged or encrypted ({error}).") from None
        if file_format != "text" and file_format not in _READABLE:
            raise make_format_error(
                file_format if file_format in _UNREADABLE else "a nest of archives"
            )
        yield file_format, stream
