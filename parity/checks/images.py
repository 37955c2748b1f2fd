"""The rows of an image encoder's calls: the pixels and constants that it was fed, and what it gave."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from context_bins.contract.graphs import Encoder
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import Finding
from context_bins.results.bundle_rows import ENCODER
from context_bins.results.table import Row, Subject
from context_bins.system.progress import track
from context_bins.vision.pictures import Processor
from context_bins.vision.tower import Tower
from parity import policy
from parity.basis.rebased import basis_of
from parity.causes.image.symptoms import WrongPixels
from parity.causes.registry import catalogue
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison
from parity.compare.images.encoder import EncoderCheck
from parity.compare.images.picture import right_pictures
from parity.compare.outputs.errors import TapError
from parity.history.fed import open_columns
from parity.measure import relative_error
from parity.reference.batch import Precision
from parity.report.words import difference
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import run_alone
from qnn_runner.images import Look, constant_inputs, encoder_of, processor_of
from qnn_runner.trace import TracedCall

_PIXELS, _CONSTANTS = Subject("input", "of pixels"), Subject("input", "of the encoder's positions and masks")
_RANGE = Subject("loss", "of image rows beyond the range of the first shard's input")
_TOO_BLUNT = Row.blocked(
    Subject("run", "of the image encoder"),
    "Rounding hides too much to vouch for the image encoder.",
    "Check a float one.",
)
_NO_PIXELS = Row.blocked(ENCODER, "The dump lacks the pixels that the encoder was fed.", "Dump its inputs too.")


def check_images(look: Look, main: Comparison, tower: Tower) -> CheckResult:
    encoder, processor, rows, notes = encoder_of(look.bundle), processor_of(look.bundle), list[Row](), list[Finding]()
    if not look.pictures:
        rows.append(Row.left_out(_PIXELS, "not the pixels, for want of --image"))
    for index, call in enumerate(track(look.calls, "Comparing the image encoder with PyTorch")):
        if encoder.entry.name not in call.inputs:
            rows.append(replace(_NO_PIXELS, subject=Subject("output", f"of encoder call {index + 1}")))
            continue
        place = Finding("", "host", step=call.step, graph=encoder.kind, tensor=encoder.entry.name)
        if look.pictures:
            pixels = _check_pixels(call, look.pictures[index], processor, place)
            rows, notes = [*rows, *pixels.rows], [*notes, *pixels.notes]
        constants = constant_inputs(encoder, processor.layout)
        wrong = [*_wrong_constants(call, encoder, constants, place)]
        rows.append(Row.with_findings(_CONSTANTS, wrong))
        if not wrong:
            rows += _check_outputs(call, _encoder_check(call, constants, main, tower), main.targets.name)
        rows.append(Row.with_findings(_RANGE, _clipped_rows(call, look.bundle.graphs[0].entry)))
    return CheckResult(rows, notes)


def _check_pixels(call: TracedCall, picture: Image, processor: Processor, place: Finding) -> CheckResult:
    spec = call.graph.entry
    fed = spec.decode(call.inputs[spec.name])
    seen, ways = processor.seen(fed), list(right_pictures(picture, processor, spec))
    if way := next((each for each in ways if each.is_(seen)), None):
        notes = [] if way is ways[0] else [Finding(f"The picture was {way.how} to fit the encoder, which is no fault.")]
        return CheckResult([Row(_PIXELS, "passed")], notes)
    errors, tolerances = ways[0].errors(seen), ways[0].tolerances
    scale = int((errors / tolerances).argmax())
    evidence = (
        f"`{spec.name}` differs from the picture by {errors[scale]:.3g} of the way from black to white. "
        f"Resizing explains {tolerances[scale] / policy.FACTOR:.2g}."
    )
    place, symptom = replace(place, evidence=(evidence,)), WrongPixels(fed, spec, picture, processor)
    tried = catalogue().explain(symptom)
    if len({(each.order, each.is_bgr, each.turn) for each in symptom.preparations}) == 1:  # its mistakes are no rivals
        findings = [each.at(place) for each in {each.cause: each for each in tried.fitting}.values()]
    else:
        findings = [tried.best.in_doubt("Another mistake gives these pixels too.").at(place)] if tried.best else []
    unexplained = replace(
        place,
        message="The encoder was not fed this picture.",
        fix="Compare the two pictures in the report, and check that --image is the file that the app was given.",
    )
    return CheckResult([Row.with_findings(_PIXELS, findings or [unexplained])], tried.notes)


def _wrong_constants(
    call: TracedCall, encoder: Encoder, constants: dict[str, Array], place: Finding
) -> Iterator[Finding]:
    for role, spec in ((role, spec) for role, spec in encoder.constants if spec.name in call.inputs):
        fed, right = spec.decode(call.inputs[spec.name]), spec.decode(constants[spec.name])
        if role.endswith("mask"):
            is_right = np.array_equal(open_columns(fed), open_columns(right))
        else:
            is_right = bool(np.abs(fed - right).max() < policy.SAME_POSITION)
        if not is_right:
            message = f"`{spec.name}` of the image encoder is not that of a picture of this size."
            yield replace(place, message=message, tensor=spec.name, fix="Feed the one that `run --record` writes.")


def _encoder_check(call: TracedCall, constants: dict[str, Array], main: Comparison, tower: Tower) -> EncoderCheck:
    """A binary with quantized edges is taken for w8a16, as AI Hub's encoders are."""
    encoder, stream = encoder_of(main.history.bundle), basis_of(main.history.reference).hidden
    own = encoder.source.arithmetic if encoder.source else None
    weight_bits = own.weight_bits if own else 8 if encoder.exit.encoding else None
    has_coarse_tables = any(
        not np.allclose(call.inputs.get(name, each), each, atol=policy.TABLE_SLACK) for name, each in constants.items()
    )
    is_fp16 = has_coarse_tables or (own and own.floats == "float16")
    floats = "float16" if is_fp16 else _floats_of(call, main)
    precision = Precision(floats, weight_bits, activation_bits=own.activation_bits if own else 16)
    return EncoderCheck(tower, encoder, {**constants, **call.inputs}, precision, stream.matrices[0] if stream else None)


