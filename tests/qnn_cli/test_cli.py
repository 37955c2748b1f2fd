import subprocess
import sys

import pytest

from qnn_cli.terminal import say


@pytest.mark.parametrize("command", ["--help", "inspect", "run"])
def test_torch_is_imported_only_where_needed(exported, command):
    arguments = {"inspect": [exported()], "run": [exported(), "--ids", "1", "-n", "1"]}.get(command, [])
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "qnn_cli", command, *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not {"torch", "transformers"} & imported


def test_text_stays_text_in_the_terminal(capsys):
    say("[bold]a[/bold] \x1b]0;title\x07 :smile:")
    assert capsys.readouterr().out == "[bold]a[/bold] \\x1b]0;title\\x07 :smile:\n"


def test_prompts_are_one_of_three(cli, exported):
    assert cli("run", exported()).refused("-p TEXT")
    assert cli("run", exported(), "-p", "a", "--ids", "1").refused("only one")
    assert cli("run", exported(), "--ids", "1,x").refused("--ids", "'x'")
    assert cli("run", exported(), "-p", "long " * 20).refused("too long", "--context")


def test_bench(cli, exported):
    results = cli("bench", exported(), "--pp", 20, "--tg", 5, "--json").json["results"]
    assert [(row["test"], list(row["shard_seconds"])) for row in results] == [("pp20", ["1", "2"]), ("tg5", ["1", "2"])]
    assert all(row["tokens_per_second"] > 0 and row["stddev"] >= 0 for row in results)
    assert "Scheduler" in cli("bench", exported(), "--pp", 0, "--tg", 2).out
    assert cli("bench", exported()).refused("context of 32")
