"""`ethosc run` and `ethosc inspect`, and the arrays that `simulate` accepts."""

import contextlib

import numpy as np
import pytest
import typer
from sample_files import logical, sample, sample_pte
from tosa_graphs import U85_128
from typer.testing import CliRunner

from ethosc.cli.inspect import inspect
from ethosc.cli.run import run
from ethosc.errors import InputError
from ethosc.runtime import simulate

IMAGE, BIAS = np.linspace(-2, 2, 72, dtype=np.float32).reshape(1, 3, 6, 4), np.zeros(5)


@pytest.fixture(autouse=True)
def folder(tmp_path):
    (tmp_path / "m.tflite").write_bytes(sample().tflite)
    with contextlib.chdir(tmp_path):
        yield tmp_path


def invoke(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, color=True)
    assert result.exit_code == 0, result.output
    return result.output


def test_run_writes_named_outputs():
    model = sample()
    for name, array in zip("ab", logical(model.inputs, model.metadata.inputs), strict=True):
        np.save(f"{name}.npy", array)
    text = invoke(run, "m.tflite", "--input", "a.npy", "--input", "b.npy", "-o", "y.npz")
    assert "int8[1, 5, 3, 2]" in text
    features, sums = logical(model.outputs, model.metadata.outputs)
    with np.load("y.npz") as saved:
        np.testing.assert_equal(dict(saved), {"features": features, "sums": sums})


def test_an_npz_binds_by_name_or_else_by_position():
    np.savez("named.npz", **{sample().metadata.inputs[1].name: BIAS, "image": IMAGE})
    np.savez("ordered.npz", IMAGE, BIAS)
    assert invoke(run, "m.tflite", "-i", "named.npz") == invoke(
        run, "m.tflite", "-i", "ordered.npz"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.pte"], "cannot read absent.pte"),
        (["good.npz"], "good.npz: this is neither a .pte nor a .tflite"),
        (["short.tflite"], "short.tflite: .* damaged or cut short"),
        (["m.tflite"], "with --input: 'image'"),
        (["m.tflite", "-i", "m.tflite"], "not a .npy or .npz"),
        (["m.tflite", "-i", "pickle.npy"], "pickle.npy holds pickled"),
        (["m.tflite", "-i", "misnamed.npz"], "the model's inputs are"),
        (["m.tflite", "-i", "good.npz", "-o", "y.npy"], "must end in .npz"),
    ],
)
def test_bad_files(folder, arguments, message):
    (folder / "short.tflite").write_bytes(sample().tflite[:900])
    np.save("pickle.npy", np.array([{}]))
    np.savez("good.npz", IMAGE, BIAS)
    np.savez("misnamed.npz", image=IMAGE, other=BIAS)
    with pytest.raises(InputError, match=message):
        invoke(run, *arguments)


@pytest.mark.parametrize("image", [IMAGE[0], IMAGE.astype(">f8"), np.asfortranarray(IMAGE)])
def test_forms_of_the_same_input(image):
    np.testing.assert_equal(
        simulate("m.tflite", [image, BIAS]), simulate("m.tflite", [IMAGE, BIAS])
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (IMAGE, "as a list"),
        ([IMAGE], "but 1 were given"),
        ([IMAGE.transpose(0, 2, 3, 1), BIAS], "own axis order"),
        ([IMAGE * np.nan, BIAS], "'image' holds NaN"),
        ([IMAGE.astype(np.int64), BIAS], "quantized ones as int8"),
        ([IMAGE.astype(str), BIAS], "not real numbers"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(InputError, match=message):
        simulate("m.tflite", inputs)


def test_inspect(folder):
    (folder / "m.pte").write_bytes(sample_pte())
    for name, dtype in (("m.tflite", "int8"), ("m.pte", "float32")):
        text = " ".join(invoke(inspect, name, "--commands").split())
        assert f"image {dtype}[1, 3, 6, 4] channels_last, stored as [1, 6, 4, 3]" in text
        assert "int8 with scale 0.02, zero point -3" in text
        assert f"scratch {sample().payload.scratch_size:,} bytes" in text
        assert "max_pool 2x2 stride=2x2" in text


def test_inspect_describes_a_u85_file(folder):
    (folder / "u85.tflite").write_bytes(sample(U85_128).tflite)
    assert "ethos-u85-128" in invoke(inspect, "u85.tflite")


def test_names_stay_plain_text():
    text = invoke(inspect, "m.tflite")
    assert r'</script><b>"*/[red]\x1b[2J??/\n' in text
    assert "\x1b" not in text
