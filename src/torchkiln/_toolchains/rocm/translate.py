"""One text through the target torch's own hipify, which is loaded without importing torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from torchkiln._torch.installation import Torch
from torchkiln._util.errors import KilnError
from torchkiln._util.files import digest, digest_file
from torchkiln._util.store import Store


def translate(text: bytes, suffix: str, torch: Torch, store: Store) -> bytes:
    """`text`, of a file with that `suffix`, as the hipify of `torch` translates it. `store` remembers it."""
    package, source = torch.root / "utils/hipify", text.decode("latin-1")
    key = digest("hipify", source, suffix, _identity(package, torch.identity))
    return str(store.remembered(key, lambda: {"text": _run(source, suffix, package)})["text"]).encode(
        "latin-1"
    )


@functools.cache
def _identity(package: Path, torch_identity: str) -> str:
    return digest(torch_identity, [digest_file(path) for path in sorted(package.glob("*.py"))])


@functools.cache
def _load(package: Path) -> Any:
    name = f"_torchkiln_hipify_{digest(package)}"
    spec = importlib.util.spec_from_file_location(name, package / "__init__.py")
    if not spec or not spec.loader or not (package / "hipify_python.py").is_file():
        raise KilnError(f"{package} is missing, so CUDA sources cannot be translated.", "reinstall torch.")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.hipify_python")


def _run(text: str, suffix: str, package: Path) -> str:
    """Alone in a folder, hipify finds no header to follow or rename."""
    silence = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        # Only in these does hipify replace the functions of std:: that device code lacks.
        path = os.path.join(scratch, os.urandom(8).hex() + (suffix if suffix in (".cu", ".cuh") else ".h"))
        Path(path).write_text(text, "utf-8")
        results = _load(package).hipify(
            project_directory=scratch,
            output_directory=scratch,
            includes=(),
            extra_files=[path],
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
            hip_clang_launch=True,
            show_progress=False,
        )
        return Path(results.pop(path).hipified_path or path).read_text("utf-8")
