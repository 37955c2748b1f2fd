"""`parity` on a run of our own scheduler. This file needs no PyTorch, so the shards can run while that loads."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import LOADING_PYTORCH, log
from parity import policy
from parity.drive import tokens
from parity.report.data import Report
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend, Call
from qnn_runner.backends.wrapper import BackendWrapper
from qnn_runner.chat import Chat
from qnn_runner.images import look_at
from qnn_runner.scheduler import Scheduler
from qnn_runner.templates import DEFAULT_PROMPT

if TYPE_CHECKING:
    from parity.reference.model import Reference


def check_run(
    bundle: Bundle,
    backend: Backend,
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    shard: int | None = None,
    max_kl: float = policy.MAX_KL,
    thorough: bool = False,
    intermediates: bool = False,
    continuation: str | Sequence[int] | None = None,
    reference_device: str = "cpu",
    repairs: bool = True,
    images: Sequence[str | Path] = (),
) -> Report:
    """Generate up to `limit` tokens and compare every call with PyTorch, or only `shard`, fed from PyTorch.

    Graphs that those tokens do not reach get a short run of their own.
    A `continuation` is replayed after the prompt in place of generating. So is some prose, where the shards would
    have to be read from disk for every token. With `repairs`, the run is repeated with each fault out of the way.
    `images` are files that go with the prompt.
    """
    check_shard(bundle, shard)
    if shard and thorough:
        raise QnnRunnerError("--thorough runs the whole pipeline. Leave --shard out.")
    look = look_at(bundle, backend, images)
    bundle = look.bundle
    fit = Scheduler(bundle, backend).fit
    plan = tokens.plan_tokens(bundle, Chat(bundle, backend).prompt_ids(prompt, raw), continuation, fit, limit)
    starts_at_once = fit is Fit.TOGETHER and not backend.emulated and not shard  # the others are announced first
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(_open_reference, bundle, reference_device)
        recorded = tokens.drive(bundle, _Beside(backend, opening), plan) if starts_at_once else None
        log.debug(LOADING_PYTORCH)
    reference = opening.result()
    from parity.own_run import OwnRun, RunOptions
    from parity.pipeline import judge

    tokens.announce(bundle, backend, plan, reference.weights / (bundle.shards if shard else 1))
    text = prompt if isinstance(prompt, str) and not raw else None
    evidence = OwnRun(bundle, backend, reference, RunOptions(plan, text, shard, thorough, repairs), recorded)
    evidence.look = look
    # One shard's KL is not the bundle's, which is what the limit is for.
    return judge(evidence, None if shard else max_kl, intermediates)


def check_shard(bundle: Bundle, shard: int | None) -> None:
    if shard is not None and not 1 <= shard <= bundle.shards:
        raise QnnRunnerError(f"There is no shard {shard}. Choose --shard from 1 to {bundle.shards}.")


def _open_reference(bundle: Bundle, device: str) -> "Reference":
    from parity.reference.opening import open_reference

    return open_reference(bundle, device)


class _Beside(BackendWrapper):
    """Stops the run as soon as the reference has been refused."""

    def __init__(self, backend: Backend, opening: "Future[Reference]") -> None:
        super().__init__(backend)
        self._opening = opening

    def run(self, calls: Sequence[Call]) -> None:
        if self._opening.done():
            self._opening.result()
        super().run(calls)
