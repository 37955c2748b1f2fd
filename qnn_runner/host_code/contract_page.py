"""HOST_CONTRACT.md: what a host must feed to this bundle, in words."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import SLIDING, CachePort, Graph, Pipeline, StateGroup, input_roles, output_roles
from context_bins.contract.tensors import TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.system.words import numbered
from qnn_runner.chat import stop_ids
from qnn_runner.feeds import BLOCKED
from qnn_runner.tokenizer import load_tokenizer

_INTRODUCTION = """\
# What the host must do

A step is one pass through the shards. Below, `n` tokens came before the step and it has `m` real tokens. Tensors
are little-endian and row-major. Bind them **by name**: a compiled graph orders its inputs and outputs differently.
In a record, each `step_N/shard_K` folder holds one call: `in/` as it was fed and `out/` as it came back.

## Encodings

A tensor with a scale holds `code = round(real / scale) + zero point`, clamped to its type. Zero is the zero
point, not the byte 0. Where an output goes into an input of another scale, zero point or type, decode it and
encode it again. That holds for the hidden state between shards and for the cache.
"""

_CACHE = """\
## Cache update

The graphs give only the new keys and values, and the host owns the cache. After a step, copy the `m` real rows
of each key and value output to slots `n .. n+m-1` of the input for the same layer, kind and head, along the time
axis in the table below. Every graph has cache inputs of its own length, so copy slot by slot when you change
graphs. An empty slot holds the encoded zero. Any other order of the slots works too, if the mask agrees.
"""

_RING = "A sliding cache is a ring: token `t` goes to slot `t` modulo its length, over the oldest row.\n"

_STATES = """\
## Recurrent states

Each state input holds the encoded zero at the start of a conversation. After a step, copy each state output whole
into the input of the same layer and kind, of whichever graph runs next. A row goes into the states if its own entry
in the mask is 0, so **block a pad row's own column**, and open the first real row's for it. A state cannot be cut
back: to take tokens back, restore a copy from the end of an earlier step, or start again.
"""


def contract_page(bundle: Bundle) -> str:
    sections = [
        _INTRODUCTION,
        _text(bundle),
        "## Positions\n\nReal tokens have positions `n .. n+m-1`, and pad rows have position 0.\n",
        *_position_inputs(bundle),
        *_further_inputs(bundle.pipelines[0]),
        *(_pipeline(pipeline, bundle) for pipeline in bundle.pipelines),
        _CACHE + (_RING if SLIDING in bundle.group_names else ""),
        *([_STATES] if bundle.has_states else []),
        *([_images(bundle.encoder)] if bundle.encoder else []),
        _tensor_table(bundle),
    ]
    return "\n".join(sections)


def _name(spec: TensorSpec) -> str:
    return _as_code(spec.name)


def _as_code(text: str) -> str:
    """Markdown's code span, within a table too, whatever the text holds."""
    spelled = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text).replace("|", r"\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", spelled)), default=0))
    return f"`{spelled}`" if len(fence) == 1 else f"{fence} {spelled} {fence}"


def _text(bundle: Bundle) -> str:
    tokenizer = load_tokenizer(bundle)
    stops = sorted(stop_ids(bundle, tokenizer))
    lines = [f"**Stop** after any of the ids {stops}." if stops else "Nothing says which ids stop an answer."]
    with suppress(QnnRunnerError):  # a template may refuse these messages
        if tokenizer and tokenizer.template:
            turns = [("user", "FIRST"), ("assistant", "ANSWER"), ("user", "SECOND")]
            messages = [{"role": role, "content": content} for role, content in turns]
            first, later = (tokenizer.chat_text(each) for each in (messages[:1], messages))
            lines.append(f"**The template** makes {_as_code(first)} of the message FIRST. Add no BOS to that.")
            lines.append(f"**With a second turn**, all that has been fed must be {_as_code(later)}.")
            lines.append("A stop token that was chosen is not in the cache yet. Feed it with the next turn.")
    return "## Text\n\n" + "".join(f"- {line}\n" for line in lines)


def _images(encoder: Graph) -> str:
    return (
        f"## Images\n\nThe encoder makes {encoder.width} rows of a picture. They go in place of the embeddings of as "
        "many placeholder tokens, in order and across chunks. Qwen's models give them positions on three axes, and go "
        "on from the largest. `run --image FILE --record` writes known-good pixels and tables.\n"
    )


def _groups(pipeline: Pipeline) -> list[StateGroup]:
    return list({group.name: group for graph in pipeline.graphs for group in graph.groups}.values())


def _position_inputs(bundle: Bundle) -> Iterator[str]:
    for spec in {graph.positions.name: graph.positions for graph in bundle.graphs if graph.positions}.values():
        yield f"{_name(spec)} takes them as they are.\n"
    for group in _groups(bundle.pipelines[0]):
        if group.cos and group.sin:
            rope = bundle.group_rope(group.name)
            frequencies = ", ".join(f"{each:.9g}" for each in rope.frequencies(group.cos.shape[-1], bundle.context))
            yield (
                f"Column `i` of {_name(group.cos)} is `{rope.amplitude:.9g} * cos(position * f[i])`, and "
                f"{_name(group.sin)} is the same with sin. With theta {rope.rope_theta:.10g} and "
                f"{rope.scaling_in_words}, the frequencies are:\n\n    {frequencies}\n"
            )


