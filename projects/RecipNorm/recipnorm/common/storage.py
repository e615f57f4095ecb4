"""Files that are whole or absent, folders with one writer, and model files that run no code."""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout

from .errors import CorruptFileError, UserError, format_error, is_out_of_memory

_LEGACY_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # torch's format before version 1.6


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside the path and rename, so that a kill or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        with suppress(OSError):  # also where its folder could not be made
            partial.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"{folder} is in use by another run: choose another folder") from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def save_text(text: str, path: Path) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))  # a path keeps its own bytes


def save_tensors(state: dict[str, Any], path: Path) -> None:
    # Through memory, because torch's writer turns a full disk into an error that names no cause.
    buffer = BytesIO()
    torch.save(state, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None


def load_tensors(path: Path) -> dict[str, Any]:
    """A ``torch.save`` file of tensors and builtins, on the CPU.

    Raises:
        CorruptFileError: the file is not a complete archive, or a checksum does not match.
        UserError: the file cannot be read, or is intact and cannot be loaded.
    """
    data = read_file(path)  # first, so that an I/O error is never taken for corruption
    if not data.startswith(_LEGACY_MAGIC):
        _verify_archive(data, path)
    try:
        state = torch.load(BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path}: not a PyTorch file of tensors and builtins alone") from None
    except Exception as error:  # unpickling can raise any exception type
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path}: cannot be loaded: {format_error(error)}") from None
    if not isinstance(state, dict):
        raise UserError(f"{path}: holds a {type(state).__name__}, not a dict of tensors")
    return state


def _verify_archive(data: bytes, path: Path) -> None:
    """``torch.load`` does not verify the checksums of its zip archive."""
    try:
        with zipfile.ZipFile(BytesIO(data)) as archive:
            if member := archive.testzip():
                raise zipfile.BadZipFile(f"checksum mismatch in {member}")
    except Exception as error:  # a corrupt header raises one of many types
        if is_out_of_memory(error):
            raise
        raise CorruptFileError(f"{path}: corrupt, or not a PyTorch file: {error}") from None


def rename_corrupt_file(path: Path) -> None:
    """Keep the file as `<stem>.damaged`, or `<stem>.damaged2` and so on if that name is in use."""
    names = (path.with_suffix(f".damaged{number if number > 1 else ''}") for number in count(1))
    path.rename(next(name for name in names if not os.path.lexists(name)))
