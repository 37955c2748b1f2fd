"""A dump with 516 small inputs a call and 4 shards: time and memory of `parity --dump` against its size."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.processes import measured
from tests.support.foreign import legacy_bundle
from tests.support.host import App
from tests.support.models import make_checkpoint, some_ids

SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32, "hidden_size": 128}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        checkpoint = make_checkpoint(folder / "model", **SHAPE)
        for context, steps in ((256, 30), (1024, 30), (256, 90)):
            bundle = legacy_bundle(checkpoint, folder / f"bundle{context}-{steps}", shards=4, context=context)
            app = App(bundle, checkpoint, cache_right=True)
            app.generate(some_ids(20), steps)
            dump = app.write(folder / "dump")
            sizes = [path.stat().st_size for path in dump.rglob("*.raw")]
            seconds, peak = measured("parity", bundle, "--model", checkpoint, "--dump", dump, "-o", folder / "report")
            print(f"{steps} steps, {len(sizes)} files, {sum(sizes) / 1e6:.0f} MB: {seconds:.0f} s, peak {peak:.0f} MB")
            shutil.rmtree(dump)


if __name__ == "__main__":
    main()
