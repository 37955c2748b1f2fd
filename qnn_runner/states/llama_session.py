"""The session file of llama.cpp, which `--prompt-cache` and GenieX write: ids, and every layer's keys and values."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.rotations import power_of_two_in, sylvester
from context_bins.runtimes.gguf_file import GgmlType, GgufFile, in_halves
from context_bins.system.binary_file import BinaryFile
from qnn_runner.states.saved import SavedState

MARK = b"nsgg"
_VERSIONS = (9, 11)
_STATES_ITS_ROTATIONS = 11
_ROTATED_TOGETHER = 64  # channels of a value. A key has as many as its head allows
_FIX = "Save it again with `llama-completion --prompt-cache FILE --prompt-cache-all`, and give the GGUF that ran."


@dataclass(frozen=True)
class _Stored:
    rows: Array  # [layers, H, tokens, D]
    type: GgmlType


def read_session(path: Path, gguf: GgufFile, graph: Graph) -> list[SavedState]:
    """Each way in which it can be read, the likeliest first. Version 9 does not say whether a cache is rotated."""
    file = BinaryFile(path, "a session of llama.cpp", _FIX)
    if (version := file.number("4xI")) not in _VERSIONS:
        raise QnnRunnerError(
            f"{path} is a session of version {version}, and those of llama.cpp's versions 9 and 11 are read. Give "
            "the logits of `llama-results` instead."
        )
    ids, architecture = file.array("<i4", file.number("I")), file.text("I")
    if architecture != gguf.architecture:
        raise QnnRunnerError(f"{path} is of a {architecture[:40]!r} model, and {gguf.path} is none. {_FIX}")
    order = _order_of_the_cells(file, graph)
    is_transposed, layers = file.numbers("II")
    stated = file.numbers("II") if version >= _STATES_ITS_ROTATIONS else None
    if layers != len(graph.layers):
        raise QnnRunnerError(
            f"{path} starts with a cache of {layers} layers, and the model has {len(graph.layers)}. Sessions with a "
            "sliding cache are not read: give the logits of `llama-results`. Or else give the GGUF that ran."
        )
    keys, values = _rows(file, graph, 0, order, False), _rows(file, graph, 1, order, bool(is_transposed))
    if file.left:
        raise file.damaged(f"{file.left} bytes follow its cache")
    if 0 < len(ids) < len(order):
        raise file.damaged(f"it has {len(ids)} ids for {len(order)} cached tokens")
    rotations = [stated] if stated else dict.fromkeys([_usual_rotations(keys, values), (0, 0)])
    return [_state(file, gguf, ids[: len(order) + 1], keys, values, each) for each in rotations]


def _order_of_the_cells(file: BinaryFile, graph: Graph) -> Array:
    """By position."""
    streams, count = file.numbers("II")
    if streams == 1 and not 0 < count <= graph.context:
        raise file.damaged(f"it has {count} cached tokens, and the context {graph.context}")
    positions, sequences, sequence = file.array("<i4", 3 * count).reshape(-1, 3).T
    if streams != 1 or (sequences != 1).any() or len(set(sequence.tolist())) > 1:
        raise QnnRunnerError(f"{file.path} does not hold just one sequence. Save a session with `--parallel 1`.")
    if not np.array_equal(np.sort(positions), np.arange(count)):
        raise QnnRunnerError(f"{file.path} lacks some positions. Save a session before the context is full.")
    return np.argsort(positions)


def _rows(file: BinaryFile, graph: Graph, kind: int, order: Array, is_transposed: bool) -> _Stored:
    port, tokens, layers = graph.cache[kind], len(order), []
    width = len(port.heads) * port.head_size
    for _ in graph.layers:
        type_ = GgmlType.numbered(file.number("i"), file.path)
        stated = file.numbers("II" if is_transposed else "Q")
        wanted = (type_.bytes_for(1), width) if is_transposed else (type_.bytes_for(width),)
        if stated != wanted or port.head_size % type_.block or (is_transposed and type_.block > 1):
            raise file.damaged(f"its {port.kind}s are not {len(port.heads)} heads of {port.head_size} channels")
        stored = file.array(np.uint8, tokens * type_.bytes_for(width))
        rows = type_.decode(stored.reshape(width if is_transposed else tokens, -1), file.path)
        layers.append((rows.T if is_transposed else rows)[order].reshape(tokens, len(port.heads), -1))
    return _Stored(np.stack(layers).swapaxes(1, 2), type_)


def _usual_rotations(keys: _Stored, values: _Stored) -> tuple[int, int]:
    """A quantized cache goes through Sylvester's matrix of these sizes, where its heads allow."""
    is_rotated = [each.type.block > 1 and each.rows.shape[3] % _ROTATED_TOGETHER == 0 for each in (keys, values)]
    return is_rotated[0] * power_of_two_in(keys.rows.shape[3]), is_rotated[1] * _ROTATED_TOGETHER


def _state(
    file: BinaryFile, gguf: GgufFile, ids: Array, keys: _Stored, values: _Stored, rotations: tuple[int, ...]
) -> SavedState:
    key_rows, value_rows = (
        _unrotated(file, each.rows, size) for each, size in zip((keys, values), rotations, strict=True)
    )
    if gguf.reorders_pairs:
        key_rows = in_halves(key_rows, 3, key_rows.shape[3])
    key_steps, value_steps = _steps(keys), _steps(values)
    scales = np.stack((key_steps, value_steps))
    return SavedState(file.path, ids, _as_codes(key_rows, key_steps), _as_codes(value_rows, value_steps), scales)


def _unrotated(file: BinaryFile, rows: Array, size: int) -> Array:
    if size and (size != power_of_two_in(size) or rows.shape[3] % size):
        raise file.damaged(f"it states a rotation of {size} channels")
    with np.errstate(all="ignore"):
        return (rows.reshape(-1, size) @ sylvester(size).astype(np.float32)).reshape(rows.shape) if size else rows


def _steps(stored: _Stored) -> Array:
    """[layers, H]: each layer's coarsest. 0 for floats, and for a cache that has NaN, which no code stands for."""
    largest = np.abs(stored.rows).max(axis=(1, 2, 3))
    is_coded = stored.type.block > 1 and np.isfinite(largest).all() and largest.all()
    steps = largest / 2 ** (stored.type.bits - 1) if is_coded else np.zeros(len(largest))
    return np.repeat(steps[:, None], stored.rows.shape[1], axis=1)


def _as_codes(rows: Array, steps: Array) -> Array:
    """A contract has one step for a whole tensor."""
    return np.rint(rows / steps[:, :, None, None]).astype(np.int16) if steps.any() else rows
