"""Writes calibration data for mean.py and small_cnn.py: crops of scikit-learn's two photographs.

python examples/samples.py build
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_images


def crops(height: int, width: int, count: int = 96) -> np.ndarray:
    """As (count, 3, height, width), with values from 0 to 1."""
    photographs, random = load_sample_images().images, np.random.default_rng(0)
    chosen = []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        top = random.integers(photograph.shape[0] - height)
        left = random.integers(photograph.shape[1] - width)
        chosen.append(photograph[top : top + height, left : left + width].transpose(2, 0, 1))
    return np.array(chosen, np.float32) / 255


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "mean.npy", crops(256, 400).mean(axis=1))
    np.save(folder / "small_cnn.npy", crops(32, 32))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write mean.npy and small_cnn.npy.")
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
