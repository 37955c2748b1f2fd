"""Repairing a run's faults, to measure how much that recovers. A repair proves no cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline
from context_bins.findings import QnnRunnerError
from context_bins.model.settings import model_settings
from context_bins.system.progress import log
from context_bins.system.words import numbered
from parity.diagnosis.faults import Fault
from parity.diagnosis.stages import Diagnosis
from parity.drive.tokens import RecordedRun
from parity.history.shard_view import view_shards
from parity.history.timeline import read_timeline
from parity.measure import decibels, relative_error, score_logits
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from parity.repair.maths import overflows_in_arithmetic_norms
from parity.repair.stand_in import WithPyTorch
from parity.report.data import Outcome, RepairTrial, Report
from parity.summary.texts import generation
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import stop_ids
from qnn_runner.programs import program_of
from qnn_runner.tokenizer import load_tokenizer

_APP_CANNOT_RUN = (
    "Your app cannot be run from here. So `after` is the text to expect once it is fixed, and how well the dump "
    "agrees with PyTorch when PyTorch makes the same mistake."
)
Drive = Callable[[Bundle, Backend], RecordedRun]


@dataclass(frozen=True)
class _Repaired:
    bundle: Bundle
    stood_in: frozenset[int] = frozenset()  # the shards that PyTorch runs
    action: str = ""  # the latest


def rerun_without_faults(
    bundle: Bundle, backend: Backend, reference: Reference, faults: Sequence[Fault], drive: Drive, before: Outcome
) -> list[RepairTrial]:
    """Repair the faults one after another, and run again after each."""
    repairs, repaired = list[RepairTrial](), _Repaired(bundle)
    for index, fault in enumerate(faults):
        earlier, repaired = repaired, _repairing(fault, repaired, reference, backend.name)
        if repairs and (repaired.bundle, repaired.stood_in) == (earlier.bundle, earlier.stood_in):
            repairs[-1] = replace(repairs[-1], findings=[*repairs[-1].findings, index])  # that trial was without it too
            continue
        log.debug("Running again with finding %d repaired", index + 1)
        try:
            after = _rerun(repaired.bundle, WithPyTorch(backend, reference, repaired.stood_in), reference, drive)
        except QnnRunnerError as error:
            log.info("Finding %d could not be repaired: %s", index + 1, error)
            break
        repairs.append(RepairTrial([index], repaired.action, before, after))
        before = after
    return repairs


def _repairing(fault: Fault, so_far: _Repaired, reference: Reference, backend: str) -> _Repaired:
    bundle = so_far.bundle
    if overflows_in_arithmetic_norms(fault.finding, bundle):
        action = f"The fix was applied to the ONNX graphs, which ran on {backend} again."
        return replace(so_far, bundle=_with_fused_norms(bundle), action=action)
    if guilty := _guilty_shards(fault):
        action = f"PyTorch stood in for {numbered('shard', guilty)}, so this shows only that the rest is sound."
        return replace(so_far, stood_in=so_far.stood_in | guilty, action=action)
    model = model_settings(reference.checkpoint.folder)
    settings = replace(bundle.settings, rope=model.rope, window=model.window, sliding_rope=model.sliding_rope)
    action = f"The shards ran on {backend} again, with the model's own RoPE and window."
    return replace(so_far, bundle=replace(bundle, settings=settings), action=action)


def _guilty_shards(fault: Fault) -> set[int]:
    """None, where our own host loop fed something wrong because the bundle's settings told it to."""
    placed = {fault.finding.shard} if fault.finding.shard and fault.finding.origin != "host" else set()
    return placed | {graph.shard for graph in fault.graphs}


def _with_fused_norms(bundle: Bundle) -> Bundle:
    fused = [tuple(program_of(graph).with_fused_norms() for graph in each.graphs) for each in bundle.pipelines]
    return replace(bundle, pipelines=tuple(map(Pipeline, fused)))


def _rerun(bundle: Bundle, backend: Backend, reference: Reference, drive: Drive) -> Outcome:
    reference.make_room()
    recorded = drive(bundle, backend)
    [conversation] = read_timeline(bundle, recorded.trace, {}).conversations
    last = view_shards(conversation, reference.rotary)[-1]
    expected = FreeRun(reference).logits(conversation.ids.tolist())[last.exit_known]
    logits, tokenizer = last.exit[last.exit_known], load_tokenizer(bundle)
    return Outcome(
        error=decibels(relative_error(logits, expected).max()),
        kl=score_logits(expected, logits).kl,
        generated=generation(recorded.ids, tokenizer, stop_ids(bundle, tokenizer)),
    )


def repair_in_the_reference(report: Report, diagnosis: Diagnosis) -> list[RepairTrial]:
    """A dump cannot be run again. What its findings leave unexplained is what a repair would leave.

    None where no cause is known, or there is no error to measure it by.
    """
    explained = [index for index, fault in enumerate(diagnosis.faults) if fault.finding.cause]
    if not explained or report.outcome.error is None or all(shard.local is None for shard in report.shards):
        return []
    after = Outcome(decibels(diagnosis.unexplained), None, report.reference)
    return [RepairTrial(explained, _APP_CANNOT_RUN, report.outcome, after)]
