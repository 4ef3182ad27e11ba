"""Building an ONNX graph from expressions on symbolic tensors, in NumPy's notation."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

type Operand = Tensor | ArrayLike
type Index = int | Tensor
type Axes = int | Sequence[int] | None

#: ONNX clips the end of a slice to the length of its axis.
_MAX_SLICE_END = np.iinfo(np.int64).max


class Graph:
    """The nodes and constants of an ONNX graph under construction."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: dict[tuple[Any, ...], TensorProto] = {}
        self._counter = itertools.count()

    def add_node(
        self,
        operator: str,
        inputs: Sequence[Tensor],
        dtypes: Sequence[DTypeLike],
        **attributes: Any,
    ) -> list[Tensor]:
        """Append a node, and return its outputs: one for each of ``dtypes``."""
        outputs = [self._create_tensor(dtype) for dtype in dtypes]
        input_names = [tensor.name for tensor in inputs]
        output_names = [tensor.name for tensor in outputs]
        self._nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return outputs

    def convert_to_tensor(self, value: Operand, dtype: DTypeLike | None = None) -> Tensor:
        """Return a tensor as it is, and any other ``value`` as a constant of ``dtype``."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"c{next(self._counter)}")
        return Tensor(self, self._constants[key].name, array.dtype)

    def build_vector(self, values: Sequence[Index]) -> Tensor:
        """Return integers and scalar int64 tensors as one int64 vector."""
        if not any(isinstance(value, Tensor) for value in values):
            return self.convert_to_tensor(values, np.int64)
        parts = [self.convert_to_tensor(value, np.int64)[None] for value in values]
        return parts[0].apply("Concat", *parts[1:], axis=0)

    def map_slices(
        self, function: Callable[..., Sequence[Tensor]], *operands: Operand
    ) -> list[Tensor]:
        """Loop ``function`` over the first axis of ``operands``, and stack each of its results."""
        tensors = [self.convert_to_tensor(operand) for operand in operands]

        def run_iteration(index: Tensor, condition: Tensor) -> list[Tensor]:
            return [condition, *function(*(tensor[index] for tensor in tensors))]

        # Unlike Scan, Loop needs no output shapes, which old runtimes cannot infer.
        body, (_, *dtypes) = self._build_subgraph(run_iteration, [np.int64, bool])
        inputs = [tensors[0].get_length(), self.convert_to_tensor(True)]
        return self.add_node("Loop", inputs, dtypes, body=body)

    def select_branch(
        self, condition: Tensor, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
    ) -> Tensor:
        """Evaluate one of two functions, whose results may differ in shape."""
        then_branch, dtypes = self._build_subgraph(lambda: [if_true()], [])
        else_branch, _ = self._build_subgraph(lambda: [if_false()], [])
        branches = {"then_branch": then_branch, "else_branch": else_branch}
        return self.add_node("If", [condition], dtypes, **branches)[0]

    def build_proto(
        self, name: str, input_info: ValueInfoProto, output_info: ValueInfoProto, result: Tensor
    ) -> GraphProto:
        """Return the finished graph, whose output is ``result``."""
        nodes = [*self._nodes, helper.make_node("Identity", [result.name], [output_info.name])]
        return helper.make_graph(
            nodes, name, [input_info], [output_info], [*self._constants.values()]
        )

    def _create_tensor(self, dtype: DTypeLike) -> Tensor:
        return Tensor(self, f"t{next(self._counter)}", np.dtype(dtype))

    def _build_subgraph(
        self, function: Callable[..., Sequence[Tensor]], dtypes: Sequence[DTypeLike]
    ) -> tuple[GraphProto, list[np.dtype]]:
        """Trace ``function`` on scalars of ``dtypes``; return its graph and output dtypes."""
        outer_nodes = self._nodes
        self._nodes = []
        inputs = [self._create_tensor(dtype) for dtype in dtypes]
        # A subgraph's outputs must be results of its own nodes.
        outputs = [tensor.apply("Identity") for tensor in function(*inputs)]
        subgraph = helper.make_graph(
            self._nodes,
            f"g{next(self._counter)}",
            [tensor.build_value_info(()) for tensor in inputs],
            [tensor.build_value_info() for tensor in outputs],
        )
        self._nodes = outer_nodes
        return subgraph, [tensor.dtype for tensor in outputs]


def _define_operator(
    operator: str, dtype: DTypeLike | None = None, is_reflected: bool = False
) -> Callable[[Tensor, Operand], Tensor]:
    """Return the method for a binary operator, whose constants take the tensor's dtype."""

    def apply_operator(self: Tensor, other: Operand) -> Tensor:
        tensor = self.graph.convert_to_tensor(other, self.dtype)
        left, right = (tensor, self) if is_reflected else (self, tensor)
        return left.apply(operator, right, dtype=dtype)

    return apply_operator