def _further_inputs(pipeline: Pipeline) -> Iterator[str]:
    lines = dict.fromkeys(line for graph in pipeline.graphs for line in _further_inputs_of(graph, pipeline))
    if lines:
        yield "## Further inputs\n\n" + "".join(f"- {line}\n" for line in lines)


def _further_inputs_of(graph: Graph, pipeline: Pipeline) -> Iterator[str]:
    if graph.ids and not graph.embeds:
        yield f"{_name(graph.ids)} takes the same ids in every shard that has it."
    for lookup in graph.lookups:
        table = (
            f"{_name(lookup.table.spec)}, {lookup.table.spec.describe()}"
            if lookup.table
            else f"the {lookup.role} table"
        )
        yield f"{_name(lookup.spec)} takes each token's row of {table}. Pad rows are zeros."
    for spec in graph.zeros:
        rows = "this call's own image rows, from row 0 on" if graph.image_flags else "the call's rows, zeros for text"
        holds = (
            "marks the rows of an image"
            if spec == graph.image_flags
            else f"takes the encoder's output of that name for {rows}"
        )
        yield f"{_name(spec)} {holds}. With text alone, fill it with zeros."
    for spec in graph.carried_in:
        if given := pipeline.giver(graph, spec):
            yield f"{_name(spec)} of shard {graph.shard} is that of shard {given[0].shard} in the same step."


def _pipeline(pipeline: Pipeline, bundle: Bundle) -> str:
    width = pipeline.width
    first = f"{width}-m" if pipeline.pads_left else "0"
    side = "left, since only the last row has logits" if pipeline.pads_left else "right"
    lines = [f"**Padding** goes on the {side}: real tokens start in row `{first}`."] if width > 1 else []
    for group in _groups(pipeline):
        lines.append(_mask(group))
        if window := bundle.group_window(group.name):
            lines.append(f"**Window**: there a row opens only the last {window} of those tokens, itself included.")
    lines.append(f"**Logits** for the next token are in row `{0 if pipeline.graphs[-1].exit_rows == 1 else 'm-1'}`.")
    heading = f"## The {pipeline.graphs[0].kind} graphs: {width} token(s) a call, context {pipeline.context}\n\n"
    return heading + "".join(f"- {line}\n" for line in lines)


def _mask(group: StateGroup) -> str:
    text = f"**Mask**: {_name(group.mask)} is added to the scores. "
    text += f"Open is 0; blocked is {BLOCKED:g} or the lowest value of its type. "
    if group.index:
        return text + (
            f"{_name(group.index)} is `n`, and the graph writes row `r` into slot `n + r` of its copy of the cache. "
            "The columns are the slots: real row `r` opens `0 .. n+r`."
        )
    if group.slots:
        held = "those that hold a token" if group.update == "ring" else "`0 .. n-1`"
        text += f"Columns `0 .. {group.slots - 1}` are the cache's slots, of which {held} are open. "
    else:
        text += "There is no past. "
    return text + f"Column `{group.slots} + r` is this call's row `r`: a real row opens the real rows up to itself."


def _tensor_table(bundle: Bundle) -> str:
    """Cache tensors that differ only in their layer, head and encoding share a row."""
    lines = ["## Tensors", "", "| Graph | Side | Tensor | Meaning | Storage |", "| --- | --- | --- | --- | --- |"]
    for graph in bundle.all_graphs:
        ports = {spec: port for port in graph.cache for spec in (port.past, port.new)}
        for side, roles in (("in", input_roles(graph)), ("out", output_roles(graph))):
            alike = defaultdict(list)
            for role, spec in roles:
                alike[role, spec.shape, spec.dtype, None if spec in ports else spec.name].append(spec)
            for (role, *_), specs in alike.items():
                first, last = specs[0], specs[-1]
                names = _name(first) if len(specs) == 1 else f"{_name(first)} to {_name(last)}, {len(specs)} in all"
                meaning = role + (_of_the_cache([ports[spec] for spec in specs]) if first in ports else "")
                lines.append(f"| {graph.kind} {graph.shard} | {side} | {names} | {meaning} | {_storage(specs)} |")
    return "\n".join(lines) + "\n"


def _of_the_cache(ports: Sequence[CachePort]) -> str:
    heads = f"heads {min(port.heads[0] for port in ports)}-{max(port.heads[-1] for port in ports)}"
    return f" of {numbered('layer', {port.layer for port in ports})}, {heads}, time on axis {ports[0].time_axis}"


def _storage(specs: Sequence[TensorSpec]) -> str:
    if len({spec.encoding for spec in specs}) == 1:
        return specs[0].describe()
    each = (f"{spec.encoding.scale:.6g}/{spec.encoding.zero_point}" if spec.encoding else "none" for spec in specs)
    return f"{specs[0].dtype}{list(specs[0].shape)}, with scale/zero point by layer and then head: {', '.join(each)}"
