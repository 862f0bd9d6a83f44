"""Sound files and tables give the samples that the same values give as arrays."""

import json
import tracemalloc
import wave

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner
from witness import sqnr

import ethosc
from ethosc.cli.app import app
from ethosc.data.samples import SampleReader
from ethosc.errors import InputError
from ethosc.graph.signature import TensorSpec

PCM = np.random.default_rng(0).integers(-30_000, 30_000, (25, 2))
READINGS = [[0.5, -1.25, 1234.5], [2.0, 0.125, -3.0], [7.0, 8.5, 9.0], [1.0, 2.0, 3.5]]
CLEAN = "x,y,z\n0.5,-1.25,1234.5\n2,0.125,-3\n7,8.5,9\n1,2,3.5\n"
HEADER, BODY = CLEAN.split("\n", 1)


def read(source, *shapes, dtype=torch.float32, notes=None, **options):
    """The first input's samples in one array, and the labels."""
    specs = [TensorSpec(name, shape, dtype) for name, shape in zip("ab", shapes, strict=False)]
    samples = list(SampleReader(source, [] if notes is None else notes, **options).read(specs))
    labels = [] if samples[0].label is None else torch.cat([x.label for x in samples]).tolist()
    return torch.cat([x.inputs[0] for x in samples]).numpy(), labels


