"""TFLite's builtins as ATen calls, in files by topic. Importing this registers them."""

from ethosc.importers.tflite.operators import (  # noqa: F401
    branches,
    control,
    elementwise,
    layers,
    movement,
    recurrent,
    reductions,
    spectra,
)
