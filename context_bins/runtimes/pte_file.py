"""ExecuTorch's `.pte`: a flatbuffer of methods, and after it the blobs of their delegates."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from context_bins.findings import QnnRunnerError
from context_bins.system.binary_file import BinaryFile, first_bytes

_FORMAT, _SEGMENTS_HEADER = b"ET12", b"eh00"
_KERNEL_CALL, _DELEGATE_CALL = 1, 2
_COPY = "llama::fallback"  # that marks a cut between shards
_QNN = "QnnBackend"
_BLOB_MARK, _BLOB_HEADER = 0x5678ABCD, 256
_MOST_ITEMS = 1 << 16  # of any one list. A model of 100 layers has under a thousand values
_MAKE_IT_SO = "Give one that ExecuTorch's Qualcomm script for LLMs has made, without --embedding-quantize."


@dataclass(frozen=True)
class DelegateCall:
    binary: range  # the bytes of the file that are its context binary
    shares_weights: bool
    arguments: tuple[int, ...]  # its inputs and then its outputs


@dataclass(frozen=True)
class Method:
    """Values go by their numbers. A copy has the number of its original."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    calls: tuple[DelegateCall, ...]


@dataclass(frozen=True)
class _Table:
    """Of a flatbuffer. Fields go by their places in ExecuTorch's schema, and one that is left out is 0 or empty."""

    file: BinaryFile
    start: int

    @classmethod
    def behind(cls, file: BinaryFile, pointer: int) -> "_Table":
        return cls(file, pointer + file.at(pointer).number("I"))

    def number(self, field: int, form: str = "i") -> int:
        place = self._place(field)
        return self.file.at(place).number(form) if place else 0

    def table(self, field: int) -> "_Table":
        if not (place := self._place(field)):
            raise self.file.damaged(f"the record at byte {self.start} lacks a field")
        return _Table.behind(self.file, place)

    def text(self, field: int) -> str:
        return self.file.at(self.table(field).start).text("I")

    def numbers(self, field: int) -> tuple[int, ...]:
        return tuple(self.file.at(place).number("i") for place in self._items(field))

    def tables(self, field: int) -> list["_Table"]:
        return [_Table.behind(self.file, place) for place in self._items(field)]

    def _items(self, field: int) -> range:
        if not self._place(field):
            return range(0)
        count = self.file.at(self.table(field).start).number("I")
        if count > _MOST_ITEMS:
            raise self.file.damaged(f"it has a list of {count} items")
        return range(self.file.skip(4 * count), self.file.position, 4)

    def _place(self, field: int) -> int:
        layout = self.start - self.file.at(self.start).number("i")
        entry = 4 + 2 * field
        offset = self.file.at(layout + entry).number("H") if entry < self.file.at(layout).number("H") else 0
        return offset and self.start + offset


def read_methods(path: Path) -> list[Method]:
    """Those that call QNN. The others give constants."""
    stated = first_bytes(path, 8)[4:]
    if stated != _FORMAT:
        what = f"has ExecuTorch's format {stated.decode()}" if stated[:2] == b"ET" and stated.isalnum() else None
        raise QnnRunnerError(
            f"{path} {what}, and only {_FORMAT.decode()} is read. Upgrade qnn-runner."
            if what
            else f"{path} is not an ExecuTorch program. {_MAKE_IT_SO}"
        )
    file = BinaryFile(path, "an ExecuTorch program")
    program = _Table.behind(file, 0)
    segments = [*_segments(program)]
    methods = [_method(plan, segments) for plan in program.tables(1) if plan.tables(7)]
    if not methods:
        raise QnnRunnerError(f"{path} calls no delegate, and so nothing of it runs on the NPU. {_MAKE_IT_SO}")
    return methods


def _segments(program: _Table) -> Iterator[range]:
    file = program.file
    mark, _, _, base = file.at(8).numbers("4sIQQ")
    for segment in program.tables(4) if mark == _SEGMENTS_HEADER else ():
        offset, size = segment.number(0, "Q"), segment.number(1, "Q")
        yield range(file.at(base + offset).skip(size), file.position)


def _method(plan: _Table, segments: list[range]) -> Method:
    file, name = plan.file, plan.text(0)
    operators = dict(enumerate(operator.text(0) for operator in plan.tables(6)))
    delegates = dict(enumerate(plan.tables(7)))
    others = {*operators.values(), *(delegate.text(0) for delegate in delegates.values())} - {_COPY, _QNN}
    if others:
        raise QnnRunnerError(f"{file.path} runs {min(others)[:80]!r} in {name[:80]!r}, outside QNN. {_MAKE_IT_SO}")
    originals: dict[int, int] = {}
    calls = []
    for instruction in (each for chain in plan.tables(5)[:1] for each in chain.tables(2)):
        kind, call = instruction.number(0, "B"), instruction.table(1)
        arguments = tuple(originals.get(value, value) for value in call.numbers(1))
        if kind == _KERNEL_CALL and len(arguments) > 1:
            originals[arguments[1]] = arguments[0]
        elif kind == _DELEGATE_CALL and (delegate := delegates.get(call.number(0))):
            calls.append(DelegateCall(_binary(delegate, segments), _shares_weights(delegate), arguments))
        else:
            raise file.damaged(f"{name[:80]!r} has an instruction that is neither a call of QNN nor a copy")
    outputs = tuple(originals.get(value, value) for value in plan.numbers(4))
    return Method(name, plan.numbers(3), outputs, tuple(calls))


def _binary(delegate: _Table, segments: list[range]) -> range:
    file, reference = delegate.file, delegate.table(1)
    is_in_a_segment, index = reference.number(0, "B"), reference.number(1, "I")
    if not (is_in_a_segment and index < len(segments)):
        raise file.damaged("a delegate's data is in no segment")
    blob = segments[index][_BLOB_HEADER:]
    mark, _, size = file.at(segments[index].start).numbers("IqQ")
    if mark != _BLOB_MARK or size > len(blob):
        raise QnnRunnerError(f"{file.path} holds no compiled context binary. Make it without --online_prepare.")
    return blob[:size]


def _shares_weights(delegate: _Table) -> bool:
    """Its compile spec holds a flatbuffer of its own, with `backend_options.htp_options.use_weight_sharing`."""
    specs = (_Table.behind(delegate.file, spec.table(1).start + 4) for spec in delegate.tables(2))
    return any(options.table(1).table(1).number(8, "B") for options in specs)
