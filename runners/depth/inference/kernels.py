# mypy: ignore-errors
# Triton's language is not typed Python.
"""A Triton kernel that computes one layer, in one launch, for images that skip different sets of layers."""

import triton
import triton.language as tl

MASKS = tl.constexpr(16)
HEAD = tl.constexpr(5)
LINE = tl.constexpr(32)  # floats in a 128-byte cache line. Activations are padded to whole lines.


@triton.jit
def forward_masked_layer(
    source, weight, bias, out, order, bounds, plan,
    LAYER: tl.constexpr, K: tl.constexpr, SOURCE_ROW: tl.constexpr, OUT_ROW: tl.constexpr,
    RESIDUAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one tile of a layer's output, for images that all run the same subset of layers.

    Each image has a bit mask of the layers to run. Grid axis 0 covers the output columns, and axis 1 the
    images.

    Args:
        source: The layer's input, with `K` features and a row stride of `SOURCE_ROW`.
        out: Receives the output, with a row stride of `OUT_ROW`.
        order: The image indices, sorted by mask. The first layer gathers its inputs through `order`, and the
            last layer scatters its outputs through it.
        bounds: The offsets into `order`: the images with mask m are `order[bounds[m] : bounds[m + 1]]`.
        plan: Two integers for each mask: the number of outputs to compute (0 if the layer is skipped), and
            their offset within a row of `out`, in cache lines.
        LAYER: The layer's index, from 0 to 5.
        RESIDUAL: Whether to add the input to the affine output.
    """
    masks = tl.arange(0, MASKS)
    starts, stops = tl.load(bounds + masks), tl.load(bounds + masks + 1)
    tiles = (stops - starts + BLOCK_M - 1) // BLOCK_M
    tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)  # counted from each mask's first tile
    # True for one mask, or for none if the grid has more tiles than needed.
    is_tile_mask = (tile >= 0) & (tile < tiles)
    live = tl.sum(tl.where(is_tile_mask, tl.load(plan + 2 * masks), 0), 0)

    if tl.program_id(0) * BLOCK_N < live:
        column = LINE * tl.sum(tl.where(is_tile_mask, tl.load(plan + 2 * masks + 1), 0), 0)
        positions = tl.sum(tl.where(is_tile_mask, starts + tile * BLOCK_M, 0), 0) + tl.arange(0, BLOCK_M)
        present = (positions < tl.sum(tl.where(is_tile_mask, stops, 0), 0))[:, None]
        rows = positions.to(tl.int64)[:, None]
        source_rows, out_rows = rows, rows
        if LAYER == 0:
            source_rows = tl.load(order + rows, present, 0)
        if LAYER == HEAD:
            out_rows = tl.load(order + rows, present, 0)
        n = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]

        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            h = tl.load(source + source_rows * SOURCE_ROW + k[None, :], present & (k[None, :] < K), 0.0)
            w = tl.load(weight + n * K + k[:, None], (n < live) & (k[:, None] < K), 0.0)
            total = tl.dot(h, w, total, input_precision=PRECISION)
        total += tl.load(bias + n, n < live, 0.0)
        # Whole lines are loaded and stored, so that the accesses are vectorised. The values written to the
        # padding are never used in a product.
        written = live
        if LAYER < HEAD:
            written = (live + LINE - 1) // LINE * LINE
        if RESIDUAL:
            total += tl.load(source + source_rows * SOURCE_ROW + n, present & (n < written), 0.0)
        if LAYER < HEAD:
            total = tl.where(total < 0, 0.0, total)  # unlike tl.maximum, this keeps a NaN
        tl.store(out + out_rows * OUT_ROW + column + n, total, present & (n < written))
