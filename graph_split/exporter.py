"""`export`: a Hugging Face checkpoint to N prompt and N token graphs."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import Literal

import onnx

from context_bins.bundles.manifest import MANIFEST, MAX_SHARDS, GraphEntry, Manifest, check_lengths, write_manifest
from context_bins.bundles.reader import open_bundle
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint, copy_text_files, find_checkpoint, model_ref
from context_bins.model.settings import model_settings
from context_bins.system.files import write_json
from context_bins.system.limits import check_memory, check_space
from context_bins.system.output import check_output, staged
from graph_split.blocks import Norm
from graph_split.builder import ShardPlan
from graph_split.calibration import calibrate, calibration_ids, calibration_windows
from graph_split.makers import Maker, maker_for
from graph_split.quantizer import Weights, linear_modules, quantize
from graph_split.writer import WeightsFile
from qnn_runner.templates import named_template

_MAX_SMALLER = 7
_ROTATABLE = ("llama", "mistral", "qwen2", "qwen3")


def export(
    model: str | Path,
    out: str | Path,
    *,
    shards: int | None = None,
    chunk: int | None = None,
    context: int = 1024,
    norm: Norm = "fused",
    precision: Literal["float", "w8a16", "w4a16"] = "float",
    calibration: str | None = None,
    keep_8bit: Sequence[str] = (),
    template: str | None = None,
    smaller_contexts: Sequence[int] = (),
    recipe: Literal["nearest", "rotated-gptq"] = "nearest",
    adapter: str | Path | None = None,
) -> Path:
    """Write a bundle. By default there are 4 shards and 128 tokens a chunk, or fewer where those cannot fit.

    `calibration` is text to take activation ranges from, and `keep_8bit` names modules that w4a16 leaves at 8 bits.
    Each of `smaller_contexts` adds a set of graphs, which is quicker for as long as the tokens fit it.
    The `recipe` "rotated-gptq" takes minutes and PyTorch, and loses far less than rounding to nearest.
    `adapter` is a PEFT adapter to merge in.
    """
    out = Path(out)
    chunk = min(128, max(context // 4, 1)) if chunk is None else chunk
    contexts = _contexts(chunk, context, smaller_contexts)
    if (keep_8bit and precision != "w4a16") or (calibration is not None and precision == "float"):
        raise QnnRunnerError("--keep-8bit goes with --precision w4a16, and --calibration with w8a16 or w4a16.")
    jinja = template and named_template(template)
    check_output(out, "export")
    described = find_checkpoint(model_ref(model, adapter), weights=False)
    maker = maker_for(described, context, precision)
    settings = maker.settings(model_settings(described.folder))
    cuts = spread(maker.layers, min(4, maker.layers) if shards is None else shards)
    _check_recipe(recipe, precision, described)
    checkpoint = find_checkpoint(described.ref)
    _check_room(checkpoint, out, len(cuts), precision, recipe)
    with staged(out, "export", [*filter(None, (checkpoint.folder, checkpoint.adapter))]) as stage:
        shapes, fused_rope = list(product(dict.fromkeys((chunk, 1)), contexts)), (norm, precision) == ("fused", "float")
        plans = [[ShardPlan(layers, *shape, norm, fused_rope) for shape in shapes] for layers in cuts]
        plain = stage if precision == "float" else Path(tempfile.mkdtemp(prefix=".float", dir=stage))
        source, weights = checkpoint, Weights(4 if precision == "w4a16" else 8, keep_8bit)
        if recipe != "nearest":
            source, weights = _by_recipe(checkpoint, weights, calibration, plain / "checkpoint")
            maker = maker_for(source, context, precision)
        graphs = _write_shards(maker, source, plans, plain)
        manifest = Manifest(model=checkpoint.ref, precision=precision, settings=settings, graphs=graphs)
        for folder in {stage, plain}:
            copy_text_files([checkpoint.folder], folder)
            if jinja:
                (folder / "chat_template.jinja").write_text(jinja, encoding="utf-8")
        if plain != stage:
            write_json(plain / MANIFEST, manifest.model_dump(mode="json"))
            _quantize(plain, stage, weights, calibration)
        write_manifest(stage, manifest)
    return out


def _contexts(chunk: int, context: int, smaller: Sequence[int]) -> list[int]:
    check_lengths(chunk, context)
    if len(smaller) > _MAX_SMALLER or not all(chunk < each < context for each in smaller):
        raise QnnRunnerError(
            f"--smaller-contexts takes up to {_MAX_SMALLER} sizes between the chunk, {chunk}, and the "
            f"context, {context}. "
            "Change them."
        )
    return sorted({*smaller, context})


def _check_room(checkpoint: Checkpoint, out: Path, shards: int, precision: str, recipe: str) -> None:
    """In bytes for each weight. One matrix is held as stored, transposed and as float32; a quantizer holds a shard."""
    sizes = [math.prod(checkpoint.shape(name)) for name in checkpoint.names]
    tied_head = max(sizes)
    check_space(out, (4 if precision == "float" else 5) * (sum(sizes) + tied_head))
    check_memory(12 * max(sizes), "Exporting", "Close other programs.")
    if recipe != "nearest":
        check_space(out, 9 * (sum(sizes) + tied_head))
        check_memory(6 * (sum(sizes) + tied_head), f"The recipe {recipe}", "Close other programs, or leave it out.")
    if precision != "float":
        check_memory(12 * (sum(sizes) // shards + tied_head), "Quantizing a shard", "Use more --shards.")


def _check_recipe(recipe: str, precision: str, checkpoint: Checkpoint) -> None:
    if recipe not in ("nearest", "rotated-gptq"):
        raise QnnRunnerError(f"There is no recipe {recipe!r}. Choose nearest or rotated-gptq.")
    if recipe != "nearest" and precision == "float":
        raise QnnRunnerError(f"--recipe {recipe} goes with --precision w8a16 or w4a16.")
    if recipe != "nearest" and checkpoint.config.model_type not in _ROTATABLE:
        raise QnnRunnerError(
            f"--recipe {recipe} takes the model types {', '.join(_ROTATABLE)}, and not "
            f"{checkpoint.config.model_type!r}. Leave it out."
        )


def _by_recipe(checkpoint: Checkpoint, weights: Weights, text: str | None, out: Path) -> tuple[Checkpoint, Weights]:
    from graph_split.recipe.checkpoint import write_rounded  # PyTorch takes seconds to import

    weights.check([name.removesuffix(".weight") for name in checkpoint.names if name.endswith("_proj.weight")])
    steps = write_rounded(checkpoint, calibration_ids(checkpoint, text), weights.bits, out)
    return find_checkpoint(out), replace(weights, steps=steps)


def _quantize(plain: Path, out: Path, weights: Weights, text: str | None) -> None:
    bundle = open_bundle(plain)
    weights.check(linear_modules(bundle))
    quantize(bundle, calibrate(bundle, calibration_windows(bundle, text)), weights, out)
    shutil.rmtree(plain)


def spread(layers: int, shards: int) -> list[range]:
    """Evenly, with the longer shards first because the last one also holds the head."""
    if not 1 <= shards <= min(layers, MAX_SHARDS):
        raise QnnRunnerError(
            f"Cannot make {shards} shards of {layers} layers. Choose --shards from 1 to {min(layers, MAX_SHARDS)}."
        )
    size, longer = divmod(layers, shards)
    return [range(*ends) for ends in pairwise(shard * size + min(shard, longer) for shard in range(shards + 1))]


def _write_shards(maker: Maker, checkpoint: Checkpoint, plans: list[list[ShardPlan]], folder: Path) -> list[GraphEntry]:
    """`plans` are by shard, and then by shape."""
    maker.load(checkpoint)
    suffixes = [f"{shard}_of_{len(plans)}" for shard in range(1, len(plans) + 1)]
    files = [WeightsFile(folder / f"weights_{suffix}.data") for suffix in suffixes]
    largest, entries = max(plan.context for plan in plans[0]), []
    for of_one_shape in zip(*plans, strict=True):
        width, context = of_one_shape[0].width, of_one_shape[0].context
        role = "TokenGenerator" if width == 1 else "PromptProcessor"
        names = [f"{role}_{suffix}" if context == largest else f"{role}_cl{context}_{suffix}" for suffix in suffixes]
        for shard, (name, graph) in enumerate(zip(names, maker.graphs(of_one_shape, files, names), strict=True), 1):
            onnx.save(graph, folder / f"{name}.onnx")
            entries.append(GraphEntry(shard=shard, file=f"{name}.onnx"))
    return sorted(entries, key=lambda entry: entry.shard)
