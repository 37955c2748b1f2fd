"""The child process that runs the HTP compiler: a job per input line, answered by its error text or none."""

import json
import sys
from pathlib import Path

from context_bins.compiling.qnn import htp_session
from context_bins.system.child import private_stdout


def main() -> None:
    replies = private_stdout()
    sessions = []  # graphs that share weights must stay alive until the last of them is written
    for line in sys.stdin.buffer:
        job = json.loads(line)
        try:
            sessions.append(htp_session(Path(job["model"]).read_bytes(), job["entries"], job["soc"], job["name"]))
            problem = b""
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            problem = str(error).encode()
        replies.write(len(problem).to_bytes(4, "little") + problem)
        replies.flush()


if __name__ == "__main__":
    main()
