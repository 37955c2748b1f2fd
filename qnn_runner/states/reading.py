"""Which runtime wrote a file, by its first bytes and by the bundle that it is for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.runtimes import gguf_file
from context_bins.system.binary_file import first_bytes
from qnn_runner.dump_reader import Dump, read_dump
from qnn_runner.dump_stream import is_a_stream
from qnn_runner.states import geniex, llama_session
from qnn_runner.states.logits_files import read_llama_results, read_runner_logits
from qnn_runner.states.saved import SavedState
from qnn_runner.tokenizer import load_tokenizer


@dataclass(frozen=True)
class SavedCache:
    runtime: str
    readings: Sequence[SavedState]  # the likeliest first


def read_saved(path: Path, bundle: Bundle, prompt: Sequence[int], continuation: str | None) -> Dump | SavedCache:
    if not path.is_file() or is_a_stream(path):
        return read_dump(path, bundle)
    graph, mark = bundle.graphs[0], first_bytes(path, 4)
    if graph.weights_file:
        return _of_llama_cpp(path, mark, bundle)
    if mark in (gguf_file.MARK, llama_session.MARK):
        raise QnnRunnerError(f"{path} is a file of llama.cpp, and {bundle.folder} is no GGUF. Give the one that ran.")
    if graph.binary and graph.binary.program:
        return read_runner_logits(path, bundle, prompt, partial(_answer, bundle, continuation))
    return SavedCache("GenieX", [geniex.read_cache(path, bundle)])


def _of_llama_cpp(path: Path, mark: bytes, bundle: Bundle) -> Dump | SavedCache:
    if mark == gguf_file.MARK:
        return read_llama_results(path, bundle)
    if mark != llama_session.MARK:
        raise QnnRunnerError(
            f"{path} is neither a session of llama.cpp nor the logits of `llama-results`. Save one with "
            "`llama-completion --prompt-cache FILE --prompt-cache-all`."
        )
    gguf = gguf_file.read_gguf(bundle.folder)
    return SavedCache("llama.cpp", llama_session.read_session(path, gguf, bundle.graphs[0]))


def _answer(bundle: Bundle, text: str | None, likeliest: Array) -> Sequence[int]:
    """A text can be spelled in several ways. A greedy runner's own is known, and another's must have as many ids."""
    tokenizer = load_tokenizer(bundle)
    if not text or tokenizer is None:
        return []
    greedy: list[int] = likeliest.tolist()
    if any(
        tokenizer.decode(ids, special).strip() == text.strip()
        for ids in (greedy, greedy[:-1])
        for special in (False, True)
    ):
        return greedy
    ids = tokenizer.encode(text, add_special=False)
    if len(ids) not in (len(greedy) - 1, len(greedy)):
        raise QnnRunnerError(
            f"--continuation has {len(ids)} tokens, and the runner has chosen {len(greedy)}. Give all that it printed "
            "after the prompt, run it with --temperature 0, or leave --continuation out."
        )
    return ids
