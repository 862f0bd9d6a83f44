"""A detector from the camera's bytes to boxes: python examples/detector.py [FOLDER]

It trains for a few seconds on drawn scenes of red and green boxes, then writes detector.tflite and
detector.h for a Grove Vision AI V2. examples/detector.c is the firmware's side.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import ethosc

SIZE, STRIDE, CLASSES = 48, 8, 2
MEAN, STD = 0.4, 0.25


class Detector(nn.Module):
    """Each cell of a grid gives a score for each class, and its distances to a box's four sides."""

    def __init__(self) -> None:
        super().__init__()
        sizes = (3, 12, 2), (12, 24, 2), (24, 32, 2), (32, 32, 1), (32, 32, 1)
        self.body = nn.Sequential()
        for inputs, outputs, stride in sizes:
            self.body += nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()
            )
        self.scores, self.sides = nn.Conv2d(32, CLASSES, 1), nn.Conv2d(32, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        features = self.body(image)
        return torch.cat([self.scores(features).sigmoid(), self.sides(features) * STRIDE], 1)


def scene() -> tuple[Tensor, list[tuple[int, list[int]]]]:
    """A frame as a camera gives it, and each object's class and left, top, right and bottom."""
    frame = torch.randint(40, 140, (SIZE, SIZE, 3), dtype=torch.uint8)
    objects: list[tuple[int, list[int]]] = []
    for _ in range(3):
        kind, (width, height) = (
            int(torch.randint(CLASSES, ())),
            torch.randint(12, 24, (2,)).tolist(),
        )
        left, top = (int(torch.randint(SIZE - side + 1, ())) for side in (width, height))
        box = [left, top, left + width, top + height]
        if all(
            box[0] >= r or box[2] <= x or box[1] >= b or box[3] <= y for _, (x, y, r, b) in objects
        ):
            frame[top : box[3], left : box[2], kind] += 100
            objects.append((kind, box))
    return frame, objects


def targets(objects: list[tuple[int, list[int]]]) -> tuple[Tensor, Tensor]:
    """A cell answers for the box that its centre lies in."""
    centres = torch.arange(STRIDE / 2, SIZE, STRIDE)
    y, x = torch.meshgrid(centres, centres, indexing="ij")
    scores, sides = torch.zeros(CLASSES, *x.shape), torch.zeros(4, *x.shape)
    for kind, (left, top, right, bottom) in objects:
        distances = torch.stack([x - left, y - top, right - x, bottom - y])
        inside = distances.amin(0) > 0
        scores[kind, inside], sides[:, inside] = 1.0, distances[:, inside]
    return scores, sides


def train(steps: int = 300) -> Detector:
    frames, objects = zip(*(scene() for _ in range(1000)), strict=True)
    images = (torch.stack(frames).permute(0, 3, 1, 2) / 255 - MEAN) / STD
    scores, sides = map(torch.stack, zip(*map(targets, objects), strict=True))
    model = Detector()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for batch in torch.randint(len(images), (steps, 16)):
        found, distances = model(images[batch]).split([CLASSES, 4], 1)
        errors = (distances - sides[batch]).abs() * scores[batch].amax(1, keepdim=True)
        optimizer.zero_grad()
        (functional.binary_cross_entropy(found, scores[batch]) + errors.mean() / 2).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    result = ethosc.compile(
        train(),
        [scene()[0][None] for _ in range(64)],
        example_inputs=torch.zeros(1, 3, SIZE, SIZE),
        board="grove-vision-ai-v2",
        io="int8",
        input_layout="nhwc",
        output_layout="nhwc",
        # In one int8 tensor, distances in pixels would leave the scores only a few levels.
        split_outputs=True,
        pixels="int8",
        mean=MEAN,
        std=STD,
        require_npu=True,
    )
    print(result.report)
    folder.mkdir(exist_ok=True)
    result.save(folder / "detector.tflite")
    result.save(folder / "detector.h", wrap="driver", test_vector=True)


if __name__ == "__main__":
    main(Path(*sys.argv[1:2] or ["build"]))
