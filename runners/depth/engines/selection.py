"""Select a stage's training engine: on a GPU, the fastest that passes its self-test."""

from collections.abc import Sequence
from functools import cache, partial

import torch

from runners.depth.engines import self_test
from runners.depth.engines.cuda import get_triton_unavailable_reason
from runners.depth.engines.explicit import ExplicitEngine
from runners.depth.engines.graph import GraphEngine
from runners.depth.engines.interface import Engine, EngineClass, Examples, Run
from runners.depth.engines.reference import ReferenceEngine
from runners.depth.engines.stack import MAX_BATCH
from runners.depth.engines.verification import verify_engine

COHORT_ENGINE_NAME = "triton-cohort"
MIN_COHORT_SIZE = 3  # fewer runs give the fused kernels too few programs to fill a GPU
SELF_TEST_BATCH_SIZE = 64


def choose_engine(device: str, together: int | None, batch: int = SELF_TEST_BATCH_SIZE) -> EngineClass:
    """Return the class of the fastest training engine (SGD implementation) that works on `device`.

    Args:
        together: The maximum number of jobs that the study's configuration allows to be trained at once, or
            None. This limit is used instead of the actual number of jobs, because a resumed study has fewer
            jobs left and must still compute the same weights.
        batch: The training batch size.
    """
    target = torch.device(device)
    if target.type == "cpu":
        return ExplicitEngine
    if target.type != "cuda":
        return ReferenceEngine
    if (together or 1) >= MIN_COHORT_SIZE and _can_use_fused_engine(target, batch):
        from runners.depth.engines.fused import FusedEngine

        return FusedEngine
    return GraphEngine if _can_use_graph_engine(target) else ReferenceEngine


@cache
def _can_use_fused_engine(gpu: torch.device, batch: int) -> bool:
    if batch > MAX_BATCH:
        cause: str | None = f"it takes batches of at most {MAX_BATCH}, not {batch}"
    else:
        # Larger batches compile kernels with larger tiles, which need more shared memory.
        check = partial(verify_engine, _create_fused_engine, max(batch, SELF_TEST_BATCH_SIZE))
        cause = get_triton_unavailable_reason(gpu) or self_test.run_self_test(check, gpu)
    if cause:
        self_test.report_fallback(gpu, COHORT_ENGINE_NAME, GraphEngine.name, cause)
    return not cause


@cache
def _can_use_graph_engine(gpu: torch.device) -> bool:
    if cause := self_test.run_self_test(partial(verify_engine, GraphEngine, SELF_TEST_BATCH_SIZE), gpu):
        self_test.report_fallback(gpu, GraphEngine.name, ReferenceEngine.name, cause)
    return not cause


def _create_fused_engine(runs: Sequence[Run], examples: Examples) -> Engine:
    from runners.depth.engines.fused import FusedEngine  # the self-test also covers importing Triton

    return FusedEngine(runs, examples)
