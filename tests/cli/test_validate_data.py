"""`validate` reads its data as the compile did, whatever form that data has."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import ethosc


def figure(*arguments, **options):
    return ethosc.validate(*arguments, **options).errors[0].sqnr_db


@pytest.mark.parametrize("options", [{}, {"input_layout": "nhwc", "pixels": True}])
def test_a_module_takes_the_shapes_of_the_compiled_file(tmp_path, options):
    """Without its batch axis, a sample would be another softmax's input."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Softmax(1)).eval()
    pixels = torch.randint(256, (8, 8, 6, 3), dtype=torch.uint8)
    for index, picture in enumerate(pixels):
        Image.fromarray(picture.numpy()).save(tmp_path / f"{index}.png")
    stack = (pixels.permute(0, 3, 1, 2) / 255).contiguous()
    result = ethosc.compile(model, stack, **options)
    wanted = figure(model, result, stack)
    assert wanted > 30
    for compiled in result, result.pte, result.tflite:
        for data in list(stack), tmp_path:
            assert figure(model, compiled, data) == pytest.approx(wanted, abs=0.1)


def classifier():
    model = nn.Linear(3, 3, bias=False).requires_grad_(False)
    model.weight.copy_(torch.eye(3))
    return model, np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)


def test_a_table_is_normalised_as_it_was_for_the_compile(tmp_path):
    model, rows = classifier()
    pd.DataFrame(rows * 50 + 1000, columns=list("xyz")).to_csv(path := tmp_path / "a.csv")
    result = ethosc.compile(model, path, mean=1000, std=50)
    assert figure(model, result.pte, path) > 35
    assert any("mean and std" in x for x in ethosc.validate(model, result.pte, rows).notes)


def test_labels_may_be_a_column_or_one_hot():
    model, rows = classifier()
    result, classes = ethosc.compile(model, rows), rows.argmax(1)
    classes[:6] = (classes[:6] + 1) % 3
    for labels in classes[:, None], np.eye(3)[classes]:
        validation = ethosc.validate(model, result, (rows, labels))
        assert (validation.samples, validation.errors[0].reference_accuracy) == (24, 0.75)
