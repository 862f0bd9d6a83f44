"""What ethosc records beside a command stream, so that a file explains itself.

It is JSON, stored under `KEY`: as a compile spec of each delegate in a .pte, and as a metadata
entry in a .tflite. Device runtimes ignore both.
"""

from __future__ import annotations

import base64
import json
import math
import zlib
from dataclasses import asdict, dataclass

from ethosc.errors import InputError
from ethosc.formats.files import MAX_FILE_BYTES
from ethosc.formats.payload import Payload

KEY = "ethosc"
VERSION = 1


def numbered_key(number: int) -> str:
    """For each `ethos-u` operator of a .tflite in turn."""
    return f"{KEY}.{number}" if number else KEY


@dataclass(frozen=True)
class Port:
    """An input or output of the NPU: real value = (stored - zero_point) * scale."""

    name: str
    shape: tuple[int, ...]
    """As PyTorch sees it."""
    dtype: str
    """As stored: int8, int16 or int32."""
    dim_order: tuple[int, ...]
    """The axes of `shape` in memory, outermost first: (0, 2, 3, 1) for channels-last."""
    scale: float | None = None
    """None for plain integers, such as indices."""
    zero_point: int = 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.dim_order)

    @property
    def layout(self) -> str:
        """A word for `dim_order`."""
        axes = tuple(range(len(self.shape)))
        if self.dim_order == axes:
            return "contiguous"
        return "channels_last" if self.dim_order == (0, *axes[2:], 1) else "permuted"


@dataclass(frozen=True)
class StateTie:
    """The names of an input and of the output that it is to be given on the next call."""

    input: str
    output: str
    initial: bytes | None = None
    """As stored, if the state is the model's own rather than the caller's."""
    start: bytes | None = None
    """As stored, where calibration started a state that is the caller's. None stands for zeros."""


@dataclass(frozen=True)
class Metadata:
    target: str
    system_config: str
    memory_mode: str
    fast_scratch_size: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    images: tuple[int, ...] = ()
    """The positions, among the model's inputs, of those that come from a camera."""
    nhwc: bool = False
    """Images that the model takes as NCHW are given as NHWC."""
    pixels: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """If images are given as bytes, the mean and standard deviation that the NPU applies."""
    state: tuple[StateTie, ...] = ()
    nhwc_outputs: tuple[int, ...] = ()
    """The positions of the outputs that the model makes as NCHW, and the file gives as NHWC."""
    nchw: bool = False
    nchw_outputs: tuple[int, ...] = ()
    """Like `nhwc` and `nhwc_outputs`, the other way round."""
    pixel_type: str = "uint8"
    """With "int8", each byte of an image is given less 128."""
    bgr: bool = False
    """The model wants BGR, and its means are in that order. The file takes RGB."""
    resize: str | None = None
    """How a picture is fitted to the input: "letterbox", "stretch" or "crop". None is "crop"."""
    sample_rate: int | None = None
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Without `pixels`, the mean and standard deviation that were applied to the data."""
    end_at: tuple[str, ...] = ()
    """The tensors of the original that became the outputs, if it was cut."""
    splits: tuple[tuple[int, int, tuple[int, ...]], ...] = ()
    """For each output of the original that was split: its position, the axis and the sizes."""
    ranges: tuple[tuple[str, float, float], ...] = ()
    """The name and the two ends of each input, output or state that is meant to saturate."""

    @property
    def callers_state(self) -> dict[str | int, str | int]:
        """The inputs and outputs that `state=` tied, as that argument gives them."""
        return {tie.input: tie.output for tie in self.state if tie.initial is None}

    def require_describes(self, payload: Payload) -> None:
        for ports, slots in ((self.inputs, payload.inputs), (self.outputs, payload.outputs)):
            if [math.prod(port.shape) for port in ports] != [slot.elements for slot in slots]:
                raise InputError("the ethosc metadata does not match the NPU's inputs and outputs")

    def to_bytes(self) -> bytes:
        fields = {"version": VERSION, **asdict(self)}
        if state := fields.pop("state"):
            fields["state"] = [
                tie | {key: _packed(tie[key]) for key in ("initial", "start")} for tie in state
            ]
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Metadata:
        try:
            fields = json.loads(data)
            if (version := fields["version"]) != VERSION:
                raise InputError(f"the file has metadata version {version!r}; upgrade ethosc")
            return cls(
                str(fields["target"]),
                str(fields["system_config"]),
                str(fields["memory_mode"]),
                int(fields["fast_scratch_size"]),
                tuple(map(_port, fields["inputs"])),
                tuple(map(_port, fields["outputs"])),
                tuple(map(int, fields["images"])),
                bool(fields["nhwc"]),
                _pixels(*fields["pixels"]) if fields["pixels"] else None,
                tuple(map(_tie, fields.get("state", ()))),
                tuple(map(int, fields.get("nhwc_outputs", ()))),
                bool(fields.get("nchw")),
                tuple(map(int, fields.get("nchw_outputs", ()))),
                str(fields.get("pixel_type", "uint8")),
                bool(fields.get("bgr")),
                str(fields["resize"]) if fields.get("resize") else None,
                int(fields.get("sample_rate") or 0) or None,
                _pixels(*fields["normalisation"]) if fields.get("normalisation") else None,
                tuple(map(str, fields.get("end_at", ()))),
                tuple((int(i), int(a), tuple(map(int, n))) for i, a, n in fields.get("splits", ())),
                ranges=tuple((str(x), float(a), float(b)) for x, a, b in fields.get("ranges", ())),
            )
        except (
            ValueError,
            TypeError,
            KeyError,
            OverflowError,
            RecursionError,
            zlib.error,
        ) as error:
            raise InputError(f"the file's ethosc metadata is damaged: {error!r}") from error


def _port(fields: dict) -> Port:
    shape, order = tuple(map(int, fields["shape"])), tuple(map(int, fields["dim_order"]))
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"{order} is not an order of {len(shape)} axes")
    scale = None if fields["scale"] is None else float(fields["scale"])
    zero_point = int(fields["zero_point"])
    return Port(str(fields["name"]), shape, str(fields["dtype"]), order, scale, zero_point)


def _pixels(mean: list, std: list) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return tuple(map(float, mean)), tuple(map(float, std))


def _packed(data: bytes | None) -> str | None:
    """A cache starts as one level many times over, which compresses to nothing."""
    return None if data is None else base64.b64encode(zlib.compress(data)).decode()


def _unpacked(text: str | None) -> bytes | None:
    if text is None:
        return None
    return zlib.decompressobj().decompress(base64.b64decode(text), MAX_FILE_BYTES)


def _tie(fields: dict) -> StateTie:
    initial, start = _unpacked(fields["initial"]), _unpacked(fields.get("start"))
    return StateTie(str(fields["input"]), str(fields["output"]), initial, start)
