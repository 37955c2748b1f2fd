"""QNN through ONNX Runtime's plugin. Sessions are only ever made in a child process."""

import importlib.util
import platform
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import helper
from onnx.external_data_helper import load_external_data_for_model

from context_bins.contract.graphs import Binary, Graph, Source
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import follow_links, load_model, value_info
from context_bins.runtimes.adaptor import INSTALL

PROVIDER = "QNNExecutionProvider"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def available() -> bool:
    return importlib.util.find_spec("onnxruntime_qnn") is not None


def is_emulated() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def require_runnable(binary: Binary) -> None:
    elsewhere = (
        "Run this command on Windows on Snapdragon, or give your app's ids and logits"
        if binary.wrapper
        else "Run it on the phone with --backend adb, or give Genie's saved state or your app's tensors"
    )
    if binary.shares_weights and is_emulated():
        raise QnnRunnerError(
            f"{binary.given_path} shares weights between its graphs, and the x86 emulator crashes on such files. "
            f"{elsewhere} to `parity --dump`."
        )


def require_file_to_send(binary: Binary) -> Path:
    if binary.wrapper:
        raise QnnRunnerError(f"{binary.path} runs in part on the CPU, under ONNX Runtime. Use --backend htp.")
    return binary.path


def require_name(binary: Binary) -> str:
    if not binary.graph_name:
        raise QnnRunnerError(
            f"The names of the graphs in {binary.path} are not known. Run `{INSTALL}`, give your QAIRT SDK with "
            "--sdk, or put qnn-context-binary-utility's JSON beside the file."
        )
    return binary.graph_name


def require_qnn() -> None:
    if not available():
        raise QnnRunnerError(
            f"onnxruntime-qnn is not installed ({sys.platform} {platform.machine()}). It has wheels for Linux and "
            "Windows, on x64 and Arm: `pip install onnxruntime-qnn` there, or use --backend ort."
        )


def qairt_version() -> str:
    from onnxruntime_qnn import build_and_package_info

    return str(build_and_package_info.qnn_version)


def library_folder() -> Path:
    import onnxruntime_qnn

    return Path(onnxruntime_qnn.LIB_DIR_FULL_PATH)


@cache
def _devices(registered_as: str) -> list[Any]:
    import onnxruntime as ort
    import onnxruntime_qnn

    ort.register_execution_provider_library(registered_as, onnxruntime_qnn.get_library_path())
    ours = [device for device in ort.get_ep_devices() if device.ep_name == registered_as]
    return [each for each in ours if each.device.type == ort.OrtHardwareDeviceType.NPU] or ours


def htp_session(model: bytes, entries: dict[str, str], soc_model: int = 0, name: str = PROVIDER) -> Any:
    """A session that runs wholly on HTP or fails. A compiled graph's name starts with `name`."""
    import onnxruntime as ort
    import onnxruntime_qnn

    options = ort.SessionOptions()
    options.log_severity_level = 2
    for key, value in {"session.disable_cpu_ep_fallback": "1", **entries}.items():
        options.add_session_config_entry(key, value)
    provider = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    if soc_model:
        provider["soc_model"] = str(soc_model)
    options.add_provider_for_devices(_devices(name), provider)
    session = ort.InferenceSession(model, options, enable_fallback=False)
    session.disable_fallback()
    return session


def wrapper(graph: Graph, binary: Binary) -> onnx.ModelProto:
    """The model through which ONNX Runtime runs a context binary that lies beside it: its own, or one of one node."""
    if binary.wrapper:
        model = load_model(binary.wrapper)
        # Only the file knows the types that a binary gives, and edits drop them.
        given = {name for node in model.graph.node if node.op_type == "EPContext" for name in node.output}
        as_written = load_model(Source(binary.wrapper.path)).graph.value_info
        del model.graph.value_info[:]
        model.graph.value_info.extend(value for value in as_written if value.name in given)
        load_external_data_for_model(model, str(follow_links(model, binary.wrapper.path)))
        return model
    inputs, outputs = ([*map(value_info, binary.as_named_inside(specs))] for specs in (graph.inputs, graph.outputs))
    node = new_node(
        "EPContext",
        [value.name for value in inputs],
        [value.name for value in outputs],
        name=require_name(binary),
        domain="com.microsoft",
        embed_mode=0,
        main_context=1,
        source=PROVIDER,
        ep_cache_context=binary.path.name,
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph([node], "wrapper", inputs, outputs), opset_imports=opsets, ir_version=10)


def first_complaint(log: str) -> str:
    """QNN's first error, with its indented lines. The exception after it often blames the CPU fallback."""
    lines = re.sub(r":\n +", ": ", re.sub(r"\x1b\[[0-9;]*m", "", log)).splitlines()
    errors = (line for line in lines if not line.lstrip().startswith("warn:"))
    found = next((line for line in errors if re.search(r"ERROR|\[E:|[Ff]ailed|not supported", line)), "")
    return found.strip()[-300:]
