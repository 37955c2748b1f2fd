"""`run --record`: known-good inputs and outputs of every call, and the host contract in words."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline, input_roles, output_roles
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.system.files import write_json
from context_bins.system.limits import check_space
from context_bins.system.progress import track
from qnn_runner.dump_files import file_stem
from qnn_runner.dump_reader import CONTRACT_PAGE, DUMP_FORMAT, DUMP_INFO
from qnn_runner.feeds import BLOCKED
from qnn_runner.trace import Trace, TracedCall


def write_dump(
    trace: Trace, bundle: Bundle, folder: Path, keeps: Callable[[int], bool] = lambda _: True, cache_inputs: bool = True
) -> None:
    """`keeps` chooses steps by number."""
    calls = [call for call in trace if keeps(call.step)]
    files = [file for call in calls for file in _files(call, cache_inputs)]
    check_space(
        folder, sum(spec.nbytes for _, spec, _ in files), "Record less with --record-steps or --no-cache-inputs."
    )
    for place, spec, tensors in track(files, "Writing the dump"):
        (folder / place).mkdir(parents=True, exist_ok=True)
        tensors[spec.name].tofile(folder / place / f"{file_stem(spec)}.raw")
    steps = {
        call.step: {"graph": call.graph.kind, "real_rows": call.rows and [call.rows[0], call.rows[-1]]}
        for call in calls
    }
    write_json(folder / DUMP_INFO, {"format": DUMP_FORMAT, "steps": steps})
    (folder / CONTRACT_PAGE).write_text(contract_page(bundle), encoding="utf-8")


def _files(call: TracedCall, cache_inputs: bool) -> Iterator[tuple[str, TensorSpec, Mapping[str, Array]]]:
    left_out = set() if cache_inputs else {port.past for port in call.graph.cache}
    for side, specs, tensors in (("in", call.graph.inputs, call.inputs), ("out", call.graph.outputs, call.outputs)):
        place = f"step_{call.step:04}/shard_{call.graph.shard}/{side}"
        yield from ((place, spec, tensors) for spec in specs if spec not in left_out)


def contract_page(bundle: Bundle) -> str:
    sections = [
        _INTRODUCTION,
        _positions(bundle),
        *(_pipeline(pipeline, bundle) for pipeline in bundle.pipelines),
        _CACHE,
    ]
    return "\n".join([*sections, _tensor_table(bundle)])


_INTRODUCTION = """\
# What the host must do

Each `step_N/shard_K` folder holds one call: `in/` as it was fed and `out/` as it came back, headerless,
little-endian and row-major. A step is one pass through the shards. Below, `n` tokens came before the step and
it has `m` real tokens. Bind tensors **by name**: a compiled graph orders its inputs and outputs differently.

## Encodings

A tensor with a scale holds `code = round(real / scale) + zero point`, clamped to its type. Zero is the zero
point, not the byte 0. Where an output goes into an input of another scale, zero point or type, decode it and
encode it again. That holds for the hidden state between shards and for the cache.
"""

_CACHE = """\
## Cache update

The graphs give only the new keys and values, and the host owns the cache. After a call, copy the `m` real rows
of each key and value output to slots `n .. n+m-1` of the input for the same layer, kind and head, along the time
axis in the table below. Every graph has cache inputs of its own length, so copy slot by slot when you change
graphs. An empty slot holds the encoded zero. Filling the cache from the right works too, if the mask agrees.
"""


def _positions(bundle: Bundle) -> str:
    text = "## Positions\n\nReal tokens have positions `n .. n+m-1`, and pad rows have position 0.\n"
    if not (cos := next((graph.cos for graph in bundle.graphs if graph.cos), None)):
        return text
    rope, pairs = bundle.rope, cos.shape[-1]
    frequencies = ", ".join(f"{value:.9g}" for value in rope.frequencies(pairs, bundle.context))
    return text + (
        f"Column `i` of the tables is `{rope.amplitude:.9g} * cos(position * f[i])`, and the same with sin. "
        f"With theta {rope.rope_theta:.10g} and {rope.scaling_in_words}, the frequencies are:"
        f"\n\n    {frequencies}\n"
    )


def _pipeline(pipeline: Pipeline, bundle: Bundle) -> str:
    width, slots, window = pipeline.width, pipeline.slots, bundle.settings.window
    first = f"{width}-m" if pipeline.pads_left else "0"
    side = "left, since only the last row has logits" if pipeline.pads_left else "right"
    past = (
        f"Columns `0 .. {slots - 1}` are the cache's slots, of which `0 .. n-1` are open. "
        if slots
        else "There is no past. "
    )
    return (
        f"## The {pipeline.graphs[0].kind} graphs: {width} token(s) a call, context {pipeline.context}\n\n"
        + (f"- **Padding** goes on the {side}: real tokens start in row `{first}`.\n" if width > 1 else "")
        + f"- **Mask**: added to the scores. Open is 0; blocked is {BLOCKED:g} or the type's lowest value. "
        + f"{past}Column `{slots} + r` is this call's row `r`: a real row opens the real rows up to itself.\n"
        + (f"- **Window**: a row opens only the last {window} of those tokens, itself included.\n" if window else "")
        + f"- **Logits** for the next token are in row `{0 if pipeline.graphs[-1].exit_rows == 1 else 'm-1'}`.\n"
    )


def _tensor_table(bundle: Bundle) -> str:
    lines = ["## Tensors", "", "| Graph | Side | Tensor | Meaning | Storage |", "| --- | --- | --- | --- | --- |"]
    for graph in bundle.graphs:
        ports = {spec: port for port in graph.cache for spec in (port.past, port.new)}
        for side, roles in (("in", input_roles(graph)), ("out", output_roles(graph))):
            for role, spec in roles:
                if port := ports.get(spec):
                    role += (
                        f" of layer {port.layer}, heads {port.heads[0]}-{port.heads[-1]}, time on axis {port.time_axis}"
                    )
                lines.append(
                    f"| {graph.kind} {graph.shard} | {side} | `{file_stem(spec)}` | {role} | {spec.describe()} |"
                )
    return "\n".join(lines) + "\n"
