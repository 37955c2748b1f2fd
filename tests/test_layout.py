"""What the import linter cannot hold."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.host import App
from tests.support.models import some_ids

ROOT = Path(__file__).parents[1]
PACKAGES = ("android_push", "context_bins", "graph_split", "parity", "qnn_cli", "qnn_runner")
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text() for name in PACKAGES for path in (ROOT / name).rglob("*.py")
}
RUN_AND_LIST_MODULES = """
import sys
from qnn_cli import main
try:
    main(sys.argv[1:])
except SystemExit as end:
    print(end.code, sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text))


def test_folders_stay_small():
    counts = Counter(Path(name).parent for name in SOURCES if not name.endswith("__init__.py"))
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def test_the_product_mocks_nothing():
    assert files_with(r"\bunittest\b") == []


def test_only_a_proof_confirms_a_cause():
    assert files_with(r"\bProof\(") == ["parity/causes/proof.py"]
    assert [name for name in files_with(r"\bconfirmed=") if name.startswith("parity")] == [
        "parity/causes/explanation.py"
    ]


def test_no_fraction_is_compared_with_outside_the_policy():
    found = []
    for name in (name for name in SOURCES if name.startswith("parity")):
        comparisons = [node for node in ast.walk(ast.parse(SOURCES[name])) if isinstance(node, ast.Compare)]
        constants = [node for each in comparisons for node in ast.walk(each) if isinstance(node, ast.Constant)]
        found += [(name, node.lineno) for node in constants if isinstance(node.value, float)]
    assert found == []


@pytest.mark.parametrize("command", ["diff", "inspect"])
def test_commands_without_a_reference_load_no_pytorch(exported, checkpoint, tmp_path, command):
    def swap(call):
        call.past = {(kind, *at): call.past["value" if kind == "key" else "key", *at] for kind, *at in call.past}

    dumps = []
    for name, habits in (("healthy", {}), ("swapped", {"on_real": swap})) if command == "diff" else ():
        app = App(exported(), checkpoint(), **habits)
        app.generate(some_ids(5), 3)
        dumps.append(app.write(tmp_path / name))
    run = [sys.executable, "-c", RUN_AND_LIST_MODULES, command, exported(), *dumps]
    printed = subprocess.run(run, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1] == f"{int(command == 'diff')} []"
    assert ("kv-swapped" in printed) == (command == "diff")
