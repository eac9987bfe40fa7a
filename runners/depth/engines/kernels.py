# mypy: ignore-errors
# Triton's language is not typed Python.
"""Triton kernels that compute one layer of many training runs in one launch.

Grid axis 1 is the run. Every array of a run lies `STRIDE` floats after the previous run's, and its rows are
padded with zeros to `K` inputs or `N` outputs. A program touches one run only and there are no atomics, so a
run's arithmetic does not depend on the other runs. The kernels read each layer's gain (its output multiplier,
0 to skip it) from device memory, so one CUDA graph serves every combination of skipped layers.
"""

import triton
import triton.language as tl

# Indices into a run's `settings` array.
RATE = tl.constexpr(0)
RESIDUAL = tl.constexpr(1)
DROPOUT_SCALE = tl.constexpr(2)  # 1 / (1 - p)

HEAD = tl.constexpr(5)


@triton.jit
def forward_layer(
    source, weight, bias, out, scales, settings, gains,
    STRIDE: tl.constexpr, LAYER: tl.constexpr, K: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr,
    BATCH: tl.constexpr, SCALES_ROW: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute `BLOCK_N` columns of one layer's output, for one of several training runs.

    Grid axis 0 selects the columns, and axis 1 selects the run.

    Args:
        source: The layer's input, with `K` columns including padding.
        out: Receives the output, with `N` columns including padding. The first `WIDTH` columns of the first
            `BATCH` rows are real, and the rest are set to 0.
        scales: The dropout multipliers, with `SCALES_ROW` floats for each example.
        settings: The run's learning rate, residual flag and dropout scale.
        gains: The multiplier of each layer's affine output, as [runs, 6]. 0 skips the layer.
        STRIDE: The number of floats between one run's arrays and the next run's.
        LAYER: The layer's index, from 0 to 5.
    """
    run = tl.program_id(1).to(tl.int64)
    base = run * STRIDE
    gain = tl.load(gains + run * (HEAD + 1) + LAYER)
    m = tl.arange(0, BLOCK_M)[:, None]
    n = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if gain != 0:
        k = tl.arange(0, BLOCK_K)
        for start in range(0, K, BLOCK_K):
            h = tl.load(source + base + m * K + (start + k)[None, :], (start + k)[None, :] < K, 0.0)
            w = tl.load(
                weight + base + n * K + (start + k)[:, None], (n < N) & ((start + k)[:, None] < K), 0.0
            )
            total = tl.dot(h, w, total, input_precision=PRECISION)
        total = gain * (total + tl.load(bias + base + n, n < N, 0.0))

    real = (m < BATCH) & (n < WIDTH)
    if LAYER < HEAD:
        if LAYER > 0:
            bypassed = (tl.load(settings + base + RESIDUAL) != 0) | (gain == 0)
            if bypassed:
                total += tl.load(source + base + m * K + n, real, 0.0)
        total = tl.where(total < 0, 0.0, total)  # unlike tl.maximum, this keeps a NaN
        if tl.load(settings + base + DROPOUT_SCALE) != 1:
            total *= tl.load(scales + base + m * SCALES_ROW + n, real, 0.0)
    tl.store(out + base + m * N + n, tl.where(real, total, 0.0), n < N)


@triton.jit
def compute_loss_and_gradient(
    logits, d_logits, labels, losses,
    STRIDE: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, BATCH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Compute the mean cross-entropy of one training run's batch, and its gradient at the logits.

    Grid axis 1 selects the run.

    Args:
        logits: The logits, with `N` columns including padding. The first `WIDTH` columns of the first `BATCH`
            rows are real.
        d_logits: Receives the gradient, in the layout of `logits` and with 0 in the padding.
        labels: The class labels, as [runs, `BATCH`].
        losses: Receives the loss, at the run's index.
        STRIDE: The number of floats between one run's logits and the next run's.
    """
    run = tl.program_id(1).to(tl.int64)
    m = tl.arange(0, BLOCK_M)[:, None]
    n = tl.arange(0, BLOCK_N)[None, :]
    offsets = run * STRIDE + m * N + n
    z = tl.load(logits + offsets, n < WIDTH, float("-inf"))
    z -= tl.max(z, 1)[:, None]
    odds = tl.exp(z)
    total = tl.sum(odds, 1)[:, None]
    is_label = n == tl.load(labels + run * BATCH + m, m < BATCH, -1)
    tl.store(losses + run, tl.sum(tl.sum(tl.where(is_label, tl.log(total) - z, 0.0), 1), 0) / BATCH)
    gradient = (odds / total - tl.where(is_label, 1.0, 0.0)) / BATCH
    tl.store(d_logits + offsets, tl.where(m < BATCH, gradient, 0.0), n < N)


@triton.jit
def backward_layer(
    source, weight, bias, weight_momentum, bias_momentum, d_out, d_source, settings, gains,
    STRIDE: tl.constexpr, LAYER: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    MOMENTUM: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Backpropagate through one layer of one training run, and apply the SGD update in the same pass.

    Grid axis 0 selects `BLOCK_K` of the layer's input columns, and axis 1 selects the run. The weight
    gradient is never written to memory. `BLOCK_N` must divide `N`.

    Args:
        source: The layer's input, with `K` columns including padding.
        d_out: The loss's gradient at this layer's pre-activation output, with `N` columns including padding.
        d_source: Receives the loss's gradient at the previous layer's pre-activation output.
        settings: The run's learning rate, residual flag and dropout scale.
        gains: The multiplier of each layer's affine output, as [runs, 6]. 0 skips the layer.
        STRIDE: The number of floats between one run's arrays and the next run's.
        LAYER: The layer's index, from 0 to 5.
    """
    run = tl.program_id(1).to(tl.int64)
    base = run * STRIDE
    gain = tl.load(gains + run * (HEAD + 1) + LAYER)
    rate = tl.load(settings + base + RATE)
    m = tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    k = columns[None, :]
    h = tl.load(source + base + m * K + k, k < K, 0.0)

    total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    if gain != 0:
        for start in range(0, N, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            d = tl.load(d_out + base + m * N + n[None, :])
            offsets = base + n[:, None] * K + k
            w = tl.load(weight + offsets, k < K, 0.0)
            v = tl.load(weight_momentum + offsets, k < K, 0.0)
            if LAYER > 0:
                total = tl.dot(d, w, total, input_precision=PRECISION)
            v = MOMENTUM * v + gain * tl.dot(tl.trans(d), h, input_precision=PRECISION)
            tl.store(weight_momentum + offsets, v, k < K)
            tl.store(weight + offsets, w - rate * v, k < K)

        # Each program updates the biases with the same indices as its input columns. If there are more biases
        # than columns, it goes on in steps of K.
        for first in range(0, N, K):
            bias_indices = first + columns
            in_bounds = (columns < K) & (bias_indices < N)
            d_bias = tl.sum(tl.load(d_out + base + m * N + bias_indices[None, :], in_bounds[None, :], 0.0), 0)
            v_bias = MOMENTUM * tl.load(bias_momentum + base + bias_indices, in_bounds, 0.0) + gain * d_bias
            new_bias = tl.load(bias + base + bias_indices, in_bounds, 0.0) - rate * v_bias
            tl.debug_barrier()  # several warps read each bias, and all must have done so
            tl.store(bias_momentum + base + bias_indices, v_bias, in_bounds)
            tl.store(bias + base + bias_indices, new_bias, in_bounds)

    if LAYER > 0:
        total *= gain
        if LAYER < HEAD:
            bypassed = (tl.load(settings + base + RESIDUAL) != 0) | (gain == 0)
            if bypassed:
                total += tl.load(d_out + base + m * N + k, k < N, 0.0)
        # A dropped unit's output is 0, so testing `h <= 0` applies both the ReLU's and the dropout's mask.
        total *= tl.load(settings + base + DROPOUT_SCALE)
        tl.store(d_source + base + m * K + k, tl.where(h <= 0, 0.0, total), k < K)
