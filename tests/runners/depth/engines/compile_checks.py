"""Compiles each kind of full-width launch for a GPU, without needing one. test_kernels.py runs this file."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from runners.depth.engines import kernels
from runners.depth.engines.fused import FusedEngine
from runners.depth.inference import kernels as inference_kernels
from runners.depth.inference.tiled import TiledNetwork
from runners.depth.model import initialise_network
from tests.runners.depth.engines.cases import make_epoch, make_examples, make_run
from tests.runners.depth.inference.cases import FULL_WIDTHS

POINTERS = {torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
H100 = GPUTarget("cuda", 90, 32)
SHARED_BYTES = 99 * 1024  # what the smallest GPUs with TF32 allow a program


class CompilingKernelStub:
    """A replacement for a kernel that compiles each launch instead of running it."""

    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *tensors, **constants):
        if constants.get("LAYER") in (2, 3, 4):
            return  # the same code as branch 1
        options = {name: constants.pop(name) for name in set(constants) - set(self.kernel.arg_names)}
        types = [POINTERS[tensor.dtype] for tensor in tensors] + ["constexpr"] * len(constants)
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        aligned = {
            (index,): [["tt.divisibility", 16]] for index, t in enumerate(tensors) if t.data_ptr() % 16 == 0
        }
        source = ASTSource(self.kernel, signature, constants, aligned)
        self.compiled.append(triton.compile(source, target=H100, options=options))


def patch_kernels_to_compile(monkeypatch):
    compiled = []
    launched = [
        (kernels, "forward_layer"),
        (kernels, "compute_loss_and_gradient"),
        (kernels, "backward_layer"),
    ]
    for module, name in [*launched, (inference_kernels, "forward_masked_layer")]:
        monkeypatch.setattr(module, name, CompilingKernelStub(getattr(module, name), compiled))
    return compiled


def test_every_kernel_compiles_and_fits_in_shared_memory(monkeypatch):
    compiled = patch_kernels_to_compile(monkeypatch)
    data = make_examples(FULL_WIDTHS)
    FusedEngine([make_run("residual", FULL_WIDTHS)], data).train_epoch(
        [make_epoch("residual", [15], batch=64)]
    )
    TiledNetwork(initialise_network(FULL_WIDTHS, 0)).compute_logits(data.inputs, data.labels)
    assert len(compiled) == 7 + 3
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES
