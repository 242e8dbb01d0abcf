"""An ONNX graph under construction, whose only unknown size is the batch's."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax.export
import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import DTypeLike
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from capsjax.errors import CapsjaxError

_OPSET, _IR_VERSION = 18, 8  # ONNX Runtime reads these from 1.14 on
_MISSING = "Missing"
_SMALL = 4096  # how many more elements than its inputs a folded constant may have


class Untranslatable(Exception):
    """A form of an operation for which there is no rule."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that is computed when the model runs. A constant is a NumPy array instead."""

    name: str


Value = Tensor | np.ndarray


class Graph:
    """Call it with an operator's name, inputs and attributes to add a node.

    Operators on constants are folded at once. So the file holds each weight in the layout that uses
    it, which runtimes other than ONNX Runtime need.
    """

    def __init__(self, input_name: str, form: jax.ShapeDtypeStruct) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._input = _declared(input_name, form)
        self._batch = form.shape[0]
        self.input = Tensor(input_name)
        self._batch_size = self("Shape", self.input, start=0, end=1)

    def __call__(self, operator: str, *inputs: Value | Sequence[int], **attributes: Any) -> Value:
        values = [x if isinstance(x, Tensor) else _constant(x) for x in inputs]
        constants = {str(i): x for i, x in enumerate(values) if isinstance(x, np.ndarray)}
        if values and len(constants) == len(values):
            node = helper.make_node(operator, list(constants), ["result"], **attributes)
            with np.errstate(all="ignore"):
                found: Any = ReferenceEvaluator(node, opsets={"": _OPSET}).run(None, constants)
            result, given = np.asarray(found[0]), sum(x.size for x in constants.values())
            if result.size <= given + _SMALL:  # a weight that is broadcast would swell the file
                return result
        output = Tensor(f"{operator}_{len(self._nodes)}")
        names = [self._name(each) for each in values]
        self._nodes.append(helper.make_node(operator, names, [output.name], **attributes))
        return output

    def missing(self, operation: str) -> Value:
        """A placeholder for an untranslatable operation: an error only if an output needs it."""
        return self(_MISSING, doc_string=operation)

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return self("Cast", value, to=_element_type(dtype))

    def shape(self, sizes: Sequence[Any]) -> Value:
        """A shape tensor, for sizes that are constants or multiples of the batch size."""
        multiples = [x // self._batch if jax.export.is_symbolic_dim(x) else 0 for x in sizes]
        rest = [size - each * self._batch for size, each in zip(sizes, multiples, strict=True)]
        if any(map(jax.export.is_symbolic_dim, multiples + rest)):
            raise Untranslatable
        if not any(multiples):
            return np.array(rest, np.int64)
        return self("Add", self("Mul", self._batch_size, multiples), rest)

    def reshape(self, value: Value, sizes: Sequence[Any]) -> Value:
        if sum(map(jax.export.is_symbolic_dim, sizes)) > 1:
            return self("Reshape", value, self.shape(sizes), allowzero=1)
        return self("Reshape", value, [-1 if jax.export.is_symbolic_dim(x) else x for x in sizes])

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        order = [int(axis) for axis in order]
        return value if order == sorted(order) else self("Transpose", value, perm=order)

    def model(self, outputs: Mapping[str, tuple[Value, Any]]) -> onnx.ModelProto:
        """The model, with only the nodes that `outputs` need. Each output is (value, its shape)."""
        nodes = [
            helper.make_node("Identity", [self._name(x)], [n]) for n, (x, _) in outputs.items()
        ]
        needed = {node.input[0] for node in nodes}
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                if node.op_type == _MISSING:
                    raise CapsjaxError(
                        f"The network uses JAX's {node.doc_string} in a way that capsjax cannot "
                        "translate to ONNX. An export to a .jaxexport file takes any network."
                    )
                nodes.append(node)
                needed.update(node.input)
        constants = [
            numpy_helper.from_array(x, n) for n, x in self._constants.items() if n in needed
        ]
        declared = [_declared(name, form) for name, (_, form) in outputs.items()]
        graph = helper.make_graph(nodes[::-1], "capsjax", [self._input], declared, constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="capsjax"
        )

    def _name(self, value: Value) -> str:
        """A constant is named by its content, so that an unrolled loop holds its weights once."""
        if isinstance(value, Tensor):
            return value.name
        array = _constant(value)
        content = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        self._constants[name := f"constant_{content.hexdigest()[:16]}"] = array
        return name


def _constant(value: np.ndarray | Sequence[int]) -> np.ndarray:
    array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
    return array.astype(_exported_type(array.dtype), copy=False)


def _exported_type(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(_exported_type(dtype))


def _declared(name: str, form: Any) -> onnx.ValueInfoProto:
    sizes = [str(x) if jax.export.is_symbolic_dim(x) else x for x in form.shape]
    return helper.make_tensor_value_info(name, _element_type(form.dtype), sizes)
