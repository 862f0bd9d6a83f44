"""Shapes, external data, and files that must be refused."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnx_models import check_import, imported, model_of, noise, saved, small_cnn
from PIL import Image
from torch.utils.data import DataLoader

import ethosc
from ethosc.errors import CompileError, InputError

TWO = """g (float[batch, length] a, float[batch, length] b) => (float[] y) { y = Add(a, b) }"""


def shapes_of(source):
    return [spec.shape for spec in source.signature.inputs]


@pytest.mark.parametrize(
    ("given", "batch"),
    [
        ({"example": noise(2, 3, 8, 12)}, 2),
        ({"example": (torch.zeros(1, 3, 8, 12),)}, 1),
        ({"example": {"image": (1, 3, 8, 12)}}, 1),
        ({"example": (1, 3, 8, 12), "data": noise(4, 3, 9, 9)}, 1),
        ({"data": noise(5, 3, 8, 12)}, 1),
        ({"data": noise(5, 1, 3, 8, 12)}, 1),
        ({"data": noise(5, 8, 12, 3)}, 1),
        ({"data": [noise(3, 8, 12)]}, 1),
        ({"data": [(noise(2, 3, 8, 12),)]}, 2),
        ({"data": DataLoader([(noise(3, 8, 12), 1)] * 4, batch_size=4)}, 1),
    ],
)
def test_open_dimensions_are_fixed(given, batch):
    notes = []
    assert shapes_of(imported(small_cnn(), notes=notes, **given)) == [(batch, 3, 8, 12)]
    assert any(f"image ({batch}, 3, 8, 12)" in note for note in notes)


def test_a_batch_is_one_and_names_are_shared():
    assert shapes_of(imported(small_cnn("N, 3, 8, 8"))) == [(1, 3, 8, 8)]
    assert shapes_of(imported(model_of(TWO), {"b": (2, 7)})) == [(2, 7), (2, 7)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, r"image \(N, 3, H, W\) has open dimensions.*--input-shape image=N,3,N,N"),
        ({"data": [Image.new("RGB", (8, 8))]}, "has open dimensions"),
        ({"data": noise(4, 5, 8, 8)}, r"\(4, 5, 8, 8\), which does not fit"),
        ({"example": (1, 4, 8, 8)}, "cannot have the shape"),
        ({"example": {"x": (1, 3, 8, 8)}}, "no input x; its inputs are image"),
        ({"example": (1, 3, 0, 8)}, "empty"),
        ({"example": (1, 3, 99999, 99999)}, "the limit is"),
        ({"example": (1, 3, 1, 1)}, "MaxPool in g cannot take inputs of shapes"),
    ],
)
def test_shapes_that_do_not_serve_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        imported(small_cnn(), **given)


def with_external_data(folder):
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return saved(small_cnn("1, 3, 8, 8"), folder, **options)


def test_external_data_is_read_from_the_models_folder(tmp_path):
    path = with_external_data(tmp_path)
    assert path.stat().st_size < (tmp_path / "weights.bin").stat().st_size
    check_import(path)


def test_external_data_that_is_missing_short_huge_or_elsewhere_is_refused(tmp_path):
    path, weights = with_external_data(tmp_path), tmp_path / "weights.bin"

    def altered(key, value):
        model = onnx.load(path, load_external_data=False)
        (entry,) = (x for x in model.graph.initializer[0].external_data if x.key == key)
        entry.value = value
        return model.SerializeToString()

    (inner := tmp_path / "inner").mkdir()
    (inner / "weights.bin").write_bytes(weights.read_bytes())
    for key, value, message in (
        ("location", "../weights.bin", "cannot read the external data"),
        ("location", "gone.bin", r"gone\.bin, which holds the weights of m\.onnx"),
        ("length", str(1 << 40), "larger than the limit"),
        ("offset", "many", "cannot read the external data"),
    ):
        (inner / "m.onnx").write_bytes(altered(key, value))
        with pytest.raises(InputError, match=message):
            imported(inner / "m.onnx")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(InputError, match="cannot read the external data"):
        imported(path)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ('["mine"] y = local.Magic(x)', CompileError, r"Magic in mine .* op local\.Magic is not"),
        ('["nms"] y = NonZero(x)', CompileError, "NonZero in nms .* depends on the data"),
        ("n = RandomNormal <shape = [4]> () y = Add(x, n)", CompileError, "random numbers"),
        ("y = Add(x, missing)", InputError, "Add in y reads missing, which nothing makes"),
        ("a = Add(x, y) y = Relu(a)", InputError, "depends on its own result"),
        ("y = Relu <colour = 1> (x)", InputError, "Relu in y .* 'colour'"),
        ("y = Mul(x, nan)", InputError, "Mul in y has constants that are NaN"),
        ("y = SequenceConstruct(x)", CompileError, "output y is not a tensor"),
        ("z = ConstantOfShape(huge) y = Add(x, z)", InputError, "ConstantOfShape in z makes"),
        ("y = Tile(x, huge)", InputError, "Tile in y makes"),
        ("s = Cast <to = 7> (x) y = Reshape(x, s)", CompileError, "from the values of x"),
    ],
)
def test_a_graph_that_cannot_be_imported_is_refused_with_its_node(body, error, message):
    text = f"g (float[2, 20] x) => (float[] y) {{ {body} }}"
    model = model_of(text, huge=np.int64([1 << 20, 1 << 20]), nan=np.float32([np.nan] * 20))
    with pytest.raises(error, match=message):
        imported(model)


def test_functions_that_multiply_are_refused_before_they_are_inlined():
    functions = "".join(
        f"""<domain: "local", opset_import: ["": 17, "local": 1]>
        F{i} (v) => (w) {{ u = local.F{i + 1}(v) w = local.F{i + 1}(u) }}"""
        for i in range(40)
    )
    with pytest.raises(InputError, match="ops; the limit is"):
        imported(model_of("g (float[4] x) => (float[] y) { y = local.F0(x) }" + functions))


def test_files_that_are_no_model(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(InputError, match="No such file"):
        imported(path)
    whole = small_cnn().SerializeToString()
    for data in b"", b"version https://git-lfs.github.com/spec/v1\n", whole[: len(whole) // 2]:
        path.write_bytes(data)
        with pytest.raises(InputError, match="is not an ONNX model, or is damaged"):
            imported(path)
    with path.open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(InputError, match="larger than the limit"):
        imported(path)
    with pytest.raises(InputError, match="opset 99"):
        imported(model_of(TWO, 99))


def test_damage_anywhere_is_refused_or_read_as_onnx_runtime_reads_it(tmp_path):
    whole, path = small_cnn("1, 3, 8, 8").SerializeToString(), tmp_path / "model.onnx"
    r, refused = random.Random(0), 0
    structure = [*range(700), *range(len(whole) - 200, len(whole))]
    for _ in range(200):
        data = bytearray(whole)
        data[r.choice(structure)] = r.choice([0, 1, 2, 7, 127, 255, r.randrange(256)])
        path.write_bytes(data)
        try:
            source = imported(path)
        except ethosc.Error:
            refused += 1
        else:
            source.verify([source.example_or_noise()])
    assert 100 < refused < 200
