"""The smallest dump: for each call of a runtime, the ids that went in, and the logits of the last or of each."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.system.files import require_file
from qnn_runner.dump_files import CutFile
from qnn_runner.feeds import Step, plan_steps, token_inputs
from qnn_runner.trace import TracedCall

FILE_NAME = re.compile(r"(\d{1,9})\.(ids|logits|top)")

_WORD = 4  # bytes of an int32 or a float32
_READ_AS_INT64 = Finding(
    "The ids were read as int64, since a zero follows each.",
    fix="If those very bytes were fed to an int32 tensor, that is a fault: convert them first.",
)


def numbered_files(folder: Path) -> dict[int, dict[str, Path]]:
    """By call and by suffix."""
    calls: dict[int, dict[str, Path]] = {}
    for path in sorted(folder.iterdir()):
        match = FILE_NAME.fullmatch(path.name.lower())
        if match and calls.setdefault(int(match[1]), {}).setdefault(match[2], path) != path:
            raise QnnRunnerError(f"{calls[int(match[1])][match[2]]} and {path} are of the same call. Remove one.")
    return dict(sorted(calls.items()))


def id_types(bundle: Bundle, calls: Mapping[int, dict[str, Path]]) -> dict[Path, type]:
    """Each file shows its own, but 8 bytes that end in zeros may be one id or two: those go with the other short files.

    An app's prompt and its chosen tokens can have different types.
    """
    paths = [require_file(files["ids"]) for files in calls.values() if "ids" in files]
    is_wide = {path: _holds_int64(path, bundle.context) for path in paths}
    short = [path for path in paths if path.stat().st_size <= 2 * _WORD]
    if sum(is_wide[path] for path in short) <= len(short) / 2:
        is_wide |= dict.fromkeys(short, False)
    return {path: np.int64 if is_wide[path] else np.int32 for path in paths}


def notes_on_types(types: Mapping[Path, type]) -> list[Finding]:
    return [_READ_AS_INT64] if np.int64 in types.values() else []


def _holds_int64(path: Path, most: int) -> bool:
    size = path.stat().st_size
    if not 0 < size <= 2 * _WORD * most or size % (2 * _WORD):
        return False
    values = np.fromfile(path, np.int64)
    return np.array_equal(values, values.astype(np.int32))


def read_call(
    bundle: Bundle, files: dict[str, Path], types: Mapping[Path, type], earlier: list[TracedCall]
) -> list[TracedCall]:
    """As the steps that our own scheduler would make of it."""
    if "ids" not in files:
        raise QnnRunnerError(f"{next(iter(files.values()))} has no .ids file beside it. Write the ids of every call.")
    ids = _words(files["ids"], types[files["ids"]], bundle.context)
    logits = _logits(files, len(ids), bundle.vocabulary) if "logits" in files else None
    return calls_with_logits(bundle, files["ids"], ids, logits, earlier)


def calls_with_logits(
    bundle: Bundle, path: Path, ids: Array, logits: Array | None, earlier: list[TracedCall]
) -> list[TracedCall]:
    """`logits` have a row for each id, or for the last."""
    if (bundle.tables or bundle.graphs[0].weights_file) and not 0 <= ids.min() <= ids.max() < bundle.vocabulary:
        raise QnnRunnerError(f"{path} holds an id that no table has a row for. Write int32 or int64 ids.")
    start = sum(len(call.rows or ()) for call in earlier if call.graph.embeds)
    if start + len(ids) > bundle.context:
        raise QnnRunnerError(
            f"With {path} there are more tokens than the context of {bundle.context}. "
            "Dump one conversation, and stop before the cache is full."
        )
    prompt, decoded = (len(ids), 0) if len(ids) > 1 or not start else (0, 1)
    steps, calls = plan_steps(bundle.pipelines, earlier[-1].step + 1 if earlier else 0, start, prompt, decoded), []
    for step in steps:
        tokens = slice(step.start - start, step.tokens.stop - start)
        calls.append(_feeding(step, ids[tokens]))
        if logits is not None and (len(logits) > 1 or step is steps[-1]):
            inputs = calls.pop().inputs if bundle.shards == 1 else {}
            calls.append(_giving(step, inputs, logits[tokens] if len(logits) > 1 else logits))
    return calls


def _giving(step: Step, inputs: Mapping[str, Array], logits: Array) -> TracedCall:
    graph = step.pipeline.graphs[-1]
    if len(logits) == 1 or graph.exit_rows < graph.width:
        return TracedCall(step.index, graph, inputs, {}, step.rows, last_logits=logits[-1])
    rows = graph.exit.encode(step.padded(logits)).reshape(graph.exit.shape)
    return TracedCall(step.index, graph, inputs, {graph.exit.name: rows}, step.rows)


def _feeding(step: Step, ids: Array) -> TracedCall:
    graph = step.pipeline.graphs[0]
    inputs = {spec.name: spec.encode(rows).reshape(spec.shape) for spec, rows in token_inputs(graph, step, ids)}
    return TracedCall(step.index, graph, inputs, {}, step.rows)


def _logits(files: dict[str, Path], tokens: int, vocabulary: int) -> Array:
    """[tokens or 1, vocabulary], with -inf for those that were left out."""
    if "top" not in files and require_file(files["logits"]).stat().st_size == _WORD * tokens * vocabulary:
        return np.fromfile(files["logits"], np.float32).reshape(tokens, vocabulary)
    values = _words(files["logits"], np.float32, vocabulary)
    ids = _top_ids(files["top"], len(values), vocabulary) if "top" in files else np.arange(vocabulary)
    if len(values) != len(ids):
        raise (CutFile if len(values) < len(ids) or "top" in files else QnnRunnerError)(
            f"{files['logits']} holds {len(values)} float32 values, and should hold {len(ids)}. "
            "Write one row of logits, one for each id, or the best ones with their ids in a .top file."
        )
    if ids.min() < 0 or ids.max() >= vocabulary or len(set(ids.tolist())) < len(ids):
        raise QnnRunnerError(f"{files['top']} should hold different ids below {vocabulary}, as int32 or int64.")
    logits = np.full(vocabulary, -np.inf, np.float32)
    logits[ids] = values
    return logits[None]


def _top_ids(path: Path, count: int, vocabulary: int) -> Array:
    is_wide = require_file(path).stat().st_size != _WORD * count and _holds_int64(path, vocabulary)
    return _words(path, np.int64 if is_wide else np.int32, vocabulary)


def _words(path: Path, dtype: type, most: int) -> Array:
    size, each = require_file(path).stat().st_size, np.dtype(dtype).itemsize
    if size > each * most:
        raise QnnRunnerError(
            f"{path} has {size} bytes, which is more than {most} values of {each} bytes. Check its type."
        )
    if not size or size % each:
        raise CutFile(f"{path} has {size} bytes. Write whole values of {each} bytes, with no header.")
    return np.fromfile(path, dtype)
