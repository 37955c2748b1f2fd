"""GenieX runs only on Snapdragon. Its stand-in here writes the cache inputs of a real run on the emulator."""

import struct
from functools import cache

import numpy as np
import pytest

from context_bins import QnnRunnerError, compile_bundle, open_bundle
from context_bins.runtimes.adaptor import own_description
from graph_split import export
from parity import check_dump
from qnn_runner import HtpBackend, Scheduler
from qnn_runner.states.geniex import read_cache
from qnn_runner.trace import Recorder
from tests.support.models import some_ids

pytestmark = pytest.mark.slow

IDS = some_ids(24)


@pytest.fixture(scope="module")
def bins(adaptor, checkpoint, tmp_path_factory):
    @cache
    def make(precision):
        folder, sizes = tmp_path_factory.mktemp("geniex"), {"shards": 2, "chunk": 8, "context": 48}
        source = export(checkpoint(), folder / "onnx", precision=precision, smaller_contexts=[20], **sizes)
        return compile_bundle(open_bundle(source), folder / "bins")

    return make


def save_kv_cache(folder, path, with_ids=False, **options):
    """One more chunk is fed, so that the prompt graphs' inputs hold all of the ids."""
    bundle = open_bundle(folder, **options)
    with Recorder(HtpBackend()) as recorder:
        Scheduler(bundle, recorder).prefill([*IDS, 5])
    last = {call.graph: call.inputs for call in recorder.trace}
    parts = [struct.pack("<QQ", len(IDS), 1), struct.pack(f"<Q{len(IDS)}i", len(IDS), *IDS) if with_ids else b""]
    for graph in sorted(
        (each for each in bundle.graphs if each.width > 1), key=lambda each: (each.shard, each.context)
    ):
        names = [each["name"] for each in own_description(graph.binary.path)["graphs"][0]["graphInputs"]]
        parts += [last[graph][name].tobytes() for name in names if name.startswith("past_")]
    path.write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize(("precision", "with_ids"), [("float", False), ("w8a16", False), ("w8a16", True)])
def test_a_healthy_cache_matches_and_gives_its_ids_away(bins, tmp_path, precision, with_ids):
    report = check_dump(open_bundle(bins(precision)), save_kv_cache(bins(precision), tmp_path / "kv", with_ids))
    assert (report.verdict, [*report.prompt_ids, *report.generated.ids]) == ("match", IDS)


def test_a_wrong_theta_is_named(bins, tmp_path):
    path = save_kv_cache(bins("w8a16"), tmp_path / "kv", rope_theta=1000)
    [found] = check_dump(open_bundle(bins("w8a16")), path).findings
    assert (found.cause, found.confirmed, found.origin) == ("rope-theta", True, "host")


def test_values_of_no_token_need_the_ids(cli, bins, checkpoint, tmp_path):
    asked = [
        "parity",
        bins("float"),
        "--model",
        checkpoint(seed=1),
        "--dump",
        save_kv_cache(bins("float"), tmp_path / "kv"),
    ]
    assert cli(*asked).refused("holds no ids", "--ids")
    assert cli(*asked, "--ids", IDS, "--json").json["verdict"] == "diverged"


def test_sizes_that_do_not_add_up_are_refused(bins, tmp_path):
    path, bundle = save_kv_cache(bins("float"), tmp_path / "kv"), open_bundle(bins("float"))
    data, random = path.read_bytes(), np.random.default_rng(0)
    heads = [struct.pack("<QQ", *counts) for counts in ((0, 1), (41, 1), (24, 0), (24, 2), (1 << 63, 1 << 63))]
    cuts = [data[:size] for size in (0, 15, 16, 23, 24, *random.integers(len(data), size=10))]
    for damaged in (*cuts, *(head + data[16:] for head in heads), data + bytes(12)):
        path.write_bytes(damaged)
        with pytest.raises(QnnRunnerError, match="GenieX"):
            read_cache(path, bundle)
