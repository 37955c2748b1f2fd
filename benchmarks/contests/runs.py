"""An app's run, healthy or with one planted fault, and what `parity` makes of its ids and logits."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.contests.subjects import TOKENS
from parity import check_dump
from tests.support import faults, host_faults

# How many logits are dumped, and whether the graphs' source is there.
EVIDENCE = {
    "all logits": (None, True),
    "top 20": (20, True),
    "all logits, binaries": (None, False),
    "top 20, binaries": (20, False),
}
FAULTS = [name for name in host_faults.FAULTS if name != "logits-row"]


def healthy_runs(subject, seed, options):
    """Each run is judged once, so the kinds of evidence take turns."""
    app = subject.app(**_habits(np.random.default_rng(seed), seed))
    app.generate(subject.prompt(seed), TOKENS)
    yield {"fault": None} | _judged(subject, app, options.evidence[seed // 2 % len(options.evidence)])


def faulty_runs(subject, seed, options):
    """The app chooses its own tokens. Empty slots hold zeros. A wrong row of the logits changes none of them."""
    for name in options.faults:
        random = np.random.default_rng([seed, *name.encode()])
        if planted := faults.FAULTS[name](random, subject.files):
            habits, prompt = _habits(random, seed) | {"junk": False}, subject.prompt(int(random.integers(1000)))
            app, healthy = subject.app(**habits | planted.habits), subject.app(**habits)
            ids = app.generate(prompt, TOKENS)
            healthy.generate(prompt, TOKENS, forced=ids)
            with torch.no_grad():
                right = subject.in_transformers(torch.tensor([[*prompt, *ids[:-1]]])).logits[0, -TOKENS:]
            effect = {"fault": name, "kl": _kl(right, app), "healthy_kl": _kl(right, healthy)}
            if effect["kl"] - effect["healthy_kl"] >= options.least_kl:
                yield from (effect | _judged(subject, app, evidence) for evidence in options.evidence)


def _habits(random, seed):
    return faults.conventions(random) | {"sample_seed": [None, seed][seed % 2]}


def _kl(right, app):
    last = [call for call in app.calls if call.part.exit == "logits"][-TOKENS:]
    rows = [call.part.decode("logits", call.outputs["logits"])[0, call.rows[-1]] for call in last]
    expected, observed = right.log_softmax(-1), torch.from_numpy(np.stack(rows)).log_softmax(-1)
    return float((expected.exp() * (expected - observed)).sum(-1).mean())


def _judged(subject, app, evidence):
    """With no limit on the KL, so that a finding is a fault."""
    top, has_source = EVIDENCE[evidence]
    with tempfile.TemporaryDirectory() as scratch:
        dump, start = app.write_logits(Path(scratch) / "dump", top), time.process_time()
        report = check_dump(subject.bundle if has_source else subject.binaries, dump, max_kl=np.inf)
    leads = [row.error for row in report.table.having("passed", "failed", kind="run") if row.error is not None]
    findings = [
        {"causes": [each.cause, *each.values.get("tied_with", ())], "confirmed": each.confirmed, "says": each.message}
        for each in report.findings
    ]
    seconds = round(time.process_time() - start)
    return {
        "evidence": evidence,
        "verdict": report.verdict,
        "lead": max(leads, default=None),
        "seconds": seconds,
        "findings": findings,
    }
