"""Reads the kernels of a program that XLA has compiled for a GPU, with their FLOPs and bytes.

XLA's own `cost_analysis` needs a card. FLOPs are those of products and convolutions, two for each
multiply-add. A kernel reads each operand once and writes each result once, with no cache between
kernels. Of an array that it only slices or updates in place, only that part counts.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*|)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "after-all"),
    *("add-dependency", "opt-barrier", "partition-id", "replica-id"),
}


class Kernel(NamedTuple):
    """One launch of a fused loop, a copy or a library's function, and how often a step makes it."""

    launches: int
    flops: int
    bytes: int
    description: str


class _Array(NamedTuple):
    type: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = 8 if self.type == "pred" else int(re.sub(r"\D", "", self.type))
        return math.prod(self.shape) * bits // 8

    def __str__(self) -> str:
        return f"{self.type}[{','.join(map(str, self.shape))}]"


class _Instruction(NamedTuple):
    operation: str
    results: list[_Array]
    operands: list["_Instruction"]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def find(self, pattern: str) -> str:
        """The pattern's group within the attributes, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


_Program = dict[str, list[_Instruction]]  # its computations by name, each ending in its result


def kernels(text: str) -> list[Kernel]:
    """Those of `compiled.as_text()`. Raises `ValueError` if their number depends on the data."""
    return list(_kernels(_parsed(text), "ENTRY", 1))


def _parsed(text: str) -> _Program:
    program: _Program = {}
    computation, named = [], {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            computation = program["ENTRY" if header[1] else header[2]] = []
        elif found := _INSTRUCTION.match(line):
            name, types, operation, inside, attributes = found.groups()
            results = [_Array(kind, _numbers(shape)) for kind, shape in _ARRAY.findall(types)]
            if "__cu" in attributes and len(results) > 1 and results[-1].type in ("u8", "s8"):
                results.pop()  # cuBLAS's or cuDNN's workspace
            operands = [named[each] for each in re.findall(r"%([\w.-]+)", inside)]
            named[name] = _Instruction(operation, results, operands, attributes)
            computation.append(named[name])
    return program


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _kernels(program: _Program, name: str, launches: int) -> Iterator[Kernel]:
    for each in program[name]:
        if each.operation in _NO_KERNEL or each.operation.endswith("-done"):
            continue
        rounds = each.find(r'"known_trip_count":\{"n":"(\d+)"')
        if each.operation == "conditional" or (each.operation == "while" and not rounds):
            raise ValueError(f"The kernels of a {each.operation} depend on the data.")
        if each.operation in ("while", "call"):
            body = each.find(r"(?:body|to_apply)=%([\w.-]+)")
            yield from _kernels(program, body, launches * int(rounds or 1))
            continue
        fused = program.get(each.find(r"calls=%([\w.-]+)"))
        inputs = [x for x in fused if x.operation == "parameter"] if fused else each.operands
        body = fused or [each]
        moved = sum(_read(x, body) for x in {id(x): x for x in inputs}.values())
        library = each.find(r'custom_call_target="(.*?)"')
        source = each.find(r'op_name="(.*?)"').rsplit("/", 2)[-2:]
        results = " ".join(map(str, body[-1].results[:3]))
        description = f"{library or each.operation} {results} {'/'.join(source)}"
        yield Kernel(launches, sum(map(_flops, body)), moved + _written(body[-1]), description)


def _read(array: _Instruction, body: list[_Instruction]) -> int:
    def by(user: _Instruction) -> int:
        if user.operands[0] is not array:
            return array.bytes
        if user.operation == "bitcast":
            return _read(user, body)
        if user.operation in ("slice", "dynamic-slice", "gather"):
            return user.bytes
        return 0 if user.operation == "dynamic-update-slice" else array.bytes

    users = [each for each in body if any(operand is array for operand in each.operands)]
    return min(sum(map(by, users)), array.bytes) if users else array.bytes


def _written(result: _Instruction) -> int:
    if result.operation == "dynamic-update-slice":
        return result.operands[1].bytes
    if result.operation in ("tuple", "bitcast") and result.operands[0].operation != "parameter":
        return sum(map(_written, result.operands))
    return result.results[0].bytes if result.operation == "copy-start" else result.bytes


def _flops(each: _Instruction) -> int:
    shapes = [x.results[0].shape for x in (*each.operands[:2], each) if x.results]
    if each.operation == "dot" or "lhs_contracting_dimensions" in each.attributes:
        summed = _numbers(each.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[}\]]'))
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in summed)
    if labels := each.find(r"dim_labels=\w+_(\w+)->"):
        # cuDNN's two gradients are described by their forward convolution, and cost as much.
        first, second, result = shapes
        gradients = {"Input": (first, second), "Filter": (second, result)}
        out, kernel = gradients.get(each.find(r"convBackward(Input|Filter)"), (result, second))
        return 2 * math.prod(out) * math.prod(kernel) // kernel[labels.index("o")]
    return 0
