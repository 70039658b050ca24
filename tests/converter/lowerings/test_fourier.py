import pytest
import torch
from torch import fft

from tests.helpers.parity import assert_matches


def as_real(*results):
    return [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in results]


@pytest.mark.parametrize("opset", [17, 20])
def test_dynamic_lengths(opset):
    def transforms(x, y):
        z = torch.complex(x, y)
        whole = fft.fft(z), fft.ifft(z, norm="ortho"), fft.fft2(x), fft.ifftn(z, norm="forward")
        halved = fft.rfft(x), fft.ihfft(x, dim=0), fft.rfft2(x), fft.irfft(z, 7), fft.hfft2(z, (3, 6))
        return as_real(*whole, *halved, fft.irfft(fft.rfft(x), x.shape[1]), fft.fftshift(z), fft.ifftshift(x, 1))

    trials = [(torch.randn(shape), torch.randn(shape)) for shape in ((5, 6), (4, 9), (6, 16))]
    assert_matches(transforms, *trials, dynamic=[(0, 1)] * 2, opset=opset)


def test_a_signal_of_one_point():
    trials = [(torch.randn(n, n),) for n in (3, 1)]
    assert_matches(lambda x: as_real(fft.fft(x), fft.ifft(x, dim=0)), *trials, dynamic=[(0, 1)])


def test_cut_and_padded_signals():
    def transforms(x):
        return as_real(
            *(fft.rfftn(x, (2, 9)), fft.ihfftn(x, (-1, 4), (2, 0)), fft.irfftn(x, (5, -1)), fft.hfft(x, 3, 1)),
            *(fft.fft(x.long(), 1), fft.fftfreq(5, 0.1), fft.rfftfreq(6), fft.irfft2(fft.rfft2(x.double()))),
        )

    assert_matches(transforms, (torch.randn(3, 4, 6) * 3,))


@pytest.mark.parametrize("length", [400, 1024, 16000])
def test_long_signals_stay_accurate(length):
    assert_matches(lambda x: as_real(fft.rfft(x, norm="ortho")), (torch.randn(2, length),))


def test_real_frequencies_keep_their_phase():
    trials = [(-torch.rand(8, n) - torch.arange(n) % 2 * -0.5 - 1,) for n in (6, 10, 7)]
    assert_matches(lambda x: fft.rfft(x).angle(), *trials, dynamic=[(1,)])


def test_stft():
    def spectra(x, window):
        return as_real(
            torch.stft(x, 16, 4, 10, window, return_complex=True),
            torch.stft(x[0], 12, 5, 7, center=False, normalized=True, onesided=False, return_complex=True),
            torch.stft(x, 16, 3, 10, window, center=False, align_to_window=True, return_complex=True),
            torch.stft(x * 1j, 10, window=window, pad_mode="constant"),
        )

    trials = [(torch.randn(shape), torch.hann_window(10)) for shape in ((2, 48), (3, 37))]
    assert_matches(spectra, *trials, dynamic=[(0, 1), ()])


def test_istft():
    def signals(pairs, window):
        z = torch.view_as_complex(pairs)
        return as_real(
            torch.istft(z, 16, 4, 10, window),
            torch.istft(z[0], 16, 5, center=False, normalized=True, length=20),
            torch.istft(z, 9, 3, onesided=False, return_complex=True),
            torch.istft(z[:, 1:], 8, 3, onesided=False, length=70),
        )

    trials = [(torch.randn(n, 9, 6, 2), torch.hamming_window(10)) for n in (2, 1)]
    assert_matches(signals, *trials, dynamic=[(0,), ()])
