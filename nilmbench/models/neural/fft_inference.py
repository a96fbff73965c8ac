"""seq2point inference on a whole series, without a forward pass for each window.

Adjacent windows share all but one of their convolution outputs, so the convolutions run once along the series. The
dense layer is then one wide convolution, which is twenty times cheaper by FFT. Only the rounding differs.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nilmbench.models.inputs import MainsSeries
from nilmbench.models.neural.keras_backend import KerasNetwork
from nilmbench.models.neural.regressor import WindowNetwork
from nilmbench.models.windowing import WindowIndexer

CHUNK_ROWS = 1 << 16
CHUNK_UNITS = 64


class SlidingNetwork(WindowNetwork):
    """A `WindowNetwork` of unpadded convolutions and two dense layers, with ReLU after all layers but the last."""

    def predict(self, series: MainsSeries) -> np.ndarray:
        assert isinstance(self.network_, KerasNetwork)
        model = self.network_.model
        if any(getattr(layer, "padding", "valid") != "valid" for layer in model.layers):
            return super().predict(series)
        padding_rows = self.window_rows - 1
        mains = self._pad_sections(series)
        weights = model.get_weights()
        starts = range(0, len(mains) - padding_rows, CHUNK_ROWS)
        outputs = np.concatenate(
            [_predict_all_windows(mains[start : start + CHUNK_ROWS + padding_rows], weights) for start in starts]
        )
        return self.target_scaler_.restore_scale(outputs[np.arange(len(series)) + series.sections * padding_rows])

    def _pad_sections(self, series: MainsSeries) -> np.ndarray:
        """Return the standardised mains, with each section's first and last rows repeated for half a window."""
        section_edges = WindowIndexer(series, self.window_rows).section_edges
        leading_rows = self.window_rows // 2
        repeats = np.ones(len(series), np.int64)
        repeats[section_edges[:-1]] += leading_rows
        repeats[section_edges[1:] - 1] += self.window_rows - 1 - leading_rows
        return np.repeat(self.mains_scaler_.apply(series.mains[:, :1]), repeats, axis=0)


def _predict_all_windows(mains: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    """Return the network's outputs for each complete window of `mains`, which has the shape (rows, 1)."""
    from scipy import fft

    layers = zip(weights[::2], weights[1::2], strict=True)
    *convolutions, (dense_kernel, dense_bias), (output_kernel, output_bias) = layers
    features = mains
    for kernel, bias in convolutions:
        length = len(features) - len(kernel) + 1
        products = (features[offset : offset + length] @ kernel[offset] for offset in range(len(kernel)))
        features = np.maximum(sum(products) + bias, 0)
    # The dense layer, as an overlap-save convolution.
    kernel = dense_kernel.reshape(-1, features.shape[1], dense_kernel.shape[1])
    window_count = len(features) - len(kernel) + 1
    fft_size = 2 << len(kernel).bit_length()
    hop_size = fft_size - len(kernel) + 1  # the outputs of a block that do not wrap around
    padded = np.pad(features, ((0, -window_count % hop_size), (0, 0)))
    blocks = sliding_window_view(padded, fft_size, axis=0)[::hop_size]
    spectra = np.ascontiguousarray(fft.rfft(blocks).transpose(2, 0, 1))  # (frequencies, blocks, channels)
    outputs = np.zeros((hop_size, len(blocks), output_kernel.shape[1]), np.float32)
    for first_unit in range(0, len(output_kernel), CHUNK_UNITS):
        units = slice(first_unit, first_unit + CHUNK_UNITS)
        hidden_spectra = spectra @ fft.rfft(kernel[..., units], fft_size, axis=0).conj()
        hidden = fft.irfft(hidden_spectra, fft_size, axis=0)[:hop_size]
        outputs += np.maximum(hidden + dense_bias[units], 0) @ output_kernel[units]
    return outputs.swapaxes(0, 1).reshape(-1, output_kernel.shape[1])[:window_count] + output_bias
