import sys

import pytest

import ethosc
from ethosc.errors import InputError


@pytest.mark.parametrize(("extra", "module"), [("tflite", "ai_edge_litert"), ("onnx", "onnx")])
def test_a_missing_extra_is_a_hint_of_one_line(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"^[^\n]*pip install 'ethosc\[{extra}\]'$"):
        ethosc.compile(f"model.{extra.upper()}")
