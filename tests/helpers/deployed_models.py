"""Small models of the kinds that are deployed on engines other than ONNX Runtime, with random weights."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.helpers.models import Workload


def _images(module, *axes):
    def images(batch, height, width):
        return (torch.randn(batch, 3, height, width),)

    other = tuple(new if axis in axes else old for axis, old, new in ((0, 2, 3), (2, 32, 48), (3, 32, 64)))
    return Workload(module.eval(), images, (dict.fromkeys(axes, Dim.DYNAMIC),), (2, 32, 32), other, [other])


def _block(inputs, outputs, kernel=3, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Detector(nn.Module):
    """A pyramid of pools, an upsampled level, and boxes that are decoded on a grid, as in YOLO."""

    BINS, CLASSES = 8, 5

    def __init__(self):
        super().__init__()
        self.stem, self.down = _block(3, 16, stride=2), _block(16, 16, stride=2)
        self.mix, self.up = _block(48, 16, 1), _block(32, 16)
        self.head = nn.Conv2d(16, 4 * self.BINS + self.CLASSES, 1)

    def forward(self, image):
        fine = self.stem(image)
        pyramid = [self.down(fine)]
        for _ in range(2):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, 1, 2))
        coarse = self.mix(torch.cat(pyramid, 1))
        fine = self.up(torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], 1))
        return torch.cat([self.decode(fine, 2), self.decode(coarse, 4)], 2)

    def decode(self, level, stride):
        rows, columns = torch.meshgrid(*(torch.arange(size) + 0.5 for size in level.shape[2:]), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1)
        sides, classes = self.head(level).flatten(2).split([4 * self.BINS, self.CLASSES], 1)
        reach = (sides.unflatten(1, (4, self.BINS)).softmax(2) * torch.arange(self.BINS)[:, None]).sum(2)
        return torch.cat([(centres - reach[:, :2]) * stride, (centres + reach[:, 2:]) * stride, classes.sigmoid()], 1)


class Listener(nn.Module):
    """A spectrogram, a convolution and a recurrent layer, as in a keyword spotter."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.filters, self.memory = nn.Conv1d(17, 8, 3), nn.GRU(8, 8, batch_first=True)

    def forward(self, audio):
        spectra = torch.stft(audio, 32, 16, window=self.window, return_complex=True)
        features = self.filters(torch.view_as_real(spectra).square().sum(-1).add(1).log())
        return self.memory(F.max_pool1d(features, 2).mT)[0]


def classifier():
    first = nn.Conv2d(3, 48, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    second = nn.Conv2d(48, 32, 3, padding=1), nn.ReLU(), nn.AvgPool2d(8)
    return _images(nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(128, 16)), 0)


def detector():
    return _images(Detector(), 0)


def listener():
    return Workload(Listener().eval(), lambda batch: (torch.randn(batch, 400),), None, (2,), (2,), [(2,)])


SMALL_MODELS = {"classifier": classifier, "detector": detector, "listener": listener}
