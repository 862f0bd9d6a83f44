"""One-operator TFLite models, and TFLite's reference kernels as their evaluator."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def tensor(name, shape, dtype, scale, zero_point=0):
    result = schema.TensorT()
    result.name, result.shape = name, list(shape)
    result.type = getattr(schema.TensorType, dtype.upper())
    result.quantization = schema.QuantizationParametersT()
    result.quantization.scale, result.quantization.zeroPoint = [scale], [zero_point]
    return result


def single_operator(name, inputs, output, options=None, **fields) -> bytes:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operator, graph, model = schema.OperatorT(), schema.SubGraphT(), schema.ModelT()
    operator.inputs = graph.inputs = list(range(len(inputs)))
    operator.outputs = graph.outputs = [len(inputs)]
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = getattr(schema, f"{options}T")()
        vars(operator.builtinOptions).update(fields)
    graph.tensors, graph.operators = [*inputs, output], [operator]
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT()]
    return pack(model)


def pack(model) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data: bytes):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def run_reference(model: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    interpreter = Interpreter(
        model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def structure(data: bytes) -> dict:
    """All that TFLite Micro's allocator and Ethos-U kernel read, as LiteRT's schema decodes it."""
    model = unpack(data)
    (code,), (graph,) = model.operatorCodes, model.subgraphs
    (operator,) = graph.operators

    def content(buffer):
        array = model.buffers[buffer].data
        return b"" if array is None else bytes(array)

    (entry,) = (each for each in model.metadata if each.name == b"OfflineMemoryAllocation")
    plan = np.frombuffer(content(entry.buffer), "<i4").tolist()

    def tensors(indices):
        chosen = ((graph.tensors[index], plan[3 + index]) for index in indices)
        return [(t.type, int(np.prod(t.shape)), content(t.buffer), at) for t, at in chosen]

    return {
        "version": model.version,
        "code": vars(code),
        "options": (bytes(operator.customOptions), operator.customOptionsFormat),
        "plan": (plan[:3], len(plan), len(graph.tensors)),
        "buffers": tensors(operator.inputs[:4]),
        # The memory plan places the data, so its order among the operands does not matter.
        "operands": (sorted(tensors(operator.inputs[4:])), sorted(tensors(operator.outputs))),
        "graph": (tensors(graph.inputs), tensors(graph.outputs)),
    }
