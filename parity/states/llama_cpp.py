"""`parity` on llama.cpp: a session that it saved, or one that we have it save."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from android_push import Phone
from android_push.llama_cpp import run_on_phone
from context_bins.bundles.bundle import Bundle
from context_bins.bundles.llama_cpp import gguf_bundle
from context_bins.findings import QnnRunnerError
from context_bins.results.table import Table
from context_bins.runtimes.gguf_file import read_gguf
from context_bins.system.child import DEFAULT_TIMEOUT
from parity import policy
from parity.checks.genie import check_greedy_choices
from parity.checks.gguf import prompt_text
from parity.checks.prompt import check_prompt
from parity.checks.result import CheckResult
from parity.compare.outputs.local import LocalCheck
from parity.compare.true_tokenizer import TrueTokenizer, true_tokenizer
from parity.history.saved_state import StateTrace, likeliest_trace, trace_of
from parity.pipeline import judge
from parity.reference.model import Reference
from parity.report.data import Report
from parity.states.evidence import StateEvidence
from parity.states.gguf import GgufEvidence, open_weights
from qnn_runner.states.llama_job import LlamaJob, find_program, run_here
from qnn_runner.states.llama_session import read_session
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.tokenizer import require_unicode

RUNTIME = "llama.cpp"
_BATCH = 256  # llama.cpp rounds its context up to so many tokens


def check_llama_cpp(
    bundle: Bundle,
    build: str | Path,
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    flags: Sequence[str] = (),
    raw: bool = False,
    max_kl: float = policy.MAX_KL,
    phone: Phone | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    reference_device: str = "cpu",
) -> Report:
    """Run a GGUF under a build of llama.cpp, here or on a phone, with your `flags`, and check the session it saves."""
    if not bundle.graphs[0].weights_file:
        raise QnnRunnerError(f"--llama-cpp needs a GGUF file, and {bundle.folder} is none. Give one, or leave it out.")
    if not (isinstance(prompt, str) and prompt):
        raise QnnRunnerError("llama.cpp takes text, and no ids. Give -p or --prompt-file.")
    program, tokenizer = find_program(Path(build)), true_tokenizer(bundle.checkpoint())
    if tokenizer is None:
        raise QnnRunnerError(f"llama.cpp takes text, and {bundle.checkpoint().ref.name} has no tokenizer. Add its own.")
    gguf = read_gguf(bundle.folder)
    text = require_unicode(prompt) if raw else prompt_text(gguf, bundle, tokenizer, require_unicode(prompt))
    needed = 2 * len(tokenizer.encode(text)) + limit  # a GGUF's own tokenizer may be at fault
    context = bundle.options.context or min(bundle.context, needed + -needed % _BATCH)
    bundle = gguf_bundle(bundle.folder, replace(bundle.options, context=context))  # LongRoPE goes by the context
    job = LlamaJob(program, bundle.folder, text, limit, context, flags)
    with tempfile.TemporaryDirectory() as scratch:
        session = Path(scratch) / "session"
        if phone:
            run_on_phone(phone, job, session)
        else:
            run_here(job, session, timeout)
        readings = read_session(session, gguf, bundle.graphs[0])
        weights = open_weights(bundle, reference_device)
        trace = _with_its_answer(likeliest_trace(readings, bundle, weights.reference), bundle, tokenizer, text)
    evidence = _Answered(bundle, weights.reference, trace, None if raw else prompt)
    return judge(GgufEvidence(evidence, weights, max_kl), max_kl=None)


def _with_its_answer(trace: StateTrace, bundle: Bundle, tokenizer: TrueTokenizer, text: str) -> StateTrace:
    """The prompt ends where the ids have spelled its text. The last token is judged as a choice, and not as a row."""
    ids, state, spelled = trace.ids, trace.state, "".join(text.split())
    ends = (end for end in range(1, len(ids)) if "".join(tokenizer.decode(ids[:end]).split()).endswith(spelled))
    length = next(ends, len(ids))
    while length < len(ids) and tokenizer.decode(ids[: length + 1]).endswith(text):  # its last white space
        length += 1
    rows = np.s_[:, :, : len(ids) - 1 if length < len(ids) else None]
    return trace_of(
        replace(state, keys=state.keys[rows], values=state.values[rows], generated=len(ids) - length), bundle
    )


class _Answered(StateEvidence):
    """`message` is the user's, where the prompt's ids are meant to be the template's for it."""

    def __init__(self, bundle: Bundle, reference: Reference, trace: StateTrace, message: str | None) -> None:
        super().__init__(RUNTIME, bundle, reference, trace)
        self._message = message

    def _check_the_rest(self, check: LocalCheck, table: Table) -> CheckResult:
        if not self._trace.state.generated:
            return super()._check_the_rest(check, table)
        results = check_prompt(self.bundle, self._reference, *self.prompt_and_answer(None), self._message)
        return results if table.faults else results + CheckResult([check_greedy_choices(self._trace, check)])
