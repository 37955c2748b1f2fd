"""Dumps of ids and logits whose ids are int64, as Python writes them."""

import numpy as np
import pytest

from context_bins.findings import QnnRunnerError
from parity import check_dump
from qnn_runner import open_bundle
from tests.support.host import App
from tests.support.models import some_ids, true_logits


def widen(dump, *patterns):
    for path in (path for pattern in patterns for path in dump.glob(pattern)):
        np.fromfile(path, np.int32).astype(np.int64).tofile(path)
    return dump


@pytest.mark.parametrize(
    ("top", "wide"),
    [(None, ["*.ids"]), (8, ["*.ids", "*.top"]), (1, ["*.top"]), (None, ["0.ids"]), (None, ["[1-9].ids"])],
)
def test_int64_is_read_as_it_was_meant(exported, checkpoint, tmp_path, top, wide):
    app, prompt = App(exported(), checkpoint()), some_ids(7)
    answer = app.generate(prompt, 5)
    report = check_dump(open_bundle(exported()), widen(app.write_logits(tmp_path / "dump", top), *wide))
    assert (report.verdict, report.prompt_ids, report.generated.ids) == ("match", prompt, answer[:-1])


def test_more_bytes_than_the_context_has_int32_ids(exported, checkpoint, tmp_path):
    np.array(ids := some_ids(24), np.int64).tofile(tmp_path / "0.ids")
    true_logits(checkpoint(), ids)[-1].tofile(tmp_path / "0.logits")
    assert check_dump(open_bundle(exported()), tmp_path).prompt_ids == ids
    np.array(some_ids(40), np.int64).tofile(tmp_path / "0.ids")
    with pytest.raises(QnnRunnerError, match=r"0\.ids has 320 bytes"):
        check_dump(open_bundle(exported()), tmp_path)


def test_token_0_among_int32_ids_stays_a_token(exported, checkpoint, tmp_path):
    app = App(exported(), checkpoint())
    app.generate([7, 0], 4)
    report = check_dump(open_bundle(exported()), app.write_logits(tmp_path / "dump"))
    assert (report.verdict, report.prompt_ids) == ("match", [7, 0])


def test_int64_bytes_that_were_fed_as_int32_do_not_match(exported, checkpoint, tmp_path):
    app = App(exported(), checkpoint())
    app.generate(np.array(some_ids(4), np.int64).view(np.int32).tolist(), 4)
    report = check_dump(open_bundle(exported()), app.write_logits(tmp_path / "dump"))
    assert report.verdict == "diverged"
    assert any("int32 tensor" in (note.fix or "") for note in report.notes)
