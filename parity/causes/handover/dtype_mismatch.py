"""Bytes of one type read as another."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.inputs import WrongHidden, WrongIds, WrongInput
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.inputs.entries import interleaved_steps
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.logits.hosts import HostCall, in_shard
from parity.history.fed import fed_ids

if TYPE_CHECKING:
    from torch import nn

RightValues = Callable[[Mismatch], Array]

_IDS_FIX = "Write the ids as the tensor's own integer type, and give qnn-net-run --use_native_input_files."
_TYPES = ("float16", "float32", "uint16", "int16")


@explains(WrongHidden, "dtype-mismatch", "host")
def hidden_state(symptom: WrongHidden) -> Iterator[Explanation]:
    giver = symptom.shards[symptom.view.graph.shard - 2].view
    if all(giver.exit_known[mismatch.step.tokens].all() for mismatch in symptom.sample):
        yield from _misread(symptom, lambda mismatch: giver.exit[mismatch.step.tokens])


@explains(WrongPositions, "dtype-mismatch", "host")
def tables(symptom: WrongPositions) -> Iterator[Explanation]:
    cos = symptom.call.graph.cos
    if cos is None:
        return

    def right_table(mismatch: Mismatch) -> Array:
        positions = symptom.view.conversation.positions[mismatch.step.tokens]
        right_cos, right_sin = symptom.model.tables(positions + (symptom.offset or 0))
        return right_cos if symptom.first.tensor == cos.name else right_sin

    yield from _misread(symptom, right_table)


def _misread(symptom: WrongInput, right: RightValues) -> Iterator[Explanation]:
    spec = next(spec for spec in symptom.call.graph.inputs if spec.name == symptom.first.tensor)
    for dtype in (dtype for dtype in _TYPES if dtype != spec.dtype):
        claim = f"Read as {dtype}, the bytes are the right values"
        if proof := symptom.prove_each(claim, partial(_reads_as, dtype, spec, right), strength=(0,)):
            yield Explanation(
                f"`{spec.name}` is {spec.dtype}, but its bytes are {dtype} values.",
                f"Convert the values to {spec.describe()}; do not copy the bytes.",
                proof,
                {"dtype": dtype},
            )


def _reads_as(dtype: str, spec: TensorSpec, right_values: RightValues, mismatch: Mismatch) -> bool | None:
    """None where the real rows lie beyond the bytes that fitted into the tensor, or the tensor was not dumped."""
    inputs, right = mismatch.view.call(mismatch.step).inputs, right_values(mismatch)
    data = inputs[spec.name].tobytes() if spec.name in inputs else b""
    padded = np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)
    values = padded[mismatch.step.rows.start * right.shape[1] :][: right.size]
    if len(values) < policy.LEAST_MISREAD_VALUES:
        return None
    values, right = np.nan_to_num(values).astype(np.float64), right.ravel()[: len(values)]
    if np.dtype(dtype).kind == "f":
        near_zero = policy.MISREAD_ERROR / 2 * np.abs(right).max()
        return bool(np.allclose(values, right, rtol=policy.MISREAD_ERROR, atol=near_zero))
    # Codes of some encoding. A tensor that is itself quantized would show that as an encoding mismatch.
    if spec.encoding or not (values.std() > 0 and right.std() > 0):
        return False
    return bool(np.corrcoef(values, right)[0, 1] > policy.MISREAD_CORRELATION)


@explains(WrongIds, "dtype-mismatch", "host")
def wider_ids(symptom: WrongIds) -> Iterator[Explanation]:
    interleaved = interleaved_steps(symptom.view)
    as_int64 = np.asarray(fed_ids(symptom.call))[::2].tolist()[:8]
    claim = f"Read as int64, the bytes are the ids {as_int64}. A zero follows every id, through the padding too,"
    if proof := symptom.prove_each(claim, lambda mismatch: mismatch.step in interleaved):
        yield Explanation("The ids were written as int64 into an int32 tensor.", _IDS_FIX, proof, {"dtype": "int64"})


@explains(WrongOutputs, "dtype-mismatch", "host")
def ids_that_never_arrived(symptom: WrongOutputs) -> Iterator[Explanation]:
    """If the graph does the same on the host, then it is the graph that ignores its ids."""
    found, reference = symptom.found, symptom.reference
    if not found.graph.embeds or found.tap.layer > 0 or found.finding.origin == "graph":
        return
    held_floats = found.check.view.call(found.step).float_ids
    how = "float32 values were read as integers" if held_floats else "int32 ids were read as float32"
    for token in (0, reference.config.vocab_size - 1):
        patch = partial(_feed_one_id, reference.embedding, token)
        if proof := symptom.prove(patch):
            message = f"The graph saw id {token} for every token, whatever the prompt: {how}."
            yield Explanation(message, _IDS_FIX, proof, patch=patch, module=reference.embedding)


def _feed_one_id(embedding: str, token: int, name: str, stage: "nn.Module", _: ExitStack) -> None:
    if name == embedding:
        stage.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone().fill_(token),))


@explains(UnseenHost, "dtype-mismatch", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    message = "The graph saw id 0 for every token, whatever the prompt: int32 ids were read as float32."
    yield from suppose(_with_zero_ids, message, _IDS_FIX)
    for graph in (graph for graph in host.graphs[1:] if graph.entry.dtype == "uint16"):
        message = f"`{graph.entry.name}` is uint16, but its bytes are float16 values."
        fix = f"Convert the values to {graph.entry.describe()}; do not copy the bytes."
        mistake = in_shard(graph.shard, _with_float16_bytes)
        yield from suppose(mistake, message, fix, shard=graph.shard, values={"dtype": "float16"})


def _with_zero_ids(call: HostCall) -> HostCall:
    return replace(call, entry=np.zeros_like(call.entry)) if call.graph.embeds else call


def _with_float16_bytes(call: HostCall) -> HostCall:
    return replace(call, entry=call.graph.entry.decode(call.entry.astype(np.float16).view(np.uint16)))
