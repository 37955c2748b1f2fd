"""Commands that make bundles."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from qnn_cli.options import (
    Adapter,
    BundleFlags,
    HubFlags,
    ImageSize,
    Model,
    Out,
    Precision,
    Template,
    Timeout,
    grouped,
    parse_ids,
    parse_size,
    read_typed,
    usage_error,
)


class Via(StrEnum):
    local = "local"
    hub = "hub"


class Recipe(StrEnum):
    nearest = "nearest"
    rotated = "rotated"
    smoothed = "smoothed"
    gptq = "gptq"
    rotated_gptq = "rotated-gptq"
    smoothed_gptq = "smoothed-gptq"
    auto = "auto"


class Norm(StrEnum):
    fused = "fused"
    decomposed = "decomposed"


@grouped
def export(
    model: Model,
    out: Out,
    shards: Annotated[int | None, Option(help="Default: 4, or one for each layer if there are fewer.")] = None,
    chunk: Annotated[
        int | None, Option(help="Tokens per prompt call. Default: 128, or a quarter of the context.")
    ] = None,
    context: Annotated[int, Option(help="Most tokens in a conversation.")] = 1024,
    smaller_contexts: Annotated[
        str, Option(metavar="320,640", help="Add graphs for these, which run while the tokens fit.")
    ] = "",
    norm: Annotated[Norm, Option(help="RMSNorm as one node, or as older exporters write it.")] = Norm.fused,
    precision: Annotated[Precision, Option(help="Bits of weights and activations.")] = Precision.float,
    recipe: Annotated[Recipe, Option(help="How to quantize. auto chooses for the model, in some minutes.")] = (
        Recipe.nearest
    ),
    template: Template = None,
    adapter: Adapter = None,
    calibration: Annotated[Path | None, Option(metavar="FILE", help="Text to take activation ranges from.")] = None,
    keep_8bit: Annotated[
        list[str] | None, Option(metavar="MODULE...", help="Modules that w4a16 leaves at 8 bits.")
    ] = None,
    block: Annotated[int | None, Option(metavar="N", help="Give 4-bit weights a step for every N inputs.")] = None,
    embedding_bits: Annotated[int | None, Option(metavar="8|16", help="Default: 16, or as auto chooses.")] = None,
    cache_bits: Annotated[int | None, Option(metavar="8|16", help="Default: 8, or as auto chooses.")] = None,
    max_kl: Annotated[
        float | None, Option(min=0, help="Exit with status 1 if the mean KL is above this. auto aims at it.")
    ] = None,
    image_size: ImageSize = None,
    calibration_image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture to take activation ranges from.")
    ] = None,
    no_images: Annotated[bool, Option("--no-images", help="Export a vision model's language part alone.")] = False,
) -> None:
    """Split a checkpoint into prompt and token ONNX graphs."""
    import graph_split
    from qnn_cli.losses import show_quantization, show_what_images_add
    from qnn_cli.terminal import say

    measured: list[graph_split.Quantization] = []
    graph_split.export(
        model,
        out,
        shards=shards,
        chunk=chunk,
        context=context,
        smaller_contexts=parse_ids(smaller_contexts, "--smaller-contexts"),
        norm=norm.value,
        precision=precision.value,
        recipe=recipe.value,
        template=template,
        adapter=adapter,
        calibration=read_typed(calibration) if calibration else None,
        keep_8bit=[name for names in keep_8bit or () for name in _module_names(names)],
        block=block,
        embedding_bits=embedding_bits,
        cache_bits=cache_bits,
        max_kl=max_kl,
        on_measured=measured.append,
        images=not no_images,
        image_size=parse_size(image_size),
        calibration_images=calibration_image or (),
    )
    say(f"Wrote {out}")
    for made in measured:
        show_quantization(made, recipe == Recipe.auto, max_kl)
        show_what_images_add(out)
        if max_kl is not None and made.kl > max_kl:
            raise Exit(1)


@grouped
def split(
    file: Annotated[Path, Argument(metavar="MODEL.onnx", help="A whole model, with cache inputs and outputs.")],
    out: Out,
    shards: Annotated[int, Option(help="How many parts to make.")],
    model: Annotated[str | None, Option(help="The checkpoint that it was exported from.")] = None,
    chunk: Annotated[
        int | None, Option(min=1, help="Default tokens per prompt call, where shapes are dynamic.")
    ] = None,
    context: Annotated[int | None, Option(min=2, help="Default context, where shapes are dynamic.")] = None,
    adapter: Adapter = None,
) -> None:
    """Cut a whole-model ONNX file at layer boundaries."""
    import graph_split
    from qnn_cli.terminal import say

    graph_split.split(file, out, shards, model=model, chunk=chunk, context=context, adapter=adapter)
    say(f"Wrote {out}")


@grouped
def compile(
    bundle: BundleFlags,
    out: Out,
    hub: HubFlags,
    via: Annotated[Via, Option(help="Compile here, or on Qualcomm AI Hub.")] = Via.local,
    soc: Annotated[str, Option(help="Chip to compile for, as a name or as MODEL:vHEXAGON.")] = "sm8650",
    share_weights: Annotated[
        bool, Option("--share-weights", help="One file for each shard; runs on a device only.")
    ] = False,
    timeout: Timeout = 1800,
) -> None:
    """Compile ONNX shards to HTP context binaries."""
    from context_bins import compile_bundle, compile_on_hub
    from qnn_cli.terminal import say

    if via == Via.local and not hub.device:
        compile_bundle(bundle.open(), out, soc=soc, share_weights=share_weights, timeout=timeout)
    elif via == Via.hub and len(hub.devices()) == 1:
        compile_on_hub(
            bundle.open(), out, hub.devices()[0], hub.confirm, share_weights=share_weights, options=hub.hub_option or ()
        )
    else:
        raise usage_error("--via hub goes with exactly one --device.")
    say(f"Wrote {out}")


def _module_names(argument: str) -> list[str]:
    return (read_typed(Path(argument[1:])) if argument.startswith("@") else argument).replace(",", " ").split()
