"""ONNX models for tests, from ONNX's text syntax, and ONNX Runtime as their witness."""

import os

import numpy as np
import onnx
import torch
from onnx import numpy_helper, parser

from ethosc.data.samples import SampleReader
from ethosc.importers import import_model

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def model_of(text, opset=17, **weights):
    """A weight that is given as a shape is drawn at random."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = parser.parse_model(f"<ir_version: 10, opset_import: {imports}> {text}")
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (random.normal(size=value) / np.prod(value[1:]) ** 0.5).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def saved(model, folder, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def small_cnn(shape="N, 3, H, W"):
    return model_of(
        f"""g (float[{shape}] image) => (float[N, 5] scores) {{
        ["/stem/Conv"] a = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (image, w1, b1)
        b = Relu(a)
        ["/block/Conv"] c = Conv <pads = [1, 1, 1, 1]> (b, w2)
        d = Sigmoid(c)
        e = Mul(c, d)
        f = Add(e, b)
        g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
        h = Concat <axis = 1> (g, g)
        i = GlobalAveragePool(h)
        j = Flatten(i)
        ["/head/Gemm"] scores = Gemm <transB = 1> (j, w3, b3)
        }}""",
        w1=(8, 3, 3, 3),
        b1=(8,),
        w2=(8, 8, 3, 3),
        w3=(5, 16),
        b3=(5,),
    )


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run_original(model, *arrays):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def imported(model, example=None, data=None, notes=None):
    notes = [] if notes is None else notes
    return import_model(model, example, SampleReader(data, notes), notes)


def check_import(model, *arrays, tolerance=1e-4):
    """Asserts that the imported graph gives ONNX Runtime's values, on noise by default."""
    source = imported(model, arrays or None)
    arrays = arrays or [noise(*x.shape, seed=i) for i, x in enumerate(source.signature.inputs)]
    results = source.model.run([torch.tensor(x) for x in arrays])
    for result, wanted in zip(results, run_original(model, *arrays), strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result.numpy(), wanted, tolerance, tolerance)
    return source
