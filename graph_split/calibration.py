"""The range of every activation, from real prefill and decode steps with a filled cache."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import keep_only, load_model
from context_bins.graph_files.topology import downstream
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.files import read_text
from context_bins.system.progress import log, track
from qnn_runner.backends.ort import OrtBackend, cpu_session
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer, sample_prose
from qnn_runner.trace import Recorder, TracedCall

MAX_TOKENS = 4096  # of the user's text; more hardly moves a minimum or maximum
_DECODED = 2  # tokens at the end of each window
_OPENINGS = 6

Ranges = dict[str, tuple[float, float]]


def calibration_windows(bundle: Bundle, text: str | None) -> list[list[int]]:
    """The text in windows of the context, and some short openings, since first tokens have the largest values."""
    if (tokenizer := load_tokenizer(bundle)) is None:
        if text is not None:
            raise QnnRunnerError("The model has no tokenizer.json, so --calibration cannot be read. Add one.")
        log.info("The model has no tokenizer.json, so it is calibrated on random ids.")
        ids, chats = np.random.default_rng(0).integers(bundle.vocabulary, size=512).tolist(), []
    else:
        text = sample_prose() if text is None else text[: 20 * MAX_TOKENS]
        ids = _long_enough(tokenizer.encode(text)[:MAX_TOKENS])
        chats = [tokenizer.encode_chat([{"role": "user", "content": text[:200]}])] if tokenizer.template else []
    windows = [ids[start : start + bundle.context] for start in range(0, len(ids), bundle.context)]
    openings = [ids[start : start + 8] for start in np.linspace(1, len(ids) - 2, _OPENINGS).astype(int)]
    return [window[: bundle.context] for window in (*windows, *chats, *openings)]


def calibration_ids(checkpoint: Checkpoint, text: str | None) -> list[int]:
    """For a recipe, which comes before there is a bundle. With no tokenizer, random ones."""
    path = checkpoint.folder / "tokenizer.json"
    if not path.exists():
        return [*map(int, np.random.default_rng(0).integers(checkpoint.config.vocab_size or 2, size=512))]
    text = sample_prose() if text is None else text[: 20 * MAX_TOKENS]
    return _long_enough(Tokenizer.from_str(read_text(path)).encode(text).ids[:MAX_TOKENS])


def _long_enough(ids: list[int]) -> list[int]:
    if len(ids) < 2 * _DECODED:
        raise QnnRunnerError(f"The calibration text has only {len(ids)} token(s). Give at least a paragraph.")
    return ids


def calibrate(bundle: Bundle, windows: Sequence[Sequence[int]]) -> Ranges:
    """Ranges by tensor name. Both graphs of a shard use the same names, and so do both sides of a cut."""
    ranges: Ranges = {}
    with Recorder(OrtBackend()) as recorder:
        scheduler = Scheduler(bundle, recorder)
        plans = []
        for window in windows:
            scheduler.rewind()
            prompt = max(len(window) - _DECODED, 1)
            steps = scheduler.plan(window[:prompt], window[prompt:])
            plans.append((steps, [np.array(window[step.start : step.tokens.stop]) for step in steps]))
        for shard in track(range(1, bundle.shards + 1), "Calibrating shards"):
            plans = [(steps, _restarted(scheduler).replay_shard(shard, steps, entries)) for steps, entries in plans]
            recorder.unload()
            for graph in {call.graph for call in recorder.trace}:
                for name, low, high in _extremes(graph, [call for call in recorder.trace if call.graph is graph]):
                    old = ranges.get(name, (0.0, 0.0))
                    ranges[name] = min(old[0], low), max(old[1], high)
            recorder.trace.clear()
    return ranges


def _restarted(scheduler: Scheduler) -> Scheduler:
    scheduler.rewind()
    return scheduler


def _extremes(graph: Graph, calls: Sequence[TracedCall]) -> Iterator[tuple[str, float, float]]:
    if graph.source is None:
        return
    names = downstream(load_model(graph.source).graph, [spec.name for spec in graph.inputs])
    session = cpu_session(graph.source.edited(partial(keep_only, graph.inputs, names)), as_written=True)
    for call in calls:
        inputs = dict(call.inputs)
        for name, values in (*inputs.items(), *zip(names, session.run(names, inputs), strict=True)):
            if values.dtype.kind == "f":
                if not np.isfinite(values).all():
                    raise QnnRunnerError(
                        f"`{name}` is NaN or infinite in float, so it has no range. Check the checkpoint."
                    )
                yield name, float(values.min()), float(values.max())
