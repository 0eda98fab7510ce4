"""Files that are made once and kept."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from tools.programs import ROOT

MODELS_DIR = ROOT / ".models"
REAL_MODEL = "smollm2-135m-instruct-q4_k_m"


def model_path(name: str) -> Path:
    return MODELS_DIR / f"{name}.gguf"


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """Returns `path`, first having `write` make it if it is missing. It appears whole or not at all."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
            partial = Path(scratch) / path.name
            write(partial)
            if not path.exists():  # another process may have been quicker, and be using its file
                partial.replace(path)
    return path
