"""Score `parity` on faults that a model planted without seeing the diagnosis code.

    python -m benchmarks.blind_faults [--plant-only] [PART_OF_A_NAME ...]

Cases named `2024-*` and `edges-*` need QNN_RUNNER_SAMPLES. `--plant-only` stops after the checks that need no product:
a healthy run gives transformers' logits, and a fault first changes a tensor where its truth says and moves the logits.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import tempfile
from collections import Counter, namedtuple
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers

from benchmarks.blind_cases import CASES, LLAMA3, PROMPT
from benchmarks.blind_host import App, Exporter

Rig = namedtuple("Rig", "model checkpoint bundle prompt app flags")

SAMPLE_BUNDLES = {"2024": "bundle", "edges": "bundle-quantized-edges"}


def random_llama(kind):
    """`scaled` has llama3 RoPE scaling; `sharp` has attention scores far over 50."""
    rope = {**LLAMA3, "original_max_position_embeddings": 64} if kind == "scaled" else {"rope_type": "default"}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 128, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, **heads, rms_norm_eps=1e-5, initializer_range=0.12, rope_parameters={**rope, "rope_theta": 5e5}
    )
    torch.manual_seed(7)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.model.embed_tokens.weight.mul_(0.25)
    if kind == "sharp":
        model.model.layers[0].self_attn.q_proj.weight.mul_(80)
    return model


@cache
def build_rig(kind, work):
    if kind in SAMPLE_BUNDLES:
        root = Path(os.environ["QNN_RUNNER_SAMPLES"]) / "llama2-2024"
        model = transformers.LlamaForCausalLM.from_pretrained(root / "checkpoint").requires_grad_(False)
        app = {"chunk": 64, "context": 64, "right_aligned": True, "blocked": -100.0, "new_tokens": 8}
        return Rig(model, root / "checkpoint", root / SAMPLE_BUNDLES[kind], PROMPT, app, [])
    model = random_llama(kind)
    model.save_pretrained(work / kind / "checkpoint")
    bundle = Exporter(model).write(work / kind / "bundle")
    return Rig(model, work / kind / "checkpoint", bundle, PROMPT, {}, ["--chunk", App.chunk, "--context", App.context])


def faulty_bundle(rig, export, folder):
    if rig.bundle.parent.name != "llama2-2024":
        return Exporter(rig.model, **export).write(folder)
    folder.mkdir(parents=True)
    for path in rig.bundle.iterdir():
        shutil.copyfile(path, folder / path.name)
    for part, edit in export.items():
        for path in folder.glob(f"*{part}_*.onnx"):
            model = onnx.load(path)
            edit(model.graph)
            onnx.save(model, path)
    return folder


def run_app(rig, bundle, changes):
    app = type("Planted", (App,), rig.app | changes)
    return app(bundle, rig.model.model.rotary_emb.inv_freq.numpy()).generate(rig.prompt)


def logit_error(rig, app):
    """The largest distance of the logits that the app chose from to transformers' for the same tokens."""
    expected = rig.model(torch.tensor([rig.prompt + app.ids[:-1]])).logits[0, len(rig.prompt) - 1 :]
    return float(np.abs(np.array(app.logits) - expected.numpy()).max())


def first_change(healthy, app):
    for place, sides in healthy.calls.items():
        other = app.calls.get(place)
        if not other or any(not np.array_equal(t, other[s][n]) for s in sides for n, t in sides[s].items()):
            return place
    return None, None


def check_planting(case, rig, app):
    """Holds a case to its truth without the product, and returns its logit error."""
    error, healthy = logit_error(rig, app), run_app(rig, rig.bundle, {})
    if not case.truths:
        if error > (1.0 if case.name.startswith("edges") else 2e-3):
            raise ValueError(f"{case.name}: the logits of a healthy run are off by {error}")
        return error
    step, shard = first_change(healthy, app)
    if step not in case.truths[0].steps or shard not in case.truths[0].shards:
        raise ValueError(f"{case.name}: tensors first change at step {step}, shard {shard}, not at {case.truths[0]}")
    if np.abs(np.array(app.logits) - healthy.logits).max() < 2e-3:
        raise ValueError(f"{case.name}: the fault does not move the logits")
    return error