def _floats_of(call: TracedCall, main: Comparison) -> str:
    """An app may run the encoder on another processor than the shards."""
    if main.targets.backend:
        return main.targets.backend.precision
    results = [each for each in call.outputs.values() if each.dtype == np.float32]
    return "float32" if results and not np.array_equal(results[0], results[0].astype(np.float16)) else "float16"


def _check_outputs(call: TracedCall, check: EncoderCheck, backend: str) -> Iterator[Row]:
    for name, error in check.errors(call.outputs).items():
        at = error.worst_at
        row = Row.measured(ENCODER, float(error.error[at]), policy.FACTOR * float(error.floor[at]))
        if row.status == "failed":
            yield replace(row, findings=(_placed(call, check, name, error, backend),))
            return
        yield row if row.sensitivity < policy.UNRELATED else _TOO_BLUNT


def _placed(call: TracedCall, check: EncoderCheck, name: str, error: TapError, backend: str) -> Finding:
    at = error.worst_at
    finding = Finding(
        "The image encoder gives other results than PyTorch for the same pixels.",
        step=call.step,
        graph=check.encoder.kind,
        tensor=name,
        fix="To go further, supply the encoder's ONNX source.",
        evidence=(
            f"Row {at[0]} of `{name}` differs from PyTorch by {difference(error.error[at])}. "
            f"Rounding to {check.precision} explains {difference(error.floor[at])}.",
        ),
    )
    if check.encoder.source is None:
        return finding
    with OrtBackend() as host:
        outputs = run_alone(host, check.encoder, check.inputs)
    if not any(each.fails.any() for each in check.on_host().errors(outputs).values()):
        return replace(
            finding,
            message=f"The image encoder gives other results ({backend}) than its own graph does on the host.",
            origin="backend",
            fix="Check that what ran was compiled from this graph, and try another QNN release.",
        )
    part = check.on_host().first_wrong_part()
    where = f"in {part.module or 'its embedding of the patches'}" if part else "after its last block"
    found = (
        [f"No tensor of the graph is that part's result: the nearest is {difference(part.error)} off."] if part else []
    )
    return replace(
        finding,
        message=f"The image encoder gives other results than PyTorch for the same pixels, {where}.",
        origin="graph",
        module=part.module if part else None,
        fix="Compare that part of the exported encoder with the PyTorch module.",
        evidence=(*finding.evidence, *found),
    )


def _clipped_rows(call: TracedCall, entry: TensorSpec) -> list[Finding]:
    spec = call.graph.exit
    rows = spec.decode(call.outputs[spec.name]).reshape(-1, spec.shape[-1])
    lost = float(relative_error(rows.clip(*entry.limits), rows).max()) if np.isfinite(rows).all() else 0
    if lost <= policy.NOTABLE_CLIPPING:
        return []
    return [
        Finding(
            f"The range of `{entry.name}` cuts {lost:.0%} off an image's row.",
            "quantization",
            shard=1,
            tensor=entry.name,
            fix="Calibrate the shards on prompts with images too. For `export`, give --calibration-image.",
        )
    ]
