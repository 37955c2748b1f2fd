"""Faults in w4a16 shards of a tiny model, judged with the ONNX source and as if there were only binaries.

The dumps come from ONNX Runtime. tests/parity/compare/test_quantized.py has the same faults on real binaries.
"""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from graph_split import export
from parity import check_dump
from tests.support import faults, graph_faults
from tests.support.host import App
from tests.support.models import make_checkpoint, some_ids
from tests.support.recipes import without_source

SEEDS = 6


def transposed(random, subject):
    layer, module = (
        random.integers(4),
        random.choice(["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]),
    )
    name = f"model.layers.{layer}.{module}.weight"

    def edit(model):
        held = {t.name.removeprefix(name): t for t in model.graph.initializer if t.name.startswith(name)}
        if held:
            weight = graph_faults.value_of(held["_quantized"]).astype(np.float32) * graph_faults.value_of(
                held["_scale"]
            )
            weight = weight.T.reshape(weight.shape)
            graph_faults.set_value(held["_scale"], scale := np.abs(weight).max(axis=0) / 7.5)
            graph_faults.set_value(held["_quantized"], np.rint(weight / scale).clip(-8, 7).astype(np.int8))
        return bool(held)

    return faults.Planted("weights-differ", "graph", subject.shard_of(layer), layer, edit=edit)


def narrow_range(random, subject):
    layer = random.integers(4)

    def edit(model):
        scales = [t for t in model.graph.initializer if t.name == f"model.layers.{layer}.mlp.down_proj_scale"]
        for tensor in scales:
            graph_faults.set_value(tensor, numpy_helper.to_array(tensor) / 20)
        return bool(scales)

    return faults.Planted("clipping", "quantization", subject.shard_of(layer), layer, edit=edit)


PLANTS = {
    "healthy": lambda *_: faults.Planted(None, "host"),
    "wrong theta": faults.FAULTS["rope-theta"],
    "swapped cache": faults.FAULTS["kv-swapped"],
    "transposed matrix": transposed,
    "clipping": narrow_range,
}


def trial(name, subject, seed, scratch):
    random = np.random.default_rng(seed)
    planted = PLANTS[name](random, subject)
    folder = faults.faulty_bundle(subject, [planted], scratch)
    app = App(folder, subject.checkpoint, **faults.conventions(random) | planted.habits)
    app.generate(list(subject.prompt), 4)
    dump, bundle = app.write(scratch / "dump"), subject.open(folder)
    for way, opened in (("source", bundle), ("bare", without_source(bundle))):
        findings = check_dump(opened, dump, max_kl=99).findings
        yield way, "found", [each.shard for each in findings[:1]] == [planted.shard]
        yield way, "named", [each.cause for each in findings[:1] if each.confirmed] == [planted.cause]
        yield way, "wrongly confirmed", any(each.confirmed and each.cause != planted.cause for each in findings)
    shutil.rmtree(scratch)


def main():
    with tempfile.TemporaryDirectory() as name:
        checkpoint = make_checkpoint(Path(name) / "model")
        bundle = export(checkpoint, Path(name) / "bundle", shards=2, chunk=8, context=32, precision="w4a16")
        subject = faults.Subject(bundle, checkpoint, tuple(some_ids(11)))
        for fault in PLANTS:
            score = Counter()
            for seed in range(SEEDS):
                score.update(
                    {f"{way}: {what}": int(yes) for way, what, yes in trial(fault, subject, seed, Path(name) / "trial")}
                )
            print(f"{fault}, of {SEEDS}: {dict(score)}", flush=True)


if __name__ == "__main__":
    main()