def run_parity(arguments, out):
    """The findings, and the error message if no report was written."""
    import qnn_cli  # here, so that --plant-only needs no product

    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), contextlib.suppress(SystemExit):
        qnn_cli.main(["parity", *map(str, arguments), "-o", str(out), "--json"])
    if not (out / "report.json").exists():
        return [], " ".join(printed.getvalue().split())[-300:] or "no report"
    return json.loads((out / "report.json").read_text())["findings"], None


def placed(truth, finding):
    if finding["origin"] != truth.origin or finding["step"] not in truth.steps or finding["shard"] not in truth.shards:
        return False
    first, last = finding["layers"] or (-1, -1)
    return truth.layer is None or finding["layer"] == truth.layer or first <= truth.layer <= last


def named(truth, finding):
    if truth.cause is None:
        return not finding["confirmed"]
    return bool(finding["confirmed"]) and (finding["origin"], finding["cause"]) == (truth.origin, truth.cause)


def score(case, findings, error):
    """A lone fault must be the first finding; each fault of a pair may be any finding."""
    if not case.truths:
        return Counter(healthy=1, alarms=len(findings), errors=bool(error))
    candidates = findings if len(case.truths) > 1 else findings[:1]
    causes = {truth.cause for truth in case.truths}
    return Counter(
        faults=len(case.truths),
        placed=sum(any(placed(truth, finding) for finding in candidates) for truth in case.truths),
        named=sum(any(named(truth, finding) for finding in candidates) for truth in case.truths),
        wrong=sum(bool(finding["confirmed"]) and finding["cause"] not in causes for finding in findings),
        errors=bool(error),
    )


def describe(finding):
    cause = f"{finding['origin']}/{finding['cause']}{'' if finding['confirmed'] else '?'}"
    return f"{cause} step {finding['step']} shard {finding['shard']} layers {finding['layers']}"


def run_case(case, work, plant_only):
    rig, folder = build_rig(case.name.split("-")[0], work), work / case.name
    bundle = faulty_bundle(rig, case.export, folder / "bundle") if case.export else rig.bundle
    app = run_app(rig, bundle, case.app)
    distance, dump = check_planting(case, rig, app), app.dump(folder / "dump")
    if plant_only:
        print(f"{case.name:34} logits off by {distance:.2g}")
        return Counter(faults=len(case.truths), healthy=not case.truths)
    live = case.export and not case.app
    source = ["--ids", ",".join(map(str, rig.prompt)), "-n", 4] if live else ["--dump", dump]
    findings, error = run_parity([bundle, "--model", rig.checkpoint, *rig.flags, *source], folder / "report")
    tally = score(case, findings, error)
    right = tally["placed"] == tally["named"] == tally["faults"] and not (tally["wrong"] or tally["alarms"] or error)
    said = error or "; ".join(map(describe, findings)) or "no findings"
    print(f"{'ok' if right else 'MISS':4} {case.name:34} {said}", flush=True)
    return tally


def print_totals(total):
    print(f"placed rightly: {total['placed']} of {total['faults']}")
    print(f"named rightly: {total['named']} of {total['faults']}")
    print(f"confirmed causes that are wrong: {total['wrong']}")
    print(f"findings on healthy runs: {total['alarms']} in {total['healthy']} runs")
    print(f"runs with no report: {total['errors']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--plant-only", action="store_true", help="check the planting and do not run parity")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    chosen = [case for case in CASES if any(part in case.name for part in options.names)]
    total = Counter()
    with tempfile.TemporaryDirectory() as work:
        for case in chosen:
            if case.name.split("-")[0] in SAMPLE_BUNDLES and not os.environ.get("QNN_RUNNER_SAMPLES"):
                print(f"skip {case.name:34} QNN_RUNNER_SAMPLES is not set")
            else:
                total.update(run_case(case, Path(work), options.plant_only))
    if options.plant_only:
        print(f"planted: {total['faults']} faults and {total['healthy']} healthy runs")
    else:
        print_totals(total)


if __name__ == "__main__":
    main()
