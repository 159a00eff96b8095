"""Mosaic GPU, with Pallas's Triton back end for the kernels that are faster on it."""

from max_evol.compiler.backends import mosaic_gpu
from max_evol.compiler.targets import Mix, Target

ON_TRITON = "on_triton"  # each kernel's knob

TARGET = Target(
    name="gpu-mixed",
    title="Mosaic GPU or Pallas's Triton back end",
    package=__name__,
    checks="max_evol.tools.verify.targets.gpu_mixed:BACKEND",
    pallas_module="mosaic_gpu",
    platform="cuda",
    cards=mosaic_gpu.TARGET.cards,
    deprecation="gpu-mixed uses Pallas's Triton back end, which JAX has deprecated since 0.11.",
    mix=Mix("gpu", "gpu-triton", ON_TRITON),
)
