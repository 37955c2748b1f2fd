"""A real failure with nothing planted: right on the host, garbage on HTP, where it broke, and the repair."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from context_bins import qnn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = ["-p", "What is gravity?"]
FOLDER = Path("build/demo")


def step(story, *arguments, status=0):
    words = [str(argument) for argument in arguments]
    print(f"\n# {story}\n$ qnn-runner {shlex.join(words)}", flush=True)
    if (ended := subprocess.run([sys.executable, "-m", "qnn_cli", *words]).returncode) != status:
        sys.exit(f"The demo expected exit status {status} there, and got {ended}.")


def main():
    onnx, bins = FOLDER / "onnx", FOLDER / "bins"
    shape = ["--shards", 4, "--chunk", 40, "--context", 96, "--norm", "decomposed"]
    step("Split the model, writing RMSNorm as older exporters do.", "export", MODEL, "-o", onnx, *shape)
    step("On the host the shards are right.", "parity", onnx, *PROMPT, "-o", FOLDER / "host-report")
    if not qnn.available():
        print("\nonnxruntime-qnn has no wheel for this platform, so the HTP half of the demo was left out.")
        return
    step("Compile them to 8 context binaries with Qualcomm's compiler.", "compile", onnx, "-o", bins)
    report = FOLDER / "htp-report"
    step("On HTP they talk garbage. Where, and why?", "parity", bins, *PROMPT, "-n", 4, "-o", report, status=1)
    [found, *_] = json.loads((report / "report.json").read_text(encoding="utf-8"))["findings"]
    print(f"\nIt broke in shard {found['shard']}, in {found['module']}. The cause is {found['cause']}.")
    fixed = FOLDER / "fixed"
    step("Write repaired binaries.", "fix", bins, *PROMPT, "-n", 3, "-o", fixed)
    step("Qualcomm's Genie runs those.", "parity", fixed, *PROMPT, "-n", 8, "--genie", "-o", FOLDER / "genie-report")
    print(f"\nThe repaired binaries are in {fixed}.")


if __name__ == "__main__":
    main()
