"""`export`: a Hugging Face checkpoint to N prompt and N token graphs."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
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
from graph_split.images import ImageExport, plan_images, take_embeddings
from graph_split.makers import Maker, maker_for
from graph_split.quantizer import quantize
from graph_split.quantizing.choices import QuantizeOptions, Recipe
from graph_split.quantizing.measuring import Quantization
from graph_split.writer import WeightsFile
from qnn_runner.templates import named_template

_MAX_SMALLER = 7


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
    recipe: Recipe = "nearest",
    adapter: str | Path | None = None,
    block: int | None = None,
    embedding_bits: int | None = None,
    cache_bits: int | None = None,
    max_kl: float | None = None,
    on_measured: Callable[[Quantization], object] | None = None,
    images: bool = True,
    image_size: tuple[int, int] | None = None,
    calibration_images: Sequence[str | Path] = (),
) -> Path:
    """Write a bundle. By default there are 4 shards and 128 tokens a chunk, or fewer where those cannot fit.

    `calibration` is text to take activation ranges from, and `keep_8bit` names modules that w4a16 leaves at 8 bits.
    Each of `smaller_contexts` adds a set of graphs, which is quicker for as long as the tokens fit it.
    Any `recipe` but "nearest" takes minutes and PyTorch, and loses far less. "auto" chooses for the model, and aims at
    `max_kl`. `block` gives 4-bit weights a step for every so many inputs. `adapter` is a PEFT adapter to merge in.
    A quantized bundle is measured, and `on_measured` gets the figures. It is written whatever they are.
    With `images`, a model that takes them gets an encoder for pictures of `image_size`, a width and a height.
    """
    out = Path(out)
    chunk = min(128, max(context // 4, 1)) if chunk is None else chunk
    contexts = _contexts(chunk, context, smaller_contexts)
    options = QuantizeOptions(precision, recipe, calibration, keep_8bit, block, embedding_bits, cache_bits, max_kl)
    jinja = template and named_template(template)
    check_output(out, "export")
    described = find_checkpoint(model_ref(model, adapter), weights=False)
    eyes = plan_images(described, images, image_size, calibration_images, context)
    options = eyes.narrowed(options) if eyes else options
    maker = maker_for(described, context, precision)
    settings = maker.settings(model_settings(described.folder))
    cuts = spread(maker.layers, min(4, maker.layers) if shards is None else shards)
    checkpoint = find_checkpoint(described.ref)
    _check_room(checkpoint, out, len(cuts), options)
    measured = None
    with staged(out, "export", [*filter(None, (checkpoint.folder, checkpoint.adapter))]) as stage:
        plain = stage if precision == "float" else Path(tempfile.mkdtemp(prefix=".float", dir=stage))
        maker.load(checkpoint)
        made = _Shards(maker, cuts, plain, precision == "float", eyes)
        graphs = made.write(list(product(dict.fromkeys((chunk, 1)), contexts)), norm)
        graphs[:0] = [eyes.write_encoder(checkpoint, norm, plain, stage)] if eyes else []
        for folder in dict.fromkeys((plain, stage)):
            bits = None if folder == plain else options.embedding_bits
            own = eyes.write_table(maker.embedding_table(), bits, folder).over(settings) if eyes else settings
            manifest = Manifest(model=checkpoint.ref, precision=precision, settings=own, graphs=graphs)
            copy_text_files([checkpoint.folder], folder)
            if jinja:
                (folder / "chat_template.jinja").write_text(jinja, encoding="utf-8")
            write_json(folder / MANIFEST, manifest.model_dump(mode="json"))
        if plain != stage:
            floats = eyes.for_calibration(open_bundle(plain)) if eyes else open_bundle(plain)
            measured = quantize(floats, options, made.for_one_text, norm, stage)
            shutil.rmtree(plain)
        (stage / MANIFEST).unlink()
        write_manifest(stage, manifest)
    if measured and on_measured:
        on_measured(measured)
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


def _check_room(checkpoint: Checkpoint, out: Path, shards: int, options: QuantizeOptions) -> None:
    """In bytes for each weight. One matrix is held as stored, transposed and as float32; a quantizer holds a shard."""
    sizes = [math.prod(checkpoint.shape(name)) for name in checkpoint.names]
    tied_head, is_float = max(sizes), options.precision == "float"
    check_space(out, (4 if is_float else 5 + ("gptq" in options.steps)) * (sum(sizes) + tied_head))
    check_memory(12 * max(sizes), "Exporting", "Close other programs.")
    if not is_float:
        check_memory(8 * (sum(sizes) // shards + tied_head), "Quantizing a shard", "Use more --shards.")


def spread(layers: int, shards: int) -> list[range]:
    """Evenly, with the longer shards first because the last one also holds the head."""
    if not 1 <= shards <= min(layers, MAX_SHARDS):
        raise QnnRunnerError(
            f"Cannot make {shards} shards of {layers} layers. Choose --shards from 1 to {min(layers, MAX_SHARDS)}."
        )
    size, longer = divmod(layers, shards)
    return [range(*ends) for ends in pairwise(shard * size + min(shard, longer) for shard in range(shards + 1))]


class _Shards:
    """Float graphs of any shape, on one weights file for each shard."""

    def __init__(
        self, maker: Maker, cuts: Sequence[range], folder: Path, fuses_rope: bool, eyes: ImageExport | None
    ) -> None:
        self._maker, self._cuts, self._folder, self._fuses_rope, self._eyes = maker, cuts, folder, fuses_rope, eyes
        self._suffixes = [f"{shard}_of_{len(cuts)}" for shard in range(1, len(cuts) + 1)]
        self._files = [WeightsFile(folder / f"weights_{suffix}.data") for suffix in self._suffixes]

    def write(self, shapes: Sequence[tuple[int, int]], norm: Norm) -> list[GraphEntry]:
        """`shapes` are pairs of a width and a context."""
        largest, entries = max(context for _, context in shapes), []
        for width, context in shapes:
            role = "TokenGenerator" if width == 1 else "PromptProcessor"
            graphs = self._graphs(role if context == largest else f"{role}_cl{context}", width, context, norm)
            if self._eyes:
                take_embeddings(graphs[0])
            for shard, model in enumerate(graphs, 1):
                entries.append(GraphEntry(shard=shard, file=f"{model.graph.name}.onnx"))
                onnx.save(model, self._folder / entries[-1].file)
        return sorted(entries, key=lambda entry: entry.shard)

    def for_one_text(self, length: int, norm: Norm) -> list[onnx.ModelProto]:
        return self._graphs("Text", length, length + 1, norm)

    def _graphs(self, role: str, width: int, context: int, norm: Norm) -> list[onnx.ModelProto]:
        fused_rope, deepstack = (
            self._fuses_rope and norm == "fused",
            self._eyes.layout.deepstack_layers if self._eyes else 0,
        )
        plans = [ShardPlan(layers, width, context, norm, fused_rope, deepstack) for layers in self._cuts]
        return self._maker.graphs(plans, self._files, [f"{role}_{suffix}" for suffix in self._suffixes])
