"""A face detector's last stage, and two models that read text."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from skimage import data as pictures
from torch import Tensor, nn

from benchmarks.trained.task import Run, Sample, Task, first_outputs, share_equal, share_right

LINE = 192, 48
OCR = "site/rapidocr_onnxruntime/models"


def as_sample(image: Image.Image) -> Sample:
    pixels = torch.tensor(np.asarray(image.convert("RGB"))).movedim(2, 0).contiguous()
    return (pixels[None] / 127.5 - 1,)


class OutputNet(nn.Module):
    """With the names that facenet-pytorch's weights have."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.prelu1 = nn.Conv2d(3, 32, 3), nn.PReLU(32)
        self.conv2, self.prelu2 = nn.Conv2d(32, 64, 3), nn.PReLU(64)
        self.conv3, self.prelu3 = nn.Conv2d(64, 64, 3), nn.PReLU(64)
        self.conv4, self.prelu4 = nn.Conv2d(64, 128, 2), nn.PReLU(128)
        self.dense5, self.prelu5 = nn.Linear(1152, 256), nn.PReLU(256)
        self.dense6_1, self.dense6_2 = nn.Linear(256, 2), nn.Linear(256, 4)
        self.dense6_3 = nn.Linear(256, 10)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for stage, window in enumerate((3, 3, 2, None), 1):
            x = getattr(self, f"prelu{stage}")(getattr(self, f"conv{stage}")(x))
            x = F.max_pool2d(x, window, 2, ceil_mode=True) if window else x
        features = self.prelu5(self.dense5(x.transpose(1, 3).flatten(1)))
        face = self.dense6_1(features).softmax(1)
        return face, self.dense6_2(features), self.dense6_3(features)


def mtcnn_onet(folder: Path) -> Task:
    """scikit-image's subset of LFW has 100 faces and then 100 other patches."""
    model = OutputNet().eval()
    model.load_state_dict(torch.load(folder / "site/facenet_pytorch/data/onet.pt"))
    patches = (Image.fromarray(np.uint8(255 * x)) for x in pictures.lfw_subset())
    samples = [as_sample(patch.resize((48, 48))) for patch in patches]
    judged = torch.arange(200)[torch.arange(200) % 5 > 0]
    unseen = [samples[index] for index in judged]

    def score(run: Run) -> float:
        return share_equal(first_outputs(run, unseen)[:, 1] > 0.7, judged < 100)

    return Task(model, samples[::5], unseen, score)


def printed_lines(count: int, *, unseen: bool) -> list[tuple[str, Image.Image]]:
    """Two words on a faint photograph. The two splits share no word and no photograph."""
    words = sorted(set(re.findall(r"\b[A-Za-z]{3,5}\b", " ".join(topics.values()))))[unseen::2]
    names = ("chelsea", "coffee", "camera") if unseen else ("astronaut", "rocket", "coins", "grass")
    photographs = [Image.fromarray(getattr(pictures, name)()).convert("RGB") for name in names]
    choices, lines = random.Random(unseen), []
    for _ in range(count):
        left, top = choices.randrange(150), choices.randrange(250)
        behind = choices.choice(photographs).crop((left, top, left + LINE[0], top + LINE[1]))
        paper = Image.new("L", LINE, choices.randint(170, 255)).convert("RGB")
        image = Image.blend(paper, behind, choices.random() / 3)
        text, ink = " ".join(choices.sample(words, 2)), (choices.randint(0, 90),) * 3
        corner = choices.randint(2, 10), choices.randint(4, 10)
        font = ImageFont.load_default(choices.randint(24, 30))
        ImageDraw.Draw(image).text(corner, text, ink, font)
        lines.append((text, image.filter(ImageFilter.GaussianBlur(choices.random()))))
    return lines


def ppocr_direction(folder: Path) -> Task:
    calibration, unseen = (
        [as_sample(x.rotate(180 * i)) for i, (_, x) in enumerate(printed_lines(count, unseen=held))]
        for count, held in ((32, False), (100, True))
    )

    def score(run: Run) -> float:
        return share_equal(first_outputs(run, unseen).argmax(1), torch.arange(len(unseen)) % 2)

    return Task(folder / OCR / "ch_ppocr_mobile_v2.0_cls_infer.onnx", calibration, unseen, score)


def ppocr_recogniser(folder: Path) -> Task:
    import onnx

    file = folder / OCR / "ch_PP-OCRv4_rec_infer.onnx"
    properties = {x.key: x.value for x in onnx.load(file).metadata_props}
    # The first class is CTC's blank and the last is the space. Neither is scored.
    characters = ["", *properties["character"].splitlines(), ""]
    texts, images = zip(*printed_lines(24, unseen=True), strict=True)
    unseen = list(map(as_sample, images))

    def score(run: Run) -> float:
        classes = first_outputs(run, unseen).argmax(-1)
        read = ["".join(characters[i] for i in line.unique_consecutive()) for line in classes]
        return share_right(read, [text.replace(" ", "") for text in texts])

    return Task(file, [as_sample(x) for _, x in printed_lines(16, unseen=False)], unseen, score)
