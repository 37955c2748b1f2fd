"""What quantizing cost, in words."""

from pathlib import Path
from typing import TYPE_CHECKING

from context_bins.system.words import counted, listed, percent
from parity import policy
from qnn_cli.terminal import say

if TYPE_CHECKING:
    from graph_split import Quantization

_STEPS = {"rotated": "rotation", "smoothed": "smoothing", "gptq": "GPTQ"}
# Each with the mean KL that it holds up to.
_MEANINGS = (
    (0.05, "That is hard to tell from the float model."),
    (policy.MAX_KL, "That is a small loss: answers change in wording more than in sense."),
    (0.5, "That is a clear loss: the text stays fluent, with more mistakes."),
    (1.0, "That is a heavy loss: expect wrong and rambling answers."),
)


def meaning_of(kl: float) -> str:
    return next((words for most, words in _MEANINGS if kl <= most), "That is ruin: expect garbage.")


def show_quantization(made: "Quantization", is_auto: bool, max_kl: float | None) -> None:
    steps = listed([_STEPS[step] for step in made.steps] or ["rounding to nearest"])
    say(f"Recipe   {steps}")
    say(f"Weights  {made.size / 1e6:,.1f} MB. The layers' are {_shares(made)}; the embedding has {made.embedding_bits}")
    in_fp16 = f", but for {counted(len(made.in_fp16), 'tensor')} in fp16" if made.in_fp16 else ""
    say(f"Others   activations have 16-bit codes{in_fp16}; the cache has {made.cache_bits} bits")
    say(
        f"Mean KL  {made.kl:.3g} +- {made.kl_stderr:.2g} from the float model, with the same top token after "
        f"{made.top1:.0%} of {made.tokens} held-out tokens"
    )
    limit = policy.MAX_KL if max_kl is None else max_kl
    if made.kl <= limit:
        say(meaning_of(made.kl))
    else:
        say(f"Warning: the KL is over {limit:g}. {meaning_of(made.kl)} {_next_step(made, is_auto, max_kl)}", "yellow")


def show_what_images_add(folder: Path) -> None:
    from context_bins import open_bundle

    if open_bundle(folder, verify=False).encoder:
        size = sum(path.stat().st_size for path in folder.iterdir())
        say(f"With its embedding table and its image encoder, which stays in float, it has {size / 1e6:,.0f} MB.")
        say("That KL is for text. Pictures may lose more: `parity --image FILE` measures it.")


def _shares(made: "Quantization") -> str:
    shares = {4: made.in_4_bits, 8: round(1 - made.in_4_bits - made.in_16_bits, 6), 16: made.in_16_bits}
    words = listed([f"{percent(share)} in {bits} bits" for bits, share in shares.items() if share])
    return f"{words}, {percent(made.in_blocks)} with a step for each block" if made.in_blocks else words


def _next_step(made: "Quantization", is_auto: bool, max_kl: float | None) -> str:
    if not is_auto:
        return "Export it again with --recipe auto."
    if max_kl is None and made.in_4_bits:
        return f"Add --max-kl {policy.MAX_KL:g} to spend as many bits as that takes."
    if made.in_4_bits:
        return "Use --precision w8a16."
    return "`parity` on the bundle shows where it is lost. If more bits cannot help, use --precision float."
