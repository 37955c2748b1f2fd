"""What adb adds to a token, on a tiny model through a real adbd. `--smollm2 BUNDLE` has that bundle answer too."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from android_push import Phone, open_adb_backend
from graph_split import export
from qnn_runner import Chat, HtpBackend, Scheduler, open_bundle
from tests.support.models import make_checkpoint
from tests.support.phone import Daemon, worker_folder


def outside_graphs(scheduler):
    """Milliseconds of one token that the worker's own clock does not account for."""
    started, inside = time.perf_counter(), scheduler.backend.worker_seconds
    scheduler.decode(9)
    return 1000 * (time.perf_counter() - started - (scheduler.backend.worker_seconds - inside))


def main():
    (daemon := Daemon()).start()
    with tempfile.TemporaryDirectory() as models, tempfile.TemporaryDirectory() as worker:
        phone = Phone(worker=worker_folder(Path(worker)))
        bundle = open_bundle(export(make_checkpoint(Path(models) / "m"), Path(models) / "b", chunk=8, context=64))
        with HtpBackend() as here, open_adb_backend(phone, bundle) as there:
            schedulers = [Scheduler(bundle, backend) for backend in (here, there)]
            rounds = [[outside_graphs(scheduler) for scheduler in schedulers] for _ in range(50)][2:]
        local, remote = map(statistics.median, zip(*rounds, strict=True))
        print(f"outside the graphs, for a token of 4 shards: {local:.2f} ms over a pipe, {remote:.2f} ms over adb")
        for folder in sys.argv[2:]:
            with open_adb_backend(phone, real := open_bundle(folder)) as backend:
                print(Chat(real, backend).send("What is gravity?", 8).text)
    daemon.stop()


if __name__ == "__main__":
    main()
