"""A context binary describes itself, through the compiled module with which ExecuTorch calls QNN."""

import json
import os
from contextlib import closing
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from context_bins.findings import QnnRunnerError
from context_bins.system.child import Child, python_module
from context_bins.system.files import file_identity

# Its package asks for a torch of its own, which the module does not need. It is built for onnxruntime-qnn's QAIRT.
INSTALL = "pip install --no-deps executorch==1.6.0"
_MODULE = "backends/qualcomm/python/PyQnnManagerAdaptor"
_TIMEOUT = 120  # seconds. It reads the file once, and runs nothing


def find_adaptor() -> tuple[Path, Path] | None:
    """The module, and the folder of QNN's libraries. Neither package is imported."""
    executorch, qnn = find_spec("executorch"), find_spec("onnxruntime_qnn")
    if not (executorch and qnn and qnn.origin):
        return None
    folders = executorch.submodule_search_locations or ()
    modules = (Path(folder, _MODULE + suffix) for folder in folders for suffix in EXTENSION_SUFFIXES)
    module = next(filter(Path.exists, modules), None)
    return (module, Path(qnn.origin).parent) if module else None


def own_description(binary: Path) -> dict[str, Any] | None:
    """With the keys that Qualcomm's utility writes. None if the module is not installed."""
    adaptor = find_adaptor()
    return adaptor and _ask(binary, file_identity(binary), *adaptor)


@lru_cache
def _ask(binary: Path, _: str, module: Path, libraries: Path) -> dict[str, Any]:
    advice = (
        f"Check that it is a whole context binary, and no newer than onnxruntime-qnn. This reader needs `{INSTALL}`"
    )
    command = python_module("context_bins.runtimes.adaptor_child", str(module), str(libraries), str(binary.absolute()))
    search = os.pathsep.join(filter(None, (str(libraries), os.environ.get("LD_LIBRARY_PATH"))))
    child = Child(command, "QNN's reader", _TIMEOUT, advice, {"LD_LIBRARY_PATH": search})
    with closing(child), child.exchange(f"reading {binary}"):
        graphs = json.loads(child.receive(int.from_bytes(child.receive(4), "little")))
    if not graphs:
        raise QnnRunnerError(f"QNN finds no graphs in {binary}. {advice}.")
    return {"graphs": graphs}