class Tensor:
    """A value in a `Graph`. Unlike in NumPy, dtypes are never promoted, and ``//`` truncates."""

    __array_ufunc__ = None  # Makes ``ndarray + tensor`` call ``__radd__``.

    def __init__(self, graph: Graph, name: str, dtype: np.dtype) -> None:
        self.graph = graph
        self.name = name
        self.dtype = dtype

    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__ = _define_operator("Sub")
    __rsub__ = _define_operator("Sub", is_reflected=True)
    __truediv__ = __floordiv__ = _define_operator("Div")
    __rtruediv__ = _define_operator("Div", is_reflected=True)
    __mod__ = _define_operator("Mod")
    __and__ = _define_operator("And")
    __or__ = _define_operator("Or")
    __lt__ = _define_operator("Less", bool)
    __le__ = _define_operator("LessOrEqual", bool)
    __gt__ = _define_operator("Greater", bool)
    __ge__ = _define_operator("GreaterOrEqual", bool)

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def __bool__(self) -> bool:
        raise TypeError("A symbolic tensor has no truth value; use where or Graph.select_branch.")

    def __getitem__(self, key: Index | slice | tuple[Index | slice | None, ...] | None) -> Tensor:
        """Index the leading axes. A tensor of indices must be the last item, or a scalar."""
        result = self
        axis = 0
        for item in key if isinstance(key, tuple) else (key,):
            if item is None:
                result = result.apply("Unsqueeze", self.graph.build_vector([axis]))
            elif not isinstance(item, slice):
                result = result.take(item, axis)
                continue
            elif item.start is not None or item.stop is not None:
                start = 0 if item.start is None else item.start
                stop = _MAX_SLICE_END if item.stop is None else item.stop
                result = result.crop(start, stop, axis)
            axis += 1
        return result

    def apply(
        self, operator: str, *operands: Operand, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Apply an ONNX operator. Constants take this dtype, as the result does by default."""
        inputs = [self.graph.convert_to_tensor(operand, self.dtype) for operand in operands]
        dtypes = [self.dtype if dtype is None else dtype]
        return self.graph.add_node(operator, [self, *inputs], dtypes, **attributes)[0]

    def build_value_info(self, shape: Sequence[int | str] | None = None) -> ValueInfoProto:
        """Return the declaration of this tensor as a graph's input or output."""
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element_type, shape)

    def get_length(self, axis: int = 0) -> Tensor:
        """Return the length of ``axis`` as a scalar."""
        return self.apply("Shape", dtype=np.int64)[axis]

    def crop(self, start: Index, stop: Index, axis: int) -> Tensor:
        """Return the slice ``start:stop`` of ``axis``."""
        return self.apply("Slice", *(self.graph.build_vector([i]) for i in (start, stop, axis)))

    def take(self, indices: Operand, axis: int) -> Tensor:
        return self.apply("Gather", self.graph.convert_to_tensor(indices, np.int64), axis=axis)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: Index) -> Tensor:
        return self.apply("Reshape", self.graph.build_vector(shape))

    def transpose(self, *axes: int) -> Tensor:
        return self.apply("Transpose", perm=axes)

    def clip(self, low: Operand, high: Operand) -> Tensor:
        return self.apply("Max", low).apply("Min", high)

    def cumsum(self) -> Tensor:
        return self.apply("CumSum", self.graph.convert_to_tensor(0, np.int64))

    def sum(self, axis: Axes = None) -> Tensor:
        """Return the sum along ``axis``; of booleans, the int64 count."""
        values = self.astype(np.int64) if self.dtype == bool else self
        axes = [] if axis is None else [self.graph.build_vector(np.atleast_1d(axis).tolist())]
        return values.apply("ReduceSum", *axes, keepdims=0)

    def mean(self, axis: Axes = None) -> Tensor:
        return self._reduce("ReduceMean", axis)

    def min(self, axis: Axes = None) -> Tensor:
        return self._reduce("ReduceMin", axis)

    def max(self, axis: Axes = None) -> Tensor:
        return self._reduce("ReduceMax", axis)

    def argmax(self, axis: int = 0) -> Tensor:
        return self.apply("ArgMax", dtype=np.int64, axis=axis, keepdims=0)

    def _reduce(self, operator: str, axis: Axes) -> Tensor:
        axes = None if axis is None else np.atleast_1d(axis).tolist()
        return self.apply(operator, axes=axes, keepdims=0)
