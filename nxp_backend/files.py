"""Writing files safely, and where caches live."""

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Leaves either the old file or the whole new one, whatever happens."""
    path = Path(path).resolve()
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with scratch.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


def cache_directory() -> Path:
    """Where compiled kernels and the runtime bridge are kept: never inside the installed package."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nxp-backend"
    return Path(os.environ.get("NXP_BACKEND_CACHE") or default)
