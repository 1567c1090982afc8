"""The kernels of a program that XLA has optimised for a GPU, with the bytes and FLOPs of each."""

import json
import math
import re
from typing import NamedTuple

BYTES_PER_SECOND, FLOPS_PER_SECOND, LAUNCH_SECONDS = 3.0e12, 700e12, 2e-6
_FLOAT32_FLOPS_PER_SECOND = 67e12
"""A float32 product at full precision does not run on the tensor cores."""

_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "after-all", "opt-barrier"}


class Array(NamedTuple):
    type: str
    shape: tuple[int, ...]
    bytes: int

    def __str__(self):
        return f"{self.type}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    results: list[Array]
    operation: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern):
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


class Kernel(NamedTuple):
    kind: str
    """product, attention or other."""
    source: str
    """The JAX operation that it ends with."""
    operands: list[Array]
    results: list[Array]
    flops: int

    @property
    def bytes(self):
        return sum(array.bytes for array in self.operands + self.results)

    @property
    def seconds(self):
        slow = self.flops and self.operands[0].type == "f32"
        arithmetic = self.flops / (_FLOAT32_FLOPS_PER_SECOND if slow else FLOPS_PER_SECOND)
        return max(self.bytes / BYTES_PER_SECOND, arithmetic) + LAUNCH_SECONDS


def kernels_of(program):
    """From `as_text()`. One that is in a loop comes once for each time round."""
    computations = _computations(program)

    def run(name, rounds=1):
        instructions = computations[name]
        for instruction in instructions.values():
            if instruction.operation == "while":
                times = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
                yield from list(run(instruction.attribute(r"body=(%[\w.-]+)"), times)) * times
            elif instruction.operation == "call":
                yield from run(instruction.attribute(r"to_apply=(%[\w.-]+)"))
            elif instruction.operation not in _NO_KERNEL:
                operands = [array for name in instruction.operands for array in instructions[name].results]
                results = _slices(instruction.results, rounds)
                yield _kernel(instruction._replace(results=results), _slices(operands, rounds))

    return list(run("ENTRY"))


def _slices(arrays, rounds):
    """A loop reads and writes one slice of a stacked array in each of its rounds."""
    return [
        array._replace(bytes=array.bytes // rounds) if array.shape[:1] == (rounds,) else array
        for array in arrays
    ]


def _computations(program):
    computations = {}
    for line in program.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            instructions = computations[line.split()[0]] = {}
        elif parts := _INSTRUCTION.match(line):
            name, results, operation, operands, attributes = parts.groups("")
            names = re.findall(r"%[\w.-]+", operands)
            instructions[name] = Instruction(_arrays(results), operation, names, attributes)
    return computations


def _arrays(text):
    arrays = []
    for kind, bits, sides in _ARRAY.findall(text):
        shape = tuple(map(int, filter(None, sides.split(","))))
        arrays.append(Array(kind, shape, math.prod(shape) * int(bits or 8) // 8))
    return arrays


def _kernel(instruction, operands):
    target = instruction.attribute(r'custom_call_target="([^"]+)"') or ""
    source = instruction.attribute(r'op_name="[^"]*?([^"/]*)"') or instruction.operation
    results = instruction.results
    if target.startswith("__cublas"):
        config = json.loads(instruction.attribute(r"backend_config=(\{.*\})"))["gemm_backend_config"]
        summed = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
        flops = 2 * math.prod(results[0].shape) * math.prod(operands[0].shape[int(axis)] for axis in summed)
        return Kernel("product", config["epilogue"].lower(), operands, _without_workspace(results), flops)
    if "fmha" in target:
        rows, length, heads, depth = operands[0].shape
        products = 5 if "Backward" in target else 2  # The backward pass computes the scores again.
        flops = products * 2 * rows * heads * length**2 * depth
        return Kernel("attention", target.split("$")[-1], operands, _without_workspace(results), flops)
    return Kernel("other", source, operands, results, 0)


def _without_workspace(results):
    return [array for array in results if array.type not in ("s8", "u8")]
