"""A JSON header and named arrays in one `.npz` file, which is never seen half written."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1

_HEADER = "jaxis"
_USES = {
    "object": "Read it with jaxis.load.",
    "checkpoint": "Pass it as checkpoint= to the call that wrote it.",
}


def write_archive(path: Path, kind: str, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Replace the file in one step, so that a crash leaves the old content or the new."""
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"The folder {path.parent} does not exist. Create it, or choose another path."
        )
    text = json.dumps({"version": VERSION, "kind": kind, **header})
    members: dict[str, Any] = {_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays}
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file of this kind."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as members:  # pyright: ignore[reportArgumentType]
                arrays = dict(members)
            header = json.loads(arrays.pop(_HEADER).tobytes()) if _HEADER in arrays else None
        except (zipfile.BadZipFile, EOFError, OSError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{path} is truncated or damaged, or is no jaxis file ({error}). Copy it again, or delete it."
            ) from error
    if not isinstance(header, dict) or not isinstance(header.get("version"), int):
        raise ValueError(f"{path} was not written by jaxis. Check the path, or read it with numpy.load.")
    if header["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {header['version']}, which is newer than this jaxis reads "
            f"({VERSION}). Upgrade jaxis."
        )
    if (found := header.get("kind")) != kind:
        raise ValueError(
            f"{path} holds a saved {found}, not the {kind} expected. {_USES.get(str(found), '')}"
        )
    return header, arrays
