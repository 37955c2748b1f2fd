"""One question for a build of llama.cpp, which saves its session."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log

PROGRAM = "llama-completion"


@dataclass(frozen=True)
class LlamaJob:
    program: Path
    model: Path
    text: str  # with the chat template applied
    limit: int
    context: int
    flags: Sequence[str]  # the user's

    @property
    def libraries(self) -> list[Path]:
        """Beside the program, or in the `lib` of an installed build."""
        folders = self.program.parent, self.program.parent.parent / "lib"
        names = ("libllama*", "libggml*", "libmtmd*", "libomp*", "libc++*")
        return [path for folder in folders for name in names for path in sorted(folder.glob(f"{name}.so*"))]

    def arguments(self, model: str, prompt: str, session: str) -> list[str]:
        """The later of two flags holds. The user's may set the context, and not the sampler or the files."""
        files = ["--model", model, "--binary-file", prompt, "--prompt-cache", session, "--prompt-cache-all"]
        greedy = ["--samplers", "top_k", "--top-k", "1", "--predict", str(self.limit + 1)]  # the last is not saved
        return ["--ctx-size", str(self.context), *self.flags, *files, *greedy, "--no-conversation", "--no-escape"]


def find_program(build: Path) -> Path:
    """`build` is the program, or a folder that has it."""
    folders = os.pathsep.join(str(build.absolute() / below) for below in ("", "bin", "build/bin"))
    found = str(build.absolute()) if build.is_file() else shutil.which(PROGRAM, os.F_OK, folders)
    if found is None:
        raise QnnRunnerError(f"{build} has no {PROGRAM}. Give --llama-cpp the folder of a build, or that program.")
    return Path(found)


def run_here(job: LlamaJob, session: Path, timeout: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (prompt := Path(scratch) / "prompt.txt").write_bytes(job.text.encode())
        command = [str(job.program), *job.arguments(str(job.model), str(prompt), str(session))]
        log.debug("llama.cpp is answering")
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
            )
        except subprocess.TimeoutExpired as error:
            raise QnnRunnerError(f"{PROGRAM} gave no answer in {timeout:g} s. Raise --timeout.") from error
        except OSError as error:
            raise QnnRunnerError(
                f"{job.program} does not run here ({error}). For a phone, add --backend adb."
            ) from error
    if result.returncode or not session.exists():
        raise saved_no_session(result.stderr)


def saved_no_session(printed: str) -> QnnRunnerError:
    lines = printed.strip().splitlines()
    complaints = [line for line in lines if "error" in line.lower() or "assert" in line.lower()] or lines[-2:]
    said = " ".join(" ".join(complaints[:2]).split())[:300]
    return QnnRunnerError(
        f"{PROGRAM} saved no session. It printed: {said} Check --llama-flags, and `inspect` the GGUF."
    )
