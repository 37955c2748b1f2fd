"""Bytes of one type read as another."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from context_bins.contract.tensors import Array, TensorSpec
from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.inputs import WrongHidden, WrongIds, WrongInput
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.inputs.entries import Mismatch

_IDS_FIX = "Write the ids as the tensor's own integer type, and give qnn-net-run --use_native_input_files."


@explains(WrongHidden, "dtype-mismatch")
def hidden_state(symptom: WrongHidden) -> Iterator[Explanation]:
    giver = symptom.shards[symptom.view.graph.shard - 2].view
    if all(giver.exit_known[mismatch.step.tokens].all() for mismatch in symptom.sample):
        yield from _misread(symptom, {mismatch: giver.exit[mismatch.step.tokens] for mismatch in symptom.sample})


@explains(WrongPositions, "dtype-mismatch")
def tables(symptom: WrongPositions) -> Iterator[Explanation]:
    if cos := symptom.call.graph.cos:
        table = int(symptom.first.tensor != cos.name)
        at = {mismatch: np.array(mismatch.step.tokens) + (symptom.offset or 0) for mismatch in symptom.sample}
        yield from _misread(symptom, {mismatch: symptom.model.tables(each)[table] for mismatch, each in at.items()})


def _misread(symptom: WrongInput, right: dict[Mismatch, Array]) -> Iterator[Explanation]:
    spec = next(spec for spec in symptom.call.graph.inputs if spec.name == symptom.first.tensor)
    for dtype in {"float16", "float32", "uint16", "int16"} - {spec.dtype}:
        checks = [_reads_as(dtype, spec, mismatch, values) for mismatch, values in right.items()]
        if any(checks) and False not in checks:
            yield Explanation(
                f"`{spec.name}` is {spec.dtype}, but its bytes are {dtype} values.",
                f"Convert the values to {spec.describe()}; do not copy the bytes.",
                Proof(f"Read as {dtype}, the bytes are the right values in {symptom.sample_in_words}.", (0,)),
                {"dtype": dtype},
            )


def _reads_as(dtype: str, spec: TensorSpec, mismatch: Mismatch, right: Array) -> bool | None:
    """None where the real rows lie beyond the bytes that fitted into the tensor."""
    data = mismatch.view.call(mismatch.step).inputs[spec.name].tobytes()
    values = np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)[
        mismatch.step.rows.start * right.shape[1] :
    ]
    if (count := min(len(values), right.size)) < 4:
        return None
    values, right = np.nan_to_num(values[:count]).astype(np.float64), right.ravel()[:count]
    if np.dtype(dtype).kind == "f":
        return bool(np.allclose(values, right, rtol=2e-3, atol=1e-3 * np.abs(right).max()))
    # Codes of some encoding. A tensor that is itself quantized would show that as an encoding mismatch.
    return bool(
        spec.encoding is None and values.std() > 0 and right.std() > 0 and np.corrcoef(values, right)[0, 1] > 0.99999
    )


@explains(WrongIds, "dtype-mismatch")
def zeros_among_the_ids(symptom: WrongIds) -> Iterator[Explanation]:
    ids = symptom.view.conversation.ids[symptom.first.step.tokens]
    if len(ids) > 1 and (ids[::2] > 0).all() and not ids[1::2].any():
        proof = Proof(f"Read as int64, the bytes are the ids {ids[::2].tolist()[:8]}, with no zero among them.")
        yield Explanation("The ids were written as int64 into an int32 tensor.", _IDS_FIX, proof, {"dtype": "int64"})
    elif not ids.any():
        proof = Proof("int32 ids that are read as float32 are all but zero. The dump cannot show what they were.")
        yield Explanation("Every id of the prompt is 0.", _IDS_FIX, proof, certain=False)


@explains(WrongOutputs, "dtype-mismatch")
def ids_that_never_arrived(symptom: WrongOutputs) -> Iterator[Explanation]:
    found, reference = symptom.found, symptom.reference
    for token in (0, reference.config.vocab_size - 1) if found.graph.embeds and found.tap.layer == 0 else ():

        def tweak(name: str, stage: nn.Module, _: ExitStack, token: int = token) -> None:
            if name == reference.embedding:
                stage.register_forward_pre_hook(lambda _, inputs: (torch.full_like(inputs[0], token),))

        # If the graph does that on the host too, then it is the graph that ignores its ids.
        if found.finding.origin != "graph" and (proof := symptom.prove(tweak)):
            floats = found.check.view.call(found.step).float_ids
            how = "float32 values were read as integers" if floats else "int32 ids were read as float32"
            message = f"The graph saw id {token} for every token, whatever the prompt: {how}."
            yield Explanation(message, _IDS_FIX, proof, tweak=tweak, module=reference.embedding)
