"""GPU inference in which each image has its own bit mask of layers to run, with one launch per layer.

Nothing is read back from the device, so the launch grid has enough tiles for any distribution of masks. Each
tile covers images of one mask, and exits if that mask skips the layer or does not need the tile's columns.
"""

import math
from itertools import accumulate, pairwise

import torch
import triton
from torch import Tensor

from runners.depth.engines.cuda import use_device
from runners.depth.inference import kernels
from runners.depth.inference.static import list_executed_layers
from runners.depth.model import BRANCHES, FULL_MASK, Network

MASKS, HEAD = FULL_MASK + 1, BRANCHES + 1
LINE = kernels.LINE.value
TILE = 128
ROWS = 16_384  # images at a time: half a gigabyte of activations at full width


class TiledNetwork:
    """A network that runs each image under its own bit mask of layers, with one Triton launch per layer."""

    def __init__(self, network: Network) -> None:
        self._network = network.copy()  # the kernel needs contiguous weights
        widths = network.widths
        # A row of activations holds the inputs of branches 1 to 4 and the head, each cache-line aligned.
        *starts, self._row_size = accumulate(
            (math.ceil(width / LINE) * LINE for width in widths[1:-1]), initial=0
        )
        self._columns = [0, *starts]
        plan = torch.zeros(HEAD + 1, MASKS, 2, dtype=torch.int32)
        plan[HEAD, :, 0] = widths[-1]
        for mask in range(MASKS):
            for (layer, outputs), reader in pairwise(list_executed_layers(widths, mask)):
                plan[layer, mask] = torch.tensor([outputs, self._columns[reader.layer] // LINE])
        self._plan = plan.to(network.device)
        self._masks = torch.arange(MASKS + 1, device=network.device)

    def compute_logits(self, inputs: Tensor, masks: Tensor) -> Tensor:
        """Return the logits [n, classes] of `inputs`, given each image's layer bit mask in `masks`.

        An invalid mask gives NaN, because raising an error would need a read-back from the device.
        """
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        logits = inputs.new_full((len(inputs), self._network.widths[-1]), math.nan)
        with use_device(self._network.device, tf32=tf32):
            for first in range(0, len(inputs), ROWS):
                rows = slice(first, first + ROWS)
                # Three TF32 products give float32's precision, and still use the tensor cores.
                self._launch_layer_kernels(
                    inputs[rows].contiguous(), masks[rows], logits[rows], "tf32" if tf32 else "tf32x3"
                )
        return logits

    def _launch_layer_kernels(self, inputs: Tensor, masks: Tensor, logits: Tensor, precision: str) -> None:
        sorted_masks, order = masks.sort(stable=True)
        bounds = torch.searchsorted(sorted_masks, self._masks, out_int32=True)
        hidden = inputs.new_empty(len(inputs), self._row_size)
        tiles = len(inputs) // TILE + MASKS  # each mask may end in a partial tile
        for layer, (weight, bias) in enumerate(self._network.layers):
            source = hidden[:, self._columns[layer] :] if layer else inputs
            out = logits if layer == HEAD else hidden
            block_n = min(max(triton.next_power_of_2(len(bias)), 16), TILE)
            kernels.forward_masked_layer[triton.cdiv(len(bias), block_n), tiles](
                source, weight, bias, out, order, bounds, self._plan[layer],
                LAYER=layer, K=weight.shape[1], SOURCE_ROW=source.stride(0), OUT_ROW=out.stride(0),
                RESIDUAL=self._network.residual and 0 < layer < HEAD, PRECISION=precision,
                BLOCK_M=TILE, BLOCK_N=block_n, BLOCK_K=32, num_warps=8, num_stages=3, enable_fp_fusion=True,
            )  # fmt: skip
