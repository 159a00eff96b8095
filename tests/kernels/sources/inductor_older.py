"""In the form that torch.compile of PyTorch 2.5 wrote: a tiled transpose, a sum by rows and a product."""
import torch
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.triton_heuristics import (
    grid,
    split_scan_grid,  # noqa: F401
)
from torch._inductor.select_algorithm import extern_kernels

assert_size_stride = torch._C._dynamo.guards.assert_size_stride
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda
reinterpret_tensor = torch.ops.inductor._reinterpret_tensor
async_compile = AsyncCompile()

triton_poi_0 = async_compile.triton('triton_', '''
import triton
import triton.language as tl
from triton.compiler.compiler import AttrsDescriptor
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import AutotuneHint, ReductionHint, TileHint, instance_descriptor, DeviceProperties

@triton_heuristics.pointwise(
    size_hints=[128, 16], tile_hint=TileHint.SQUARE, filename=__file__,
    triton_meta={'device': DeviceProperties(type='cuda', index=0, cc=90), 'configs': [AttrsDescriptor(divisible_by_16=(0, 1), equal_to_1=())]},
)
@triton.jit
def triton_(in_ptr0, out_ptr0, ynumel, xnumel, YBLOCK : tl.constexpr, XBLOCK : tl.constexpr):
    y0 = tl.program_id(1) * YBLOCK + tl.arange(0, YBLOCK)[None, :]
    x1 = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    mask = (x1 < xnumel) & (y0 < ynumel)
    tl.store(out_ptr0 + (x1 + 12*y0), tl.load(in_ptr0 + (y0 + 70*x1), mask), mask)
''', device_str='cuda')

triton_red_1 = async_compile.triton('triton_', '''
import triton
import triton.language as tl
from torch._inductor.runtime import triton_heuristics

@triton_heuristics.reduction(size_hints=[128, 16], filename=__file__, triton_meta={})
@triton.jit
def triton_(in_ptr0, out_ptr0, xnumel, rnumel, XBLOCK : tl.constexpr, RBLOCK : tl.constexpr):
    x0 = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    total = tl.full([XBLOCK, RBLOCK], 0, tl.float32)
    for roffset in range(0, rnumel, RBLOCK):
        r1 = roffset + tl.arange(0, RBLOCK)[None, :]
        total += tl.load(in_ptr0 + (r1 + 12*x0), (r1 < rnumel) & (x0 < xnumel), other=0.0)
    tl.store(out_ptr0 + (x0), tl.sum(total, 1)[:, None], x0 < xnumel)
''', device_str='cuda')

async_compile.wait(globals())
del async_compile


def call(args):
    arg0_1, arg1_1 = args
    args.clear()
    assert_size_stride(arg0_1, (12, 70), (70, 1))
    assert_size_stride(arg1_1, (1, 5), (5, 1))
    with torch.cuda._DeviceGuard(0):
        stream0 = get_raw_stream(0)
        buf0 = empty_strided_cuda((70, 12), (12, 1), torch.float32)
        triton_poi_0.run(arg0_1, buf0, 70, 12, grid=grid(70, 12), stream=stream0)
        buf1 = empty_strided_cuda((70, ), (1, ), torch.float32)
        triton_red_1.run(buf0, buf1, 70, 12, grid=grid(70), stream=stream0)
        buf2 = empty_strided_cuda((70, 5), (5, 1), torch.float32)
        extern_kernels.mm(reinterpret_tensor(buf1, (70, 1), (1, 1), 0), arg1_1, out=buf2)
    return (buf0, buf2)


def benchmark_compiled_module(times=10, repeat=10):
    from torch._dynamo.testing import rand_strided
    from torch._inductor.utils import print_performance
    arg0_1 = rand_strided((12, 70), (70, 1), device='cuda:0', dtype=torch.float32)
    arg1_1 = rand_strided((1, 5), (5, 1), device='cuda:0', dtype=torch.float32)
    return print_performance(lambda: call([arg0_1, arg1_1]), times=times, repeat=repeat)


def expected(x, w):
    return x.T, x.sum(0)[:, None] * w
