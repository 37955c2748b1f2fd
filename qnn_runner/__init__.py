"""Running shards: the scheduler, the backends, and text in and out."""

from context_bins import QnnRunnerError, open_bundle
from qnn_runner.backends.htp import HtpBackend
from qnn_runner.backends.hub import HubBackend
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend
from qnn_runner.backends.quick_ort import QuickOrtBackend
from qnn_runner.chat import Chat, Reply
from qnn_runner.sampling import Sampler
from qnn_runner.scheduler import Scheduler

__all__ = [
    "Backend",
    "Chat",
    "HtpBackend",
    "HubBackend",
    "OrtBackend",
    "QnnRunnerError",
    "QuickOrtBackend",
    "Reply",
    "Sampler",
    "Scheduler",
    "open_bundle",
]
