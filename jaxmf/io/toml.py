"""Reader of TOML configuration files."""

import os
import tomllib
from typing import Any

from jaxmf.io.formats import (
    TEXT_MEMORY_FACTOR,
    open_decompressed,
    read_all_bytes,
    translate_read_errors,
)


def read_toml(path: str | os.PathLike) -> dict[str, Any]:
    """Parse a UTF-8 TOML file, which may be gzipped and have any line endings."""
    with translate_read_errors(path), open_decompressed(path) as file:
        try:
            text = read_all_bytes(file, TEXT_MEMORY_FACTOR).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError("it is not UTF-8 text") from error
        try:
            return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(
                f"it is not TOML, where a title needs a # before it: {error}"
            ) from error
