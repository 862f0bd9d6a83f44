"""What one NPU operation can do, by chip family.

Vela does not check the kernel limits that Arm documents, so the compiler keeps within them itself.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    axis: int = 65536
    stride: int = 3
    dilation: int = 2
    padding: int = 127
    conv_height: int = 64
    conv_area: int = 4096
    pool_height: int = 256
    pool_area: int = 65536
    weight_sum: int = 127 * 65536
    """Of the magnitudes of one output channel's weights."""
    brick: int = 16
    """Channels are stored, and processed, in groups of this many."""
    table_memory: bool = True
    """Tables have RAM of their own. Without it, Vela's MATMUL and TRANSPOSE mishandle them."""
    reloads_tables: bool = False
    """ethosc patches the command stream to load them again after a MATMUL."""
    int16_multiplier_bits: int = 31
    """Of the multiplier that follows a convolution of int16."""
    scales_every_result: bool = False
    """A maximum or a copy ends in a scale too, so Vela fuses a RESCALE into those."""
    scales_any_operand: bool = False
    """Not only a sum scales its operands, so Vela fuses a RESCALE into most elementwise ops."""
    wide_tensors: bool = False
    """Sums of 48 bits can be stored, so Vela may leave out the RESCALE that narrows them."""
    chains: bool = False
    """Elementwise operations can take a result without its passing through memory."""
    fast_adds: bool = False
    """An add writes its result as quickly as a convolution does."""
    built_in_sigmoid: bool = True
    """ethosc patches the command stream to use the NPU's own int16 sigmoid and tanh."""
    minimum: bool = False
    """Can pool by the minimum."""
    transpose: bool = False
    """Can put three axes in any order in one operation."""
    gather: bool = False
    """Can read rows at indices that are only known at run time."""
    resize: bool = False
    """Can repeat rows and columns in one operation, or interpolate them by powers of two."""

    def upscales(self, shape: tuple[int, ...], rows: int, columns: int) -> bool:
        """Whether one operation can give an NHWC tensor so many times its rows and columns."""
        batch, height, width, channels = shape
        small = max(height * rows, width * columns, channels) <= 8192 and max(rows, columns) <= 256
        return self.resize and batch == 1 and small


LIMITS = {
    "u55": Limits(),
    "u65": Limits(),
    "u85": Limits(
        int16_multiplier_bits=15,
        scales_every_result=True,
        scales_any_operand=True,
        wide_tensors=True,
        chains=True,
        fast_adds=True,
        built_in_sigmoid=False,
        minimum=True,
        transpose=True,
        gather=True,
        resize=True,
    ),
}
