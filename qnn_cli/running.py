"""Commands that run a bundle without a reference."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from qnn_cli.options import BackendFlags, BundleFlags, Json, Limit, PromptFlags, grouped

if TYPE_CHECKING:
    from qnn_runner import Sampler

_STOPS = {"eos": "the model ended its turn", "length": "-n was reached", "context": "the context is full"}


@dataclass(frozen=True)
class SamplerFlags:
    temperature: Annotated[float | None, Option(help="Sample. Default: greedy, or 1 with the next three.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample among tokens of this total probability.")] = None
    seed: Annotated[int | None, Option(help="Seed for sampling. Default: 0.")] = None

    def build(self) -> "Sampler":
        from qnn_runner import Sampler

        given = {name: value for name, value in asdict(self).items() if value is not None}
        return Sampler(**given) if given else Sampler(temperature=0)


@grouped
def run(
    bundle: BundleFlags,
    prompt: PromptFlags,
    backend: BackendFlags,
    sampler: SamplerFlags,
    limit: Limit = 128,
    system: Annotated[str | None, Option(help="System message.")] = None,
    then: Annotated[list[str] | None, Option(metavar="TEXT", help="A further turn on the same cache.")] = None,
    as_json: Json = False,
) -> None:
    """Generate text with the shards."""
    from qnn_cli.terminal import say, say_json, stream, warn
    from qnn_runner import Chat

    turns, sample, opened = [prompt.require(), *(then or ())], sampler.build(), bundle.open()
    with backend.open(opened) as device:
        chat, replies = Chat(opened, device, system), []
        for turn in turns:
            replies.append(
                reply := chat.send(turn, limit, raw=prompt.raw, sample=sample, on_text=None if as_json else stream)
            )
            if not as_json:
                say("" if reply.text is not None else ",".join(map(str, reply.ids)))
                warn(f"[{len(reply.ids)} tokens; stop: {reply.stop}, {_STOPS[reply.stop]}]")
    if as_json:
        say_json(asdict(replies[-1]) | {"turns": [asdict(reply) for reply in replies]})
