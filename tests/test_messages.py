"""A compile keeps to its own thread, and to its own settings."""

import logging
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from witness import samples_for

import ethosc


def speak(who):
    print(who, "prints")
    print(who, "complains", file=sys.stderr)
    logging.getLogger("app").warning("%s logs", who)
    warnings.warn(f"{who} warns", stacklevel=1)


class Noisy(nn.Module):
    def forward(self, x):
        if torch.compiler.is_exporting():
            speak("export")
            (other := threading.Thread(target=speak, args=["other"])).start()
            other.join()
        return x.tanh()


def test_only_the_compiling_thread_is_silenced(capsys, caplog):
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = sys.stdout, sys.stderr, logging.getLogRecordFactory()
        ethosc.compile(Noisy().eval(), samples_for((1, 8)))
        assert (sys.stdout, sys.stderr, logging.getLogRecordFactory()) == before
        speak("later")
    assert capsys.readouterr() == (
        "other prints\nlater prints\n",
        "other complains\nlater complains\n",
    )
    assert [x.message for x in caplog.records if x.name == "app"] == ["other logs", "later logs"]
    assert [text for x in caught if "warns" in (text := str(x.message))] == [
        "other warns",
        "later warns",
    ]


def test_autocast_changes_neither_the_file_nor_its_validation():
    model, samples = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), samples_for((1, 8))

    def outcome():
        result = ethosc.compile(model, samples)
        return result.pte, result.report.errors, ethosc.validate(model, result, samples).errors

    with torch.autocast("cpu"):
        inside = outcome()
        assert torch.is_autocast_enabled("cpu")
    assert inside == outcome()


def test_importing_every_public_name_prints_nothing():
    run = subprocess.run([sys.executable, "-c", "from ethosc import *"], capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")


class Endless(nn.Module):
    def forward(self, x):
        assert not torch.compiler.is_exporting()
        while True:
            x = x.tanh()


def test_a_model_past_the_op_limit_is_refused_before_it_is_exported(monkeypatch):
    with pytest.raises(ethosc.Error, match="more than 200,000 ops"):
        ethosc.compile(
            nn.LSTM(1, 4, batch_first=True).eval(), example_inputs=torch.zeros(1, 20_000, 1)
        )
    monkeypatch.setattr("ethosc.importers.builder.MAX_NODES", 1000)
    with pytest.raises(ethosc.Error, match="more than 1,000 ops"):
        ethosc.compile(Endless().eval(), example_inputs=torch.zeros(1, 8))
