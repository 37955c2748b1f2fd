import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from context_bins.findings import Finding
from parity.report.data import Generation, Report
from parity.report.page import render_page
from qnn_cli.render import show_report
from tests.support.graph_faults import change_weight, edited_copy, noise

HOSTILE = "<script>document.title='x'</script><img src=a>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def page(cli, exported, tmp_path):
    def plant(model):
        for node in model.graph.node:
            node.name += HOSTILE
        return change_weight("model.layers.2.mlp.up_proj.weight", noise(2))(model)

    bundle = edited_copy(exported(context=96), tmp_path / "b", plant)
    assert cli("parity", bundle, "-p", HOSTILE, "-n", 8, "--no-verify", "-o", "report").status == 1
    return tmp_path / "report/report.html"


def test_the_page_in_chromium(page, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        chromium,
        "--headless",
        *quiet,
        *root,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    shown = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert not {"script", "img", "link"} & {tag for tag, _ in shown.tags}
    assert shown.text.count(HOSTILE) >= 2  # the prompt and the node's name
    order = [
        "Verdict: diverged",
        "up_proj.weight is not",
        "weights-differ, confirmed",
        "Fix:",
        "The pipeline",
        "qnn-runner parity",
    ]
    assert re.search(".*".join(map(re.escape, order)), shown.text, re.S)
    assert [tag for tag, _ in shown.tags].count("mark") == 2
    assert "<code>" not in shown.text and "`" not in shown.text
    assert [tag for tag, _ in shown.tags].count("code") >= 2  # the command that would mend it, and a tensor's name
    classes = [attributes.get("class", "") for _, attributes in shown.tags]
    assert classes.count("panel guilty") == 1
    assert classes.count("b0") > 100 and classes.count("b4") > 50


def test_the_page_fetches_nothing(page):
    assert not re.search(r"https?:|url\(|@import", page.read_text())


@pytest.mark.parametrize("rivals", [[], ["mask-alignment"]])
def test_a_tie_lists_both_causes_and_confirms_neither(rivals, capsys):
    found = Finding("The cache is never written.", "host", "kv-stale", not rivals, values={"tied_with": rivals})
    report = Report([found], [], "dump", "float32", [], None, [1], None, Generation([], None, None), None)
    show_report(report)
    for shown in (capsys.readouterr().out, Page(render_page(report)).text):
        assert ("kv-stale or mask-alignment" in shown) == ("none is confirmed" in shown) == bool(rivals)
        assert ("kv-stale, confirmed" in shown) == (not rivals)
