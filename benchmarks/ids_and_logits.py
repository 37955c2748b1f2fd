"""SmolLM2 behind apps that show only their ids and logits: their samplers."""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import transformers

from benchmarks.faults import SMOL
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from parity import check_dump
from tests.support import faults, samplers
from tests.support.host import App

TOPICS = ["gravity", "bread", "the moon", "a river", "chess", "taxes", "rain", "the violin", "sleep", "volcanoes"]
QUESTIONS = ["What is {0}?", "Write a poem about {0}.", "Tell me a story about {0}.", "List five facts about {0}."]
# A penalty for each occurrence chooses just as the ordinary one does, until common words have come several times.
PREAMBLE = (
    "The teacher of the class, a friend of the family, wrote to the parents and to the pupils that the topic of the "
    "week is {0}, and that the test is in a week, in the hall. "
)


def prompt_ids(subject, seed, preamble=""):
    question = (preamble + QUESTIONS[seed % len(QUESTIONS)]).format(TOPICS[seed // len(QUESTIONS) % len(TOPICS)])
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return transformers.AutoTokenizer.from_pretrained(subject.checkpoint)(text)["input_ids"]


def judged(subject, app, scratch):
    dump = app.write(scratch / "dump", lambda call, side, name: name in ("input_ids", "logits"))
    report = check_dump(subject.open(), dump, max_kl=np.inf)  # a finding must come of the noise floor
    shutil.rmtree(dump)
    return report


def sampled(subject, choose, seed, scratch):
    app = App(subject.bundle, subject.checkpoint, choose=choose)
    app.generate(prompt_ids(subject, seed, PREAMBLE), 24)
    return judged(subject, app, scratch)


def wrong_samplers(subject, seeds, scratch):
    spec, found = subject.graphs[-1].exit, Counter()
    for seed in seeds:
        wrong = samplers.wrong(seed, spec.encode, "int16" if spec.encoding else "uint16")
        for name, (choose, mistake) in wrong.items():
            said = [
                (each.cause, each.values.get("mistake")) for each in sampled(subject, choose, seed, scratch).findings
            ]
            found[name] += said == [("sampler", mistake)]
            if said != [("sampler", mistake)]:
                print(f"seed {seed}, {name}: {said}", flush=True)
    print(f"named, of {len(seeds)}: {dict(found)}")


def penalties(subject, seeds, scratch):
    """For each occurrence. Where the ordinary penalty gives the very same tokens, there is nothing to find."""
    total = Counter()
    for seed in seeds:
        report = sampled(subject, samplers.ordinary(seed, 0, penalty=1.3, for_each_occurrence=True), seed, scratch)
        if report.findings:
            total["confirmed" if report.findings[0].confirmed else "suggested"] += 1
        else:
            total["in a note" if any("each occurrence" in note.message for note in report.notes) else "the same"] += 1
    print(dict(total))


def ordinary_samplers(subject, seeds, scratch):
    verdicts = Counter()
    for seed in seeds:
        settings = samplers.usual_settings(seed)
        report = sampled(subject, samplers.ordinary(seed, **settings), seed, scratch)
        verdicts[report.verdict] += 1
        if report.verdict != "match":
            print(f"seed {seed}, {settings}: {report.findings or report.coverage.gaps}", flush=True)
    print(dict(verdicts))


PARTS = {
    "wrong-samplers": wrong_samplers,
    "penalties": penalties,
    "ordinary-samplers": ordinary_samplers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=2, help="how many")
    parser.add_argument("--precision", choices=["float32", "w8a16"], default="float32")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        quantized = {} if arguments.precision == "float32" else {"precision": arguments.precision}
        bundle = export(SMOL, Path(name) / "bundle", chunk=24, context=104, **quantized)
        subject = faults.Subject(bundle, find_checkpoint(SMOL).folder, ())
        PARTS[arguments.part](subject, range(arguments.seed, arguments.seed + arguments.seeds), Path(name))


if __name__ == "__main__":
    main()