def write_wav(path, pcm, width=2, rate=16_000):
    """By the standard library, which is not what reads it."""
    path.parent.mkdir(exist_ok=True)
    levels = (pcm.astype("<i4") << 16).view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((pcm.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes((levels ^ (128 if width == 1 else 0)).tobytes())
    return path


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_sound_is_cut_into_consecutive_frames(tmp_path, width):
    path, notes = write_wav(tmp_path / "a.WAV", PCM[:, :1], width), []
    frames, _ = read(path, (1, 8), notes=notes)
    wanted = PCM[:24, 0].reshape(3, 8) / 32768
    np.testing.assert_allclose(frames, wanted, atol=1 / 128 if width == 1 else 0)
    assert "16,000 Hz" in notes[0]
    assert "did not fill a frame" in notes[1]


def test_channels_go_where_the_input_has_them_or_are_mixed(tmp_path):
    path, frames = write_wav(tmp_path / "a.wav", PCM), PCM[:24].reshape(3, 8, 2)
    np.testing.assert_array_equal(read(path, (1, 8, 2), dtype=torch.int16)[0], frames)
    np.testing.assert_array_equal(read(path, (1, 2, 8))[0], frames.swapaxes(1, 2) / 32768)
    np.testing.assert_array_equal(read(path, (1, 1, 8))[0][:, 0], frames.mean(2) / 32768)
    with pytest.raises(InputError, match="MFCCs"):
        read(path, (1, 5, 4))


def test_a_folder_or_a_list_is_read_in_order_with_labels_for_each_file(tmp_path):
    folder = tmp_path / "clips"
    paths = [write_wav(folder / "2.wav", PCM[:16, :1]), write_wav(folder / "10.wav", PCM[:5, 1:])]
    (folder / "about.csv").write_text("file;label\nclips\\10.wav;7\n2;3\n")
    wanted = np.concatenate([PCM[:16, 0], PCM[:5, 1], [0] * 3]).reshape(3, 8) / 32768
    for source, labels in (folder, folder / "about.csv"), (iter(paths), [3, 7]), (paths, [3, 3, 7]):
        frames, found = read(source, (1, 8), labels=labels)
        np.testing.assert_array_equal(frames, wanted)
        assert found == [3, 3, 7]


def test_bad_sound_is_refused_by_name(tmp_path):
    write_wav(tmp_path / "a.wav", PCM)
    write_wav(tmp_path / "b.wav", PCM, rate=8000)
    with pytest.raises(InputError, match=r"16,000 Hz and .*b\.wav at 8,000"):
        read(tmp_path, (1, 8))
    with pytest.raises(InputError, match="--state"):
        read(tmp_path, (1, 8), (1, 4))
    with pytest.raises(InputError, match="holds no sound"):
        read(write_wav(tmp_path / "c.wav", PCM[:0]), (1, 8))
    (tmp_path / "d.wav").write_bytes(b"RIFF" + bytes(40))
    with pytest.raises(InputError, match=r"d\.wav is damaged"):
        read(tmp_path / "d.wav", (1, 8))


def with_column(heading, cell):
    return f"{heading},{HEADER}\n" + "".join(f"{cell},{line}\n" for line in BODY.splitlines())


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "no header": BODY,
    "Windows": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "old Mac": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "code page": f"{HEADER}\n°C,µT,m/s²\n{BODY}".encode("cp1252"),
    "decimal commas": "sep=;\n" + EUROPEAN.replace("1234", "1.234"),
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-", "\N{MINUS SIGN}"),
    "spaces": "# x y z\n" + BODY.replace(",", "   "),
    "title and total": f"Run 3 of 2024,,\n\n{CLEAN},,\nExported by Logger 2.1\n",
    "empty rows and columns": CLEAN.replace("\n", ",,\n\n"),
    "repeated header": CLEAN.replace("7,", f"{HEADER}\n7,"),
    "times": with_column("Time (s)", "0.01"),
    "dates and a total": with_column("when", "2024-01-05 10:00") + "Total,1,2,3\n",
    "pandas": pd.DataFrame(READINGS).to_csv(),
    "pandas, appended twice": "".join(
        pd.DataFrame(rows).to_csv(index=False) for rows in (READINGS[:2], READINGS[2:])
    ),
    "pandas with statistics below": pd.concat(
        [pd.DataFrame(READINGS), pd.DataFrame(READINGS).describe()]
    ).to_csv(),
    "percentages": with_column("load", "25%"),
    "frame times": pd.DataFrame(READINGS, columns=list("xyz")).to_csv(index_label="Frame (ms)"),
    "a counter": pd.DataFrame(READINGS, columns=list("xyz")).to_csv(index_label="sample_idx"),
    "rows that end in semicolons": BODY.replace("\n", ";\n"),
    "pandas without an index": pd.DataFrame(READINGS).to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_what_the_clean_one_gives(tmp_path, form):
    text = SAVED[form]
    (path := tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert read(path, (1, 3))[0].tolist() == READINGS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.125", ""), "line 3, y: the value is missing"),
        (CLEAN.replace("0.5,", "n/a,"), "line 2, x: 'n/a' is not a finite number"),
        (CLEAN.replace("1234.5", ""), "line 2, z: the value is missing"),
        (CLEAN.replace("7,", "#N/A,"), "line 4, x: '#N/A'"),
        (CLEAN.replace("8.5", "NaN"), "line 4, y: 'NaN'"),
        (CLEAN.replace("8.5", "8,5"), "line 4, has 4 values.*commas are decimal"),
        ("x;y;z\n1,234;2;3\n", "line 2, x: 1,234 could be 1.234 or 1234"),
        (with_column("w", "1"), r"4 columns of readings \(w, x, y, z\)"),
        (HEADER, "no row with numbers"),
        ("PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(path, (1, 3))


def test_rows_become_windows_with_their_last_label():
    table = pd.DataFrame(READINGS, columns=list("xyz")).assign(label=[0, 1, 1, 2])
    windows = np.reshape(READINGS, (2, 2, 3))
    for shape, wanted in ((1, 2, 3), windows), ((1, 3, 2), windows.swapaxes(1, 2)):
        found, labels = read(table, shape)
        assert (found.tolist(), labels) == (wanted.tolist(), [1, 2])
    with pytest.raises(InputError, match="either could be time"):
        read(table, (1, 3, 3))


def test_columns_go_to_several_inputs_by_name():
    table = pd.DataFrame(READINGS, columns=["a_0", "B", "a_1"])
    assert read(table, (1, 2), (1, 1))[0].tolist() == [row[::2] for row in READINGS]


@pytest.mark.parametrize(
    "text", ["3\n1\n2\n0\n", "3, 1, 2, 0", "Labels\r\n\r\n3.0\r\n1.0\r\n2.0\r\n0.0",
             "id;class\n0;3\n1;1\n2;2\n3;0", pd.Series([3, 1, 2, 0]).to_csv()],
)  # fmt: skip
def test_labels_come_from_text(tmp_path, text):
    (path := tmp_path / "labels.txt").write_text(text)
    assert read(np.zeros((4, 3)), (1, 3), labels=path)[1] == [3, 1, 2, 0]


def test_labels_that_are_names_are_refused(tmp_path):
    (path := tmp_path / "labels.csv").write_text("cat\ndog\n")
    with pytest.raises(InputError, match="class numbers"):
        read(np.zeros((2, 3)), (1, 3), labels=path)


class Envelope(nn.Module):
    def forward(self, x, level):
        return 0.8 * level + x.abs().mean(1, keepdim=True)


def test_a_streaming_model_is_calibrated_and_validated_on_a_recording(tmp_path):
    ramp = np.sin(np.arange(4000) / 3) * np.linspace(0, 30_000, 4000)
    path = write_wav(tmp_path / "a.wav", ramp.astype(int)[:, None])
    example = torch.zeros(1, 40), torch.zeros(1, 1)
    result = ethosc.compile(Envelope(), path, example_inputs=example, state={"level": 0})
    loaded, wanted, actual = (
        ethosc.runtime.LoadedModel(result.pte),
        [example[1]],
        [np.zeros((1, 1))],
    )
    for x in torch.tensor(ramp.astype(int) / 32768).float().reshape(-1, 1, 40):
        wanted.append(Envelope()(x, wanted[-1]))
        actual += loaded.run([x.numpy(), actual[-1]])
    by_hand = sqnr(torch.stack(wanted), np.stack(actual))
    assert by_hand > 30
    streamed = ethosc.validate(Envelope(), result, path, example_inputs=example, stream=True)
    assert streamed.errors[0].sqnr_db == pytest.approx(by_hand, abs=0.1)


def test_the_command_line_takes_a_table_with_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(20, 3))
    table = pd.DataFrame(rows, columns=list("xyz")).assign(label=rows.argmax(1))
    table.to_csv("a.csv", sep=";", decimal=",")
    (tmp_path / "m.py").write_text("import torch\nnet = torch.nn.Tanh()\n")
    for command in (
        "compile m.py:net --calibration a.csv -o a.pte",
        "validate m.py:net a.pte --data a.csv",
    ):
        result = CliRunner().invoke(app, f"{command} --json", catch_exceptions=False)
        assert result.exit_code == 0, result.output
    (error,) = json.loads(result.stdout)["errors"]
    assert (error["reference_accuracy"], error["sqnr_db"] > 35) == (1, True)


PRINTED = {
    "lists": "".join(f"{row}\n" for row in READINGS),
    "tuples": "".join(f"{tuple(row)},\n" for row in READINGS),
    "an array": np.array2string(np.array(READINGS), suppress_small=True),
    "numbered headings": "1,2,3\n" + BODY,
    "frequencies as headings": "125,250,1000\n" + BODY,
    "rising times": "".join(
        f"{t},{x}\n" for t, x in zip(["uptime_ms", 0, 16, 32, 48], CLEAN.split(), strict=True)
    ),
}


@pytest.mark.parametrize("form", PRINTED)
def test_a_printed_or_logged_table_gives_what_the_clean_one_gives(tmp_path, form):
    (path := tmp_path / "a.csv").write_text(PRINTED[form])
    assert read(path, (1, 3))[0].tolist() == READINGS


def test_a_time_is_never_a_channel_and_a_temperature_is(tmp_path):
    (path := tmp_path / "a.csv").write_text(with_column("timestamp", "16"))
    with pytest.raises(InputError, match="3 columns of readings"):
        read(path, (1, 4))
    path.write_text(CLEAN.replace("x", "T"))
    assert read(path, (1, 3))[0].tolist() == READINGS


def test_numbers_with_text_around_them_are_not_dropped(tmp_path):
    (path := tmp_path / "a.csv").write_text("x=0.5,1,2\nx=1.5,3,4\n")
    with pytest.raises(InputError, match="text around its numbers"):
        read(path, (1, 2))


@pytest.mark.parametrize(
    ("last", "count"), [("average,2.5,9", 4), ("average,2.0,4.0", 3), ("Total,6,12", 3)]
)
def test_a_last_row_named_average_is_a_total_only_if_its_figures_are(tmp_path, last, count):
    (path := tmp_path / "a.csv").write_text(f"grade,a,b\ngood,1,3\npoor,2,4\ngood,3,5\n{last}\n")
    assert len(read(path, (1, 2))[0]) == count


@pytest.mark.parametrize(
    ("names", "table"),
    [
        ("b a c", "image_id,label\nb,0\na,1\nc,2"),
        ("b a c", "id,label\nB.WAV,0\nA.WAV,1\nC.WAV,2\nunused,9"),
        ("b a c", "b,0\na,1\nc,2"),
        ("b a c", ",clip,label\n0,/data/val/b.wav,0\n1,C:\\val\\a.wav,1\n2,c,2"),
        ("0030 0010 0020", "id,target\n30,0\n10,1\n20,2"),
        ("2 0 1", ",ImageId,label\n0,2,0\n1,0,1\n2,1,2"),
        ("30 10 20", "recording,label\n30,0\n10,1\n40,9\n20,2"),
        ("b a c", "source,label\nb.mp3,0\na.mp3,1\nc.mp3,2"),
        ("y/1 x/1 x/2", "path,class\nset/y/1.wav,0\nset/x/1.wav,1\nset/x/2.wav,2"),
    ],
)
def test_labels_follow_any_column_that_names_the_files(tmp_path, names, table):
    """Each sound's level says which label is its own."""
    for label, name in enumerate(names.split()):
        (tmp_path / "clips").mkdir(exist_ok=True)
        write_wav(tmp_path / "clips" / f"{name}.wav", np.full((8, 1), label))
    (labels := tmp_path / "truth.csv").write_text(table)
    frames, found = read(tmp_path / "clips", (1, 8), dtype=torch.int16, labels=labels)
    assert found == frames[:, 0].tolist() != [0, 1, 2]


@pytest.mark.parametrize(
    "table", ["category_id,fold\n1,0\n0,0\n1,1", "speaker_id,digit\n4,1\n4,0\n5,1"]
)
def test_the_labels_are_told_from_other_numbers(tmp_path, table):
    (path := tmp_path / "labels.csv").write_text(table)
    assert read(np.zeros((3, 3)), (1, 3), labels=path)[1] == [1, 0, 1]


def test_numbers_after_the_labels_name_no_files(tmp_path):
    for name in "012":
        write_wav(tmp_path / "clips" / f"{name}.wav", PCM[:8, :1])
    (path := tmp_path / "truth.csv").write_text("label,rank\n5,2\n6,0\n7,1")
    assert read(tmp_path / "clips", (1, 8), labels=path)[1] == [5, 6, 7]


def test_numbered_headings_above_whole_numbers_are_no_sample(tmp_path):
    rows = [[120, -45, 980], [131, -40, 975], [118, -52, 990]]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv", (1, 3))[0].tolist() == rows


def test_the_tables_of_a_folder_are_matched_by_their_headings(tmp_path):
    table = pd.DataFrame(READINGS, columns=list("xyz"))
    table.to_csv(tmp_path / "a.csv")
    table[list("zxy")].rename(columns=str.upper).to_csv(tmp_path / "b.csv", index=False)
    assert read(tmp_path, (1, 3))[0].tolist() == READINGS * 2
    table[list("zxy")].rename(columns={"y": "w"}).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match=r"b\.csv has the columns z, x, w, but .*a\.csv has x, y"):
        read(tmp_path, (1, 3))


@pytest.mark.parametrize("suffix", [".csv", ".txt"])
def test_labels_and_a_plot_beside_a_table_are_no_samples(tmp_path, suffix):
    for name in "X_test", "X_train":
        (tmp_path / f"{name}{suffix}").write_text(CLEAN)
    (tmp_path / f"y_test{suffix}").write_text("y\n0\n1\n1\n2\n")
    if suffix == ".csv":
        Image.new("RGB", (4, 4)).save(tmp_path / "plot.png")
    assert read(tmp_path, (1, 3))[0].tolist() == READINGS * 2


def test_names_that_match_no_file_are_not_taken_in_order(tmp_path):
    for name in "ab":
        write_wav(tmp_path / "clips" / f"{name}.wav", PCM)
    (labels := tmp_path / "truth.csv").write_text("id,label\nc,0\nd,1")
    with pytest.raises(InputError, match=r"a\.wav is not among them"):
        read(tmp_path / "clips", (1, 8), labels=labels)


def test_a_stray_file_does_not_displace_sounds(tmp_path):
    for name in "ab":
        write_wav(tmp_path / f"{name}.wav", PCM[:8, :1])
    np.save(tmp_path / "mean.npy", np.zeros((1, 8)))
    np.testing.assert_array_equal(read(tmp_path, (1, 8))[0], [PCM[:8, 0] / 32768] * 2)
    (tmp_path / "b.wav").unlink()
    with pytest.raises(InputError, match="as many arrays as sounds"):
        read(tmp_path, (1, 8))


def test_sounds_of_any_rate_are_resampled_and_scaled(tmp_path):
    def tone(rate, hertz):
        return 9000 * np.sin(2 * np.pi * hertz * np.arange(rate // 10) / rate)

    # The second has a tone above the new Nyquist frequency, which must not fold back.
    write_wav(tmp_path / "a.wav", tone(8000, 440).round()[:, None], rate=8000)
    write_wav(
        tmp_path / "b.wav", (tone(44_100, 440) + tone(44_100, 12_000)).round()[:, None], rate=44_100
    )
    notes = []
    frames, _ = read(tmp_path, (1, 1600), sample_rate=16_000, std=1 / 32768, notes=notes)
    assert all(sqnr(tone(16_000, 440)[200:-200], x[200:-200]) > 60 for x in frames)
    assert f"a from {frames.min():.5g} to {frames.max():.5g}" in notes[-1]


def test_a_table_takes_a_few_times_its_size_in_memory(tmp_path):
    values = np.random.default_rng(0).normal(size=(30_000, 3))
    np.savetxt(path := tmp_path / "a.csv", values, "%.4f", ",")
    reader = SampleReader(path, []).read([TensorSpec("a", (1, 3), torch.float32)])
    tracemalloc.start()
    first, peak = next(reader), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(first.inputs[0][0], values[0], atol=1e-4)
    assert peak < 5 * path.stat().st_size
