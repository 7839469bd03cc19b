"""The instructions of compiled programs: what kind of work each is, and which line of a user's made it."""

import collections
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax.extend.backend import get_backend

from jax_xsmm._core.lowering import NATIVE
from jax_xsmm._core.machine import TARGET_PREFIX
from jax_xsmm._rewrite.report.places import users_line

ProgramKey = tuple[str, int]  # Its name and its number.

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(?P<name>[\w.\-]+) = (?:\(.*?\)|\S+) (?P<opcode>[\w\-]+)\(")
_MOVING = set(
    """bitcast broadcast concatenate constant copy dynamic-slice dynamic-update-slice get-tuple-element pad parameter
    reshape reverse slice transpose tuple""".split()
)
# An instruction, or a fusion of several, is of the first kind of which it has an opcode.
_KINDS = {
    "XLA convolutions": {"convolution"},
    "XLA products": {"dot"},
    "XLA collectives": {"all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"},
    "XLA gathers and scatters": {"gather", "scatter"},
    "XLA reductions": {"reduce", "reduce-window", "select-and-scatter"},
    "XLA sorts": {"sort"},
    "XLA library calls and callbacks": {"custom-call", "fft"},
}


class Work(NamedTuple):
    kind: str
    source: str


class _Instruction(NamedTuple):
    opcode: str
    text: str

    @property
    def is_compiled_whole(self) -> bool:
        return "xla_cpu_small_call" in self.text

    @property
    def is_container(self) -> bool:
        """Whether its time is that of the instructions inside it."""
        return self.opcode in ("while", "call", "conditional") and not self.is_compiled_whole

    def field(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.text)) else ""


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    end = next(index for index in itertools.count(start) if data[index] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[start:end])), end


def _number_of(module: bytes) -> int:
    """Field 5 of an `HloModuleProto`, which Python is not shown otherwise. Those before it are of given lengths."""
    tag, position = _varint(module, 0)
    while tag >> 3 < 5:
        length, start = _varint(module, position)
        tag, position = _varint(module, start + length)
    return _varint(module, position)[0] if tag >> 3 == 5 else 0


def _table(text: str, heading: str, row: str) -> dict[str, tuple[str, ...]]:
    body = text.partition(f"\n{heading}\n")[2].partition("\n\n")[0]
    return {number: tuple(fields) for number, *fields in re.findall(rf"(?m)^(\d+) {row}", body)}


class _Module:
    def __init__(self, text: str) -> None:
        self._files = _table(text, "FileNames", r'"(.*)"$')
        self._locations = _table(text, "FileLocations", r"{file_name_id=(\d+) .*? line=(\d+)")
        self._frames = _table(text, "StackFrames", r"{file_location_id=(\d+) parent_frame_id=(\d+)")
        self._computations: dict[str, dict[str, _Instruction]] = collections.defaultdict(dict)
        computation = ""
        for line in text.splitlines():
            if found := _INSTRUCTION.match(line):
                self._computations[computation][found["name"]] = _Instruction(found["opcode"], line)
            elif line.endswith("{"):
                computation = line.removeprefix("ENTRY ").split()[0].lstrip("%")

    def _stack(self, instruction: _Instruction) -> Iterator[tuple[str, int]]:
        frame = instruction.field(r"stack_frame_id=(\d+)")
        while frame in self._frames:
            location, parent = self._frames[frame]
            file, line = self._locations[location]
            yield self._files[file][0], int(line)
            frame = str(int(parent) - int(self._frames["1"][1]))  # The first frame has no parent, and shows the offset.

    def _parts(self, instruction: _Instruction) -> Iterator[_Instruction]:
        for part in self._computations.get(instruction.field(r"(?:calls|call\(.*to_apply)=%?([\w.\-]+)"), {}).values():
            yield from self._parts(part)
        if instruction.opcode != "fusion":
            yield instruction

    def _work(self, instruction: _Instruction) -> Work:
        parts = list(self._parts(instruction))
        kind, telling = _kind_of(instruction, parts)
        stacks = [list(self._stack(one)) for one in (*telling, instruction, *reversed(parts))]
        # JAX keeps only the innermost frames, which may all be a library's.
        innermost = next((f"{stack[0][0]}:{stack[0][1]}" for stack in stacks if stack), "")
        return Work(kind, next(filter(None, map(users_line, stacks)), innermost))

    def works(self, names: Collection[str]) -> dict[str, Work | None]:
        found = {name: one for body in self._computations.values() for name, one in body.items() if name in names}
        return {name: None if one.is_container else self._work(one) for name, one in found.items()}


def _kind_of(instruction: _Instruction, parts: Collection[_Instruction]) -> tuple[str, list[_Instruction]]:
    """With those of the parts that make it so."""
    if target := instruction.field(rf'custom_call_target="{TARGET_PREFIX}(\w+)"'):
        return instruction.field(rf'.*{NATIVE}([^/"]+)') or target, []
    if instruction.is_compiled_whole:
        return "XLA small loops", [one for one in parts if one.opcode == "while"]
    for kind, opcodes in _KINDS.items():
        if telling := [one for one in parts if one.opcode in opcodes]:
            return kind, telling
    if any("threefry" in one.field(r'op_name="([^"]*)') for one in parts):
        return "XLA random bits", []
    # Slices at a loop's counter come with arithmetic on scalars.
    is_copy = all(one.opcode in _MOVING or re.search(r"= \w+\[\] ", one.text) for one in parts)
    return "XLA copies" if is_copy and any(
        one.opcode in _MOVING - {"parameter", "constant"} for one in parts
    ) else "XLA element-wise", []


def works_of(ran: dict[ProgramKey, set[str]]) -> dict[tuple[ProgramKey, str], Work | None]:
    """For those of these instructions whose programs are still there. None stands for a loop, a branch or a call."""
    names = {name for name, _ in ran}
    found: dict[tuple[ProgramKey, str], Work | None] = {}
    for module in (one for executable in get_backend().live_executables() for one in executable.hlo_modules()):
        if module.name in names and (key := (module.name, _number_of(module.as_serialized_hlo_module_proto()))) in ran:
            found |= {(key, name): work for name, work in _Module(module.to_string()).works(ran[key]).items()}
    return found
