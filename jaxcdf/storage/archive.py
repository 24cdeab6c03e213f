"""A ZIP file of one JSON document and the arrays that it refers to."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxcdf.output.tables import stage_files

FORMAT, FORMAT_VERSION = "jaxcdf fit", 1
MAX_FILE_BYTES = 2**33
MAX_EXPANSION_BYTES = 2**28  # by which the contents may exceed the file
MAX_DOCUMENT_BYTES = 2**25
_DOCUMENT, _MAX_MEMBER_OVERHEAD = "fit.json", 1024


class _UnreadableError(ValueError):
    """A file that is refused for a cause other than damage."""


def _check_sizes(subject: str, document_bytes: int, content_bytes: int, file_bytes: int) -> None:
    for part, size, limit in (
        ("the file", file_bytes, MAX_FILE_BYTES),
        ("its content", content_bytes, file_bytes + MAX_EXPANSION_BYTES),
        (f"its {_DOCUMENT}", document_bytes, MAX_DOCUMENT_BYTES),
    ):
        if size > limit:
            raise _UnreadableError(
                f"{subject} is too large: {part} takes {size:,} bytes, and the limit is {limit:,}."
            )


def write_archive(
    path: str | os.PathLike[str], document: dict[str, Any], arrays: list[np.ndarray]
) -> None:
    """Write the whole file, or leave any earlier one as it is."""
    header, path = {"format": FORMAT, "format_version": FORMAT_VERSION}, Path(path).resolve()
    text = json.dumps(header | document, allow_nan=False).encode()
    total = len(text) + sum(array.nbytes + _MAX_MEMBER_OVERHEAD for array in arrays)
    _check_sizes(f"The fit for {path}", len(text), total, total)
    # A large file is not compressed, so that reading it never expands it past the limit.
    compression = zipfile.ZIP_DEFLATED if total <= MAX_EXPANSION_BYTES else zipfile.ZIP_STORED
    with (
        stage_files(path.parent) as scratch,
        zipfile.ZipFile(scratch / path.name, "w", compression) as archive,
    ):
        with archive.open(_DOCUMENT, "w") as member:
            member.write(text)
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _read_members(archive: zipfile.ZipFile) -> tuple[dict[str, Any], list[np.ndarray]]:
    document = json.loads(archive.read(_DOCUMENT))
    if document["format"] != FORMAT:
        raise ValueError(f"its format is {document['format']!r}")
    if document["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise _UnreadableError(
            f"{archive.filename} has format version {document['format_version']}, and this jaxcdf "
            f"reads up to {FORMAT_VERSION}. Upgrade to jaxcdf {document.get('release')} or newer."
        )

    def read_array(index: int) -> np.ndarray:
        with archive.open(f"{index}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # which verifies the checksum
        return array

    return document, [read_array(index) for index in range(len(archive.infolist()) - 1)]


def make_damage_error(path: str | os.PathLike[str], error: Exception) -> ValueError:
    cause = f"{type(error).__name__}: {str(error)[:200]}"
    return ValueError(f"{path} is damaged, or is not a fit that Fit.save wrote ({cause}).")


def read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], list[np.ndarray]]:
    with Path(path).open("rb") as file:
        _check_sizes(str(path), 0, 0, file_bytes := os.fstat(file.fileno()).st_size)
        try:
            with zipfile.ZipFile(file) as archive:
                total = sum(member.file_size for member in archive.infolist())
                _check_sizes(str(path), archive.getinfo(_DOCUMENT).file_size, total, file_bytes)
                return _read_members(archive)
        except _UnreadableError:
            raise
        except Exception as error:  # a damaged file can raise anything in these libraries
            raise make_damage_error(path, error) from None
