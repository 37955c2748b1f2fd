"""Our static convolution and scans, in place of the functions that transformers' recurrent layers call.

They are plain PyTorch, which the tape records. A pad row leaves the states alone, on either side of the real ones.
Shapes: AR tokens per call, C channels, K columns of a convolution, H heads, Dk and Dv the sizes of keys and values.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from context_bins.decoder.skeleton import Unsupported
from graph_split.blocks import rms_norm
from graph_split.builder import ShardPlan
from graph_split.tracing.tape import Tape

_FORGOTTEN = -20.0  # a log decay that leaves nothing. HTP's Exp is wrong from -88 down
_L2_EPSILON = 1e-6


class StaticRecurrence:
    def __init__(self, tape: Tape, plan: ShardPlan, names: Mapping[nn.Module, str]) -> None:
        self._names = names
        self._tape, self._width, self._context, self._norm = tape, plan.width, plan.context, plan.norm
        self._layer, self._has_state = 0, False
        self._real_by_shard: dict[int, Tensor] = {}

    @contextmanager
    def within(self, module: nn.Module, layer: int) -> Iterator[None]:
        """While that layer runs."""
        ours: dict[str, Callable[..., Any]] = {
            "causal_conv1d_forward": self._convolve,
            "torch_chunk_gated_delta_rule": self._delta_rule,
            "mamba2_scan_forward": self._mamba2_scan,
        }
        source = sys.modules[type(module).__module__]
        self._layer, self._has_state = layer, False
        with ExitStack() as stack:
            for name in (name for name in ours if hasattr(source, name)):
                stack.callback(setattr, source, name, getattr(source, name))
                setattr(source, name, ours[name])
            yield
        if not self._has_state:
            raise Unsupported("its recurrent layers keep a state that has no static form here")

    def _convolve(
        self, conv: nn.Conv1d, rows: Tensor, *_: Any, activation: str | None = None, **options: Any
    ) -> Tensor:
        """[1, C, AR] in and out."""
        tape, size = self._tape, conv.kernel_size[0]
        if options.get("state_idx") or conv.dilation != (1,):
            raise Unsupported("its recurrent layers have several convolutions, or a dilated one")
        with self._scope("conv"):
            state = self._state("conv", 1, rows.shape[1], size)
            joined, kept = self._window(state, rows)
            self._keep("conv", kept)
            weights = [tape.weight(f"{self._names[conv]}.{key}", each.numpy) for key, each in conv.named_parameters()]
            result = tape.graph.node(tape.module, "Conv", tape.name_of(joined[..., 1:]), *weights, group=conv.groups)
            convolved = tape.made(result, *rows.shape)
            if activation in ("silu", "swish"):  # as x sigmoid(x), HTP would fuse it, and be ten times as far off
                half = convolved * 0.5
                return half * (half.tanh() + 1)
            return ACT2FN[activation](convolved) if activation else convolved

    def _window(self, state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The state just before the first real row, [1, C, K + AR]; and the K columns that end with the last one.

        HTP has few operators for integers, so columns are picked by matrices of 0 and 1.
        """
        size = state.shape[2]
        if self._width == 1:
            joined = torch.cat((state, rows), dim=2)
            return joined, joined[..., 1:]
        real = self._real()
        so_far = self._product(_lower(self._width), real)
        leading_pads, count = (1 - so_far).relu().sum([0], True), real.sum([0], True)
        distances = torch.arange(size + self._width)[None] - torch.arange(size)[:, None].float()  # [K, K + AR]
        before_the_first = (1 - (leading_pads - distances).abs()).relu()
        up_to_the_last = (1 - (leading_pads + count - distances.T).abs()).relu()
        after_the_state = real * torch.eye(size + self._width)[size:]  # with a Concat of zeros, HTP convolves wrongly
        joined = self._product(state, before_the_first) + self._product(rows, after_the_state)
        return joined, self._product(joined, up_to_the_last)

    def _delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        """[1, AR, heads, D], and the log decay and the strength of each write as [1, AR, H]."""
        heads = value.shape[2]
        with self._scope("scan"):
            if options.get("use_qk_l2norm_in_kernel"):
                query, key = self._unit_length(query), self._unit_length(key)
            query, key, value = (_by_head(rows, heads) for rows in (query * query.shape[3] ** -0.5, key, value))
            state = self._state("recurrent", 1, heads, key.shape[3], value.shape[3])
            result, state = self._scan(query, key, value, g, beta, state, corrects=True)
            self._keep("recurrent", state)
            return result.transpose(1, 2), None

    def _mamba2_scan(
        self, module: Any, rows: Tensor, key: Tensor, query: Tensor, dt: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """[1, AR, channels]. transformers calls the key B and the query C, and keeps the state as [1, H, Dv, Dk]."""
        heads, width, (shortest, longest) = module.num_heads, self._width, module.time_step_limit
        with self._scope("scan"):
            dt = nn.functional.softplus(dt + module.dt_bias)
            if shortest > 0 or longest < torch.inf:
                dt = dt.clamp(shortest, min(longest, torch.finfo(torch.float16).max))
            query, key = (_by_head(each.reshape(1, width, module.n_groups, -1), heads) for each in (query, key))
            value = _by_head(rows.reshape(1, width, heads, -1), heads)
            state = self._state("recurrent", 1, heads, value.shape[3], key.shape[3]).transpose(2, 3)
            result, state = self._scan(query, key, value, dt * -module.A_log.exp(), dt, state, corrects=False)
            self._keep("recurrent", state.transpose(2, 3))
            skipped: Tensor = value * module.D[:, None, None]
            return (result + skipped).transpose(1, 2).reshape(1, width, -1)

    def _scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        strength: Tensor,
        state: Tensor,
        corrects: bool,
    ) -> tuple[Tensor, Tensor]:
        """For each row: the state decays, gains key x written, and is read with the query. All rows go at once.

        What is written is the value times the strength; if it `corrects`, less what the state has for that key already.
        """
        times, width = self._product, self._width
        log_decay, strength = (each.transpose(1, 2).unsqueeze(3) for each in (log_decay.clamp(_FORGOTTEN), strength))
        if width == 1:
            state = state * log_decay.exp()
            written = strength * (value - times(key, state) if corrects else value)
            state = state + key.transpose(2, 3) * written
            return times(query, state), state
        log_decay, strength, lower = log_decay * self._real(), strength * self._real(), _lower(width)  # [1, H, AR, 1]
        since_the_start = times(lower, log_decay).clamp(_FORGOTTEN).exp()
        # From row j to row i, [1, H, i, j]. Each is summed by itself, since fp16 would lose a difference of long sums.
        between = times(lower, log_decay * lower.tril(-1)).clamp(_FORGOTTEN).exp() * lower
        written = strength * (value - since_the_start * times(key, state) if corrects else value)
        if corrects:
            written = times(self._inverse(strength * times(key, key.transpose(2, 3)) * between), written)
        result = since_the_start * times(query, state) + times(times(query, key.transpose(2, 3)) * between, written)
        until_the_end = key.transpose(2, 3) * between[:, :, -1:]
        return result, since_the_start[:, :, -1:] * state + times(until_the_end, written)

    def _inverse(self, matrix: Tensor) -> Tensor:
        """Of 1 plus its part below the diagonal, by blocks that double. Each is a part of the result."""
        rows, size = torch.arange(self._width), 1
        inverse = torch.eye(self._width)
        while size < self._width:
            block = rows // size
            corners = matrix * ((block[:, None] == block + 1) & (block % 2 == 0)).float()
            inverse = inverse - (corners if size == 1 else self._product(self._product(inverse, corners), inverse))
            size *= 2
        return inverse

    def _real(self) -> Tensor:
        """[AR, 1]: 1 where a row's own column of the mask is open, and else 0."""
        tape, width = self._tape, self._width
        if tape.shard not in self._real_by_shard:
            shape = (1, 1, width, self._context)
            own_columns = tape.made(tape.graph.input("attention_mask", shape), *shape)[..., -width:]
            is_open = (own_columns + 1).clamp(0, 1)
            self._real_by_shard[tape.shard] = (is_open * torch.eye(width)).sum([3], True).reshape(width, 1)
        return self._real_by_shard[tape.shard]

    def _unit_length(self, rows: Tensor) -> Tensor:
        tape, size = self._tape, rows.shape[-1]
        gain = tape.name_of(torch.full([size], size**-0.5))
        normed = rms_norm(tape.graph, tape.module, tape.name_of(rows), gain, _L2_EPSILON / size, self._norm, None)
        return tape.made(normed, *rows.shape)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        """As one node. PyTorch would fold the leading axes, and take a constant for a layer's matrix."""
        tape, leading = self._tape, torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        result = tape.graph.node(tape.module, "MatMul", tape.name_of(left), tape.name_of(right))
        return tape.made(result, *leading, left.shape[-2], right.shape[-1])

    def _state(self, kind: str, *shape: int) -> Tensor:
        return self._tape.made(self._tape.graph.input(f"{kind}_state_{self._layer}_in", shape), *shape)

    def _keep(self, kind: str, state: Tensor) -> None:
        tape, name = self._tape, f"{kind}_state_{self._layer}_out"
        tape.graph.output(tape.name_of(tape.named(state, name)), state.shape)
        self._has_state = True

    @contextmanager
    def _scope(self, name: str) -> Iterator[None]:
        """These nodes differ with the width. The module's others then keep their names, and so share their ranges."""
        module = self._tape.module
        self._tape.module = f"{module}/{name}"
        yield
        self._tape.module = module


def _lower(size: int) -> Tensor:
    return torch.ones(size, size).tril()


def _by_head(rows: Tensor, heads: int) -> Tensor:
    """[1, AR, h, D] -> [1, H, AR, D], where each of the h serves several of the H in a row."""
    _, width, own, size = rows.shape
    repeated = rows.transpose(1, 2).reshape(own, 1, width, size).expand(own, heads // own, width, size)
    return repeated.reshape(1, heads, width, size)
