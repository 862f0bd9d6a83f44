"""Builds .tflite models of several operators, with LiteRT's schema and none of ethosc's code."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_models import pack, unpack

SCALE, WEIGHT_SCALE = 0.05, 0.004
_TABLES = {name.lower(): name for name in vars(schema.BuiltinOptions)}


class Net:
    """Tensors go by their indices. Activations have the net's type, unless one is given."""

    def __init__(self, dtype="int8"):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.operatorCodes, self.model.subgraphs = [], []
        self.graph = self.subgraph()

    def subgraph(self):
        graph = schema.SubGraphT()
        graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], [], []
        self.model.subgraphs.append(graph)
        return graph

    def tensor(self, shape=(), dtype=None, scale=SCALE, zero_point=3, name=None):
        """`scale` and `zero_point` are int8's. Other types get those for the same range."""
        tensor, dtype = schema.TensorT(), dtype or self.dtype
        tensor.name = name or f"tensor{len(self.graph.tensors)}"
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        if scale is not None and dtype in ("int8", "uint8", "int16"):
            wide = dtype == "int16"
            self._quantize(
                tensor, scale / 256**wide, 0 if wide else zero_point + 128 * (dtype == "uint8")
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape, **how):
        self.graph.inputs.append(self.tensor(shape, **how))
        return self.graph.inputs[-1]

    def variable(self, *shape, **how):
        index = self.tensor(shape, **how)
        self.graph.tensors[index].isVariable = True
        return index

    def constant(self, values, dtype="int32", scale=None, zero_point=0, axis=0):
        array = np.asarray(values, dtype)
        index = self.tensor(array.shape, dtype, None)
        tensor = self.graph.tensors[index]
        if scale is not None:
            self._quantize(tensor, scale, zero_point, axis)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(array.tobytes(), np.uint8)
        tensor.buffer = len(self.model.buffers) - 1
        return index

    def weights(self, *shape, axis=None):
        """With a scale for each index along `axis`, if one is given and the type allows."""
        levels = self.random.integers(-100, 100, shape)
        if self.dtype == "float32":
            return self.constant(levels * WEIGHT_SCALE, "float32")
        if self.dtype == "uint8":
            return self.constant(levels + 120, "uint8", WEIGHT_SCALE, 120)
        scales = WEIGHT_SCALE * (1 if axis is None else self.random.uniform(0.3, 1, shape[axis]))
        return self.constant(levels, "int8", scales, axis=axis or 0)

    def bias(self, x, weights, count):
        real = self.random.normal(0, 0.3, count)
        if self.dtype == "float32":
            return self.constant(real, "float32")
        step = np.prod(np.broadcast_arrays(*(self.scale(i) for i in (x, weights))), 0)
        return self.constant(real / step, "int64" if self.dtype == "int16" else "int32", step)

    def scale(self, index):
        return np.array(self.graph.tensors[index].quantization.scale)

    def op(self, name, /, *inputs, count=1, table=None, options=None, **how):
        """Lists among the inputs become int32 constants. LiteRT works out the results' shapes."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        operator.inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        operator.outputs = [self.tensor(**how) for _ in range(count)]
        if table := _TABLES.get(f"{(table or name).replace('_', '').lower()}options"):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            operator.builtinOptions = getattr(schema, f"{table}T")()
            assert vars(operator.builtinOptions).keys() >= (options or {}).keys()
            vars(operator.builtinOptions).update(options or {})
        self.graph.operators.append(operator)
        return operator.outputs[0] if count == 1 else operator.outputs

    def conv(self, x, inputs, outputs, kernel=3, stride=1, **options):
        weights = self.weights(outputs, kernel, kernel, inputs, axis=0)
        options = {"strideH": stride, "strideW": stride, **options}
        return self.op("CONV_2D", x, weights, self.bias(x, weights, outputs), options=options)

    def dense(self, x, inputs, outputs, **how):
        weights = self.weights(outputs, inputs)
        return self.op("FULLY_CONNECTED", x, weights, self.bias(x, weights, outputs), **how)

    def finish(self, *outputs, infer=True):
        self.graph.outputs = list(outputs)
        if infer:
            for details in Reference(pack(self.model)).interpreter.get_tensor_details():
                if details["index"] < len(self.graph.tensors):
                    self.graph.tensors[details["index"]].shape = details["shape"].tolist()
        return pack(self.model)

    def _quantize(self, tensor, scale, zero_point, axis=0):
        tensor.quantization = quantization = schema.QuantizationParametersT()
        quantization.scale = np.ravel(scale).tolist()
        quantization.zeroPoint = [zero_point] * len(quantization.scale)
        quantization.quantizedDimension = axis


class Reference:
    """LiteRT's reference kernels. State carries over from call to call."""

    def __init__(self, content):
        self.interpreter = Interpreter(
            model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
        )
        self.interpreter.allocate_tensors()

    def noise(self, seed):
        random, inputs = np.random.default_rng(seed), []
        for details in self.interpreter.get_input_details():
            values, dtype = random.normal(0, 1.5, details["shape"]), details["dtype"]
            scale, zero_point = details["quantization"]
            if scale:
                limits = np.iinfo(dtype)
                values = np.rint(values / scale + zero_point).clip(limits.min, limits.max)
            inputs.append(values.astype(dtype))
        return inputs

    def run(self, inputs):
        interpreter = self.interpreter
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def ports(content):
    """All that firmware knows of the inputs and the outputs."""
    graph = unpack(content).subgraphs[0]

    def described(tensor):
        given = tensor.quantization
        has_scale = given is not None and given.scale is not None
        levels = (float(given.scale[0]), int(given.zeroPoint[0])) if has_scale else None
        return tensor.name, tensor.type, list(tensor.shape), levels

    return [[described(graph.tensors[i]) for i in side] for side in (graph.inputs, graph.outputs)]


def operators(content):
    model = unpack(content)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    codes = (model.operatorCodes[each.opcodeIndex] for each in model.subgraphs[0].operators)
    return [x.customCode.decode() if x.customCode else names[x.builtinCode] for x in codes]


def excited(dtype="int8"):
    """A convolution, a squeeze-and-excite gate and a classifier."""
    net = Net(dtype)
    x = net.conv(net.input(1, 10, 10, 3, name="image"), 3, 8, stride=2, fusedActivationFunction=1)
    mean = net.op("MEAN", x, [1, 2], table="reducer")
    gate = net.op(
        "LOGISTIC",
        net.dense(mean, 8, 8),
        scale=1 / 128 if dtype == "int16" else 1 / 256,
        zero_point=-128,
    )
    x = net.op("MUL", x, gate)
    return net.finish(net.dense(x, 200, 5, name="scores", scale=0.1), x)
