"""`cache`: what is kept between runs."""

from dataclasses import asdict

from typer import Typer

from qnn_cli.options import Json

app = Typer(
    help="Show or clear compiled binaries and reference results that are kept for reruns.", no_args_is_help=True
)


@app.command()
def info(as_json: Json = False) -> None:
    """Show the cache's folder, size and limit."""
    from context_bins.system import cache
    from context_bins.system.limits import size_in_words
    from qnn_cli.terminal import say, say_json, say_table

    usage = cache.usage()
    if as_json:
        return say_json(asdict(usage))
    say(f"{usage.folder}, limited to {size_in_words(usage.limit)} (QNN_RUNNER_CACHE_GB)")
    say_table(("Kind", "Size"), [(kind, size_in_words(size)) for kind, size in usage.sizes.items()])


@app.command()
def clear() -> None:
    """Delete all that no running command is using."""
    from context_bins.system import cache
    from context_bins.system.limits import size_in_words
    from qnn_cli.terminal import say

    before = sum(cache.usage().sizes.values())
    cache.clear()
    left = sum(cache.usage().sizes.values())
    say(f"Freed {size_in_words(max(before - left, 0))}." + f" {size_in_words(left)} is in use." * bool(left))
