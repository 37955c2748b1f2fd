"""What every backend must do. A backend's test module subclasses this and supplies `backend` and `bundle`."""

import numpy as np

from context_bins.contract.tensors import Encoding, TensorSpec
from qnn_runner import Scheduler
from qnn_runner.backends.protocol import Slice
from tests.support.models import some_ids, true_logits


class BackendContract:
    def test_a_new_buffer_holds_the_encoded_zero(self, backend):
        backend.allocate("a", TensorSpec("a", (2, 3), "uint16", Encoding(0.5, 32768)))
        zeros = backend.read(Slice("a"))
        assert (zeros.dtype, zeros.tolist()) == (np.uint16, [[32768] * 3] * 2)

    def test_slices_on_any_axis(self, backend):
        data, expected = (np.arange(48, dtype=np.float32).reshape(2, 1, 4, 6), np.zeros((2, 1, 4, 9), np.float32))
        backend.allocate("a", TensorSpec("a", data.shape, "float32"))
        backend.allocate("b", TensorSpec("b", expected.shape, "float32"))
        backend.write(Slice("a"), data)
        backend.copy(Slice("a", 3, 1, 3), Slice("b", 3, 7, 9))
        expected[..., 7:] = data[..., 1:3]
        backend.write(Slice("b", 2, 1, 2), np.ones((2, 1, 1, 9), np.float32))
        expected[:, :, 1] = 1
        backend.read(Slice("b"))[...] = -1  # the caller's own copy
        np.testing.assert_array_equal(backend.read(Slice("b")), expected)
        np.testing.assert_array_equal(backend.read(Slice("b", 3, 8, 9)), expected[..., 8:])

    def test_replay_equals_transformers_in_either_order(self, backend, bundle, checkpoint):
        ids = some_ids(13)
        by_step, by_shard = (
            np.concatenate(list(Scheduler(bundle, backend).replay(ids[:11], ids[11:], order)))
            for order in (False, True)
        )
        np.testing.assert_array_equal(by_step, by_shard)
        tolerance = {"float32": 2e-4, "float16": 0.05}[backend.precision]
        np.testing.assert_allclose(by_step, true_logits(checkpoint(), ids), atol=tolerance)
