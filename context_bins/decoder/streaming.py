"""A whole model of transformers that holds the weights of one layer or table at a time."""

import copy
import math
import re
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from context_bins.contract.tensors import Array
from context_bins.decoder.skeleton import empty_model
from context_bins.system.cache import entry_path

Read = Callable[[str], Array]  # a tensor's name in the model -> its float32 values
_TAKES_THE_SHAPE = re.compile(r"new_|\w+_like\.|_has_compatible")


class _Watch(TorchDispatchMode):
    """Notes which blanks are computed with. Their NaN may get lost on the way, as in a sort."""

    def __init__(self, names_by_address: dict[int, str], misread: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names, self._misread = names_by_address, misread

    def __torch_dispatch__(self, operator: Any, _: Any, given: Any = (), keywords: Any = None) -> Any:
        if not (operator.is_view or _TAKES_THE_SHAPE.match(operator.__name__)):
            tensors = [each for each in tree_leaves((given, keywords)) if isinstance(each, Tensor)]
            addresses = [each.data_ptr() for each in tensors if each.layout == torch.strided]
            self._misread += [self._names[address] for address in addresses if address in self._names]
        return operator(*given, **(keywords or {}))


class StreamedModel:
    """A parameter that is not in use is blank: one NaN, so that a use that we did not foresee spoils the result."""

    def __init__(self, config: Any, read: Read) -> None:
        self.model, self._read = empty_model(copy.deepcopy(config)), read
        self._modules = dict(self.model.named_modules())
        self._parameters: dict[str, nn.Parameter] = {}
        self._names: dict[nn.Parameter, str] = {}  # of tied ones, the first
        self._blanks: dict[nn.Parameter, Tensor] = {}
        self.misread: list[str] = []  # those that a wrapper computed with while they were blank
        self._offsets: dict[nn.Parameter, int] = {}  # in the file of those that were overwritten
        first_names: dict[Tensor, str] = {}
        for name, empty in self.model.state_dict(keep_vars=True).items():
            if isinstance(empty, nn.Parameter):
                self._install(name, empty.shape, first_names.setdefault(empty, name))
            else:
                empty.copy_(torch.from_numpy(read(name)))

    def replaced_above(self, name: str) -> str | None:
        """The outermost module around this tensor that is no longer the model's own."""
        paths = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        return next((path for path in paths if self.model.get_submodule(path) is not self._modules.get(path)), None)

    def was_overwritten(self, name: str) -> bool:
        """Of a tensor in one of the model's own modules."""
        own = self._parameters.get(name)
        return own is not None and (own in self._offsets or self.model.get_parameter(name) is not own)

    def filled_copy(self, path: str) -> Any:
        module = self.model.get_submodule(path)
        shared: dict[int, Any] = {id(each): each for each in self._names}  # a copy of a blank would take its full size
        filled = {id(each): nn.Parameter(self._values(each), False) for each in self._ours(module.parameters())}
        return copy.deepcopy(module, shared | filled)

    @contextmanager
    def being_wrapped(self) -> Iterator[None]:
        """A module has its weights from when a wrapper takes it until the next is taken. What is written is kept."""
        own, in_use = set(self._modules.values()), set[nn.Parameter]()

        def on_taking(_: nn.Module, __: str, module: nn.Module) -> None:
            if module in own and module is not self.model:
                taken = set(self._ours(module.parameters()))
                self._put_away(in_use - taken)
                self._fill(taken - in_use)
                in_use.clear()
                in_use.update(taken)

        with ExitStack() as hooks:
            addresses = {blank.data_ptr(): self._names[parameter] for parameter, blank in self._blanks.items()}
            hooks.enter_context(_Watch(addresses, self.misread))
            hooks.enter_context(register_module_module_registration_hook(on_taking))
            for module in own:
                hooks.enter_context(module.register_load_state_dict_pre_hook(_make_room))
            yield
        self._put_away(self._names)

    def logits(self, forward: Callable[..., Any], ids: Tensor) -> Tensor:
        """`forward` is the model, or what wraps it."""
        by_stage = defaultdict(list)
        for name, parameter in self._parameters.items():
            by_stage[_stage_of(name)].append(parameter)
        with ExitStack() as hooks, torch.no_grad():
            for path, parameters in by_stage.items():
                stage = self.model.get_submodule(path)
                hooks.enter_context(stage.register_forward_pre_hook(lambda *_, own=parameters: self._fill(own)))
                hooks.enter_context(stage.register_forward_hook(lambda *_, own=parameters: self._release(own)))
            logits: Tensor = forward(input_ids=ids, use_cache=False).logits
        return logits

    def _install(self, name: str, shape: torch.Size, tied_to: str) -> None:
        """As in transformers, a tie holds unless the two differ."""
        is_tied = tied_to != name and np.array_equal(self._read(name), self._read(tied_to))
        blank = torch.full((), math.nan).expand(shape)
        parameter = self._parameters[tied_to] if is_tied else nn.Parameter(blank, False)
        path, _, key = name.rpartition(".")
        setattr(self.model.get_submodule(path), key, parameter)
        self._parameters[name] = parameter
        self._names.setdefault(parameter, name)
        self._blanks.setdefault(parameter, blank)

    def _ours(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [each for each in parameters if each in self._names]

    def _values(self, parameter: nn.Parameter) -> Tensor:
        if parameter not in self._offsets:
            return torch.from_numpy(self._read(self._names[parameter]))
        mapped = np.memmap(self._overwritten, np.float32, "r", self._offsets[parameter], parameter.numel())
        return torch.from_numpy(np.array(mapped)).reshape(parameter.shape)

    def _fill(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = self._values(parameter)

    def _put_away(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in (each for each in parameters if each.data_ptr() != self._blanks[each].data_ptr()):
            if not torch.equal(parameter, self._values(parameter)):
                self._offsets[parameter] = self._overwritten.seek(0, 2)
                self._overwritten.write(parameter.float().contiguous().numpy(force=True).data)
                self._overwritten.flush()
            self._release([parameter])

    def _release(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = self._blanks[parameter]

    @cached_property
    def _overwritten(self) -> IO[bytes]:
        """On disk, since that may be every matrix. The temporary folder may be in memory."""
        file = tempfile.TemporaryFile(dir=entry_path("reference", ""))  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _stage_of(name: str) -> str:
    """Its layer, since a module may read another's weight; or else its own module."""
    layer = re.match(r".*?\.\d+(?=\.)", name)
    return layer[0] if layer else name.rpartition(".")[0]


def _make_room(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`load_state_dict` copies into the parameter that is there."""
    for key, parameter in module.named_parameters(recurse=False):
        if prefix + key in state:
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype)
