"""The line that says what is being done."""

import re

from context_bins.system.progress import track
from qnn_cli import terminal


def test_work_that_comes_round_again_says_so_and_finished_work_is_not_shown(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", -1)
    with terminal.showing_progress():
        for _ in range(2):
            list(track("ab", "Comparing"))
    lines = re.findall(r"^\[\d+:\d\d\] (.*)$", capsys.readouterr().err, re.MULTILINE)
    first, second = ["Comparing (1 of 2)", "Comparing (2 of 2)"], "Comparing, round 2 ({} of 2)"
    assert list(dict.fromkeys(lines)) == [*first, "Working", second.format(1), second.format(2)]
    assert lines[-1] == "Working"
