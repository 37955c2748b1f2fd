"""Files with the logits of every token: those of `llama-results`, and of ExecuTorch's runner."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.runtimes.gguf_file import read_gguf
from context_bins.system.binary_file import BinaryFile
from context_bins.system.words import counted
from qnn_runner.dump_reader import Dump
from qnn_runner.feeds import plan_steps
from qnn_runner.logits_dump import calls_with_logits
from qnn_runner.trace import TracedCall

_IDS_ARE_YOURS = Finding(
    "The file holds no ids, so they were taken from the prompt that you gave.",
    fix="The runner has chat templates of its own. Give the text that it echoed, with --raw, or its ids.",
)


def read_llama_results(path: Path, bundle: Bundle) -> Dump:
    tensors = read_gguf(path).tensors
    if not {"tokens", "logits"} <= tensors.keys():
        raise QnnRunnerError(f"{path} has no `tokens` and `logits`. Give what `llama-results -o FILE` has written.")
    count, size = (int(np.prod(tensors[name].shape)) for name in ("tokens", "logits"))
    if size != count * bundle.vocabulary or tensors["tokens"].type.kind.name != "I32":
        raise QnnRunnerError(
            f"{path} has {size} logits for {count} tokens of {bundle.vocabulary}. Give the GGUF that ran."
        )
    ids, logits = tensors["tokens"].read().ravel(), tensors["logits"].read().reshape(count, -1)
    return Dump(calls_with_logits(bundle, path, ids, logits, []), [], [])


def read_runner_logits(
    path: Path, bundle: Bundle, prompt: Sequence[int], answer_of: Callable[[Array], Sequence[int]]
) -> Dump:
    """`--dump_logits_path` has every row of each prompt call, padding too, and then a row for each decoded token.

    `answer_of` gets the likeliest token after the prompt and after each of those, and gives the ids that were fed.
    """
    if not 0 < len(prompt) <= bundle.context:
        raise QnnRunnerError(f"{path} holds no ids. Give the run's prompt too, with -p, --prompt-file or --ids.")
    exit, steps = bundle.graphs[-1].exit, plan_steps(bundle.pipelines, 0, 0, len(prompt), 0)
    file = BinaryFile(path, "the logits of ExecuTorch's runner", "Give the program and the prompt that it ran.")
    count, rest = divmod(file.size, bundle.vocabulary * np.dtype(exit.dtype).itemsize)
    of_the_prompt = sum(step.pipeline.width for step in steps)
    if rest or not of_the_prompt <= count <= of_the_prompt + bundle.context - len(prompt):
        raise file.damaged(
            f"it is not {of_the_prompt} rows of {bundle.vocabulary} {exit.dtype}, and one for each token after"
        )
    rows = file.array(exit.dtype, count * bundle.vocabulary).reshape(count, -1)
    rows = np.concatenate((rows[: len(prompt)], rows[of_the_prompt:]))
    answer = answer_of(rows[len(prompt) - 1 :].argmax(axis=1))[: len(rows) - len(prompt)]
    trace: list[TracedCall] = calls_with_logits(bundle, path, np.array(prompt), exit.decode(rows[: len(prompt)]), [])
    for token, logits in zip(answer, rows[len(prompt) :], strict=False):
        trace += calls_with_logits(bundle, path, np.array([token]), exit.decode(logits)[None], trace)
    left = len(rows) - len(prompt) - len(answer)
    unknown = Finding(
        f"Not checked: the logits after {counted(left, 'generated token')}, which the file does not name.",
        fix="Give the runner's answer with --continuation.",
    )
    return Dump(trace, [_IDS_ARE_YOURS, unknown] if left else [_IDS_ARE_YOURS], [])
