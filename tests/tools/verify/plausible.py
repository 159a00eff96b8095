"""Sources, each with faults that a person who ports it might make, as edits of its text."""

import textwrap
from typing import NamedTuple

HEADER = """import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
MODEL = """
class Model(torch.nn.Module):
    forward = staticmethod(run)

def get_inputs():
    return {}
"""


class FaultySource(NamedTuple):
    text: str
    faults: dict[str, tuple[str, str]]


def source(text, inputs, **faults):
    return FaultySource(HEADER + textwrap.dedent(text) + MODEL.format(inputs), faults)


def by_row(parameters, body, launcher):
    """A kernel with a program for each row `x` of its first argument."""
    kernel = f"""
    @triton.jit
    def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr{parameters}):
        row, i = tl.program_id(0), tl.arange(0, BLOCK)
        at, live = row * n + i, i < n
        x = tl.load(x_ptr + at, mask=live, other=0)

    def launch(x, out, *more):
        n = x.shape[-1]
        kernel[(x.numel() // n,)](x, out, n, triton.next_power_of_2(n), *more)
        return out
    """
    head, tail = textwrap.dedent(kernel).split("\n\n")
    return (
        f"{head}{textwrap.indent(textwrap.dedent(body), '    ')}\n{tail}{textwrap.dedent(launcher)}"
    )


SOURCES = {
    "smoothed_loss": source(
        by_row(
            ", labels, ignore, smoothing, z_loss",
            """
            x = tl.where(live, x, -float("inf"))
            label = tl.load(labels + row)
            lse = tl.max(x) + tl.log(tl.sum(tl.exp(x - tl.max(x))))
            loss = (1 - smoothing) * (lse - tl.sum(tl.where(i == label, x, 0)))
            uniform = smoothing * (lse - tl.sum(tl.where(live, x, 0)) / n)
            z = z_loss * lse * lse
            tl.store(out_ptr + row, tl.where(label != ignore, loss + uniform + z, 0))
            """,
            """
            def run(x, labels, ignore=-100, smoothing=0.0, mean=False, *, z_loss=0.0):
                losses = launch(x, x.new_empty(len(x)), labels, ignore, smoothing, z_loss)
                return losses.sum() / (labels != ignore).sum().clamp(min=1) if mean else losses
            """,
        ),
        "[torch.randn(12, 40), torch.randint(40, (12,))]",
        smooths_ignored_rows=("loss + uniform + z, 0)", "loss + z, 0) + uniform"),
        z_loss_of_ignored_rows=("loss + uniform + z, 0)", "loss + uniform, 0) + z"),
        counts_ignored_rows=("(labels != ignore).sum().clamp(min=1)", "len(x)"),
    ),
    "two_options": source(
        by_row(
            ", limit, CAP: tl.constexpr, SHIFT: tl.constexpr",
            """
            if SHIFT:
                x += 1
            if CAP:
                x = limit * libdevice.tanh(x / limit)
            tl.store(out_ptr + at, x * 2, mask=live)
            """,
            """
            def run(x, cap=False, shift=False):
                return launch(x, torch.empty_like(x), 3.0, cap, shift)
            """,
        ),
        "[torch.randn(6, 40)]",
        shifts_after_the_cap=("tanh(x / limit)", "tanh((x - SHIFT) / limit) + SHIFT"),
    ),
    "two_tables": source(
        by_row(
            ", slots, lengths, table",
            """
            slot, length = tl.load(slots + row), tl.load(lengths + row)
            mean = tl.sum(tl.where(i < length, x, 0)) / tl.maximum(length, 1)
            weight = tl.load(table + slot, mask=slot != -1, other=0)
            y = tl.where(slot == -1, 0, tl.where(length == 0, 7, mean * weight))
            tl.store(out_ptr + row, y)
            """,
            """
            def run(x, slots, lengths, table):
                return launch(x, x.new_empty(len(x)), slots, lengths, table)
            """,
        ),
        "[torch.randn(12, 40), torch.randint(9, (12,)), torch.randint(1, 20, (12,)),"
        " torch.randn(9)]",
        the_other_guard_wins=(
            "slot == -1, 0, tl.where(length == 0, 7,",
            "length == 0, 7, tl.where(slot == -1, 0,",
        ),
    ),
    "positions": source(
        by_row(
            ", positions",
            """
            angle = tl.load(positions + row).to(tl.float32) * tl.exp(-9.2 * i / n)
            tl.store(out_ptr + at, x * tl.cos(angle), mask=live)
            """,
            """
            def run(x, positions):
                return launch(x, torch.empty_like(x), positions)
            """,
        ),
        "[torch.randn(6, 32).bfloat16(), torch.randint(100, (6,))]",
        in_the_datas_type=("row).to(tl.float32)", "row).to(x.dtype).to(tl.float32)"),
    ),
    "counts": source(
        by_row(
            "",
            """
            tl.store(out_ptr + at, tl.cumsum(x), mask=live)
            """,
            """
            def run(x):
                return launch(x, torch.empty_like(x))
            """,
        ),
        "[torch.randint(9, (6, 40), dtype=torch.int32)]",
        sums_in_floats=("tl.cumsum(x)", "tl.cumsum(x.to(tl.float32)).to(tl.int32)"),
    ),
    "dequantise": source(
        by_row(
            ", zeros",
            """
            zero = tl.load(zeros + row)
            tl.store(out_ptr + at, (x.to(tl.int32) - zero).to(tl.float32) * 0.1, mask=live)
            """,
            """
            def run(x, zeros):
                return launch(x, torch.empty(x.shape, device=x.device), zeros)
            """,
        ),
        "[torch.randint(-50, 50, (6, 40)).char(), torch.randint(-8, 8, (6,)).char()]",
        subtracts_in_8_bits=("x.to(tl.int32) - zero", "x - zero"),
    ),
    "square": source(
        by_row(
            ", w_ptr, rows",
            """
            w = tl.load(w_ptr + i, mask=live, other=0)
            tl.store(out_ptr + at, (x - tl.sum(x) / n) * w, mask=live)
            """,
            """
            def run(x, w):
                return launch(x, torch.empty_like(x), w, len(x))

            SIZE = 32
            """,
        ),
        "[torch.randn(SIZE, SIZE), torch.randn(SIZE)]",
        divides_by_the_rows=("tl.sum(x) / n", "tl.sum(x) / rows"),
    ),
    "batch_of_one": source(
        by_row(
            ", gains, steps",
            """
            tl.store(out_ptr + at, x * tl.load(gains + row // steps * n + i, mask=live), mask=live)
            """,
            """
            def run(x, gains):
                return launch(x, torch.empty_like(x), gains, x.shape[1])
            """,
        ),
        "[torch.randn(1, 6, 40), torch.randn(1, 40)]",
        takes_the_first_gains=("row // steps * n + i", "i"),
    ),
    "grouped_heads": source(
        by_row(
            ", keys, group",
            """
            key = tl.load(keys + row // group * n + i, mask=live, other=0)
            tl.store(out_ptr + row, tl.sum(x * key))
            """,
            """
            def run(q, keys):
                return launch(q, q.new_empty(len(q)), keys, len(q) // len(keys))
            """,
        ),
        "[torch.randn(4, 40), torch.randn(4, 40)]",
        interleaves_the_groups=("row // group", "row % (tl.num_programs(0) // group)"),
    ),
    "layer_norm": source(
        by_row(
            ", eps",
            """
            mean = tl.sum(x) / n
            centred = tl.where(live, x - mean, 0)
            variance = tl.sum(centred * centred) / n
            tl.store(out_ptr + at, centred / tl.sqrt(variance + eps), mask=live)
            """,
            """
            def run(x):
                return launch(x, torch.empty_like(x), 1e-5)
            """,
        ),
        "[torch.randn(6, 64)]",
        one_pass=("tl.sum(centred * centred) / n", "tl.sum(x * x) / n - mean * mean"),
        epsilon_outside=("variance + eps), ", "variance + 1e-10), "),
        counts_the_padding=("tl.where(live, x - mean, 0)", "x - mean"),
    ),
    "activations": source(
        by_row(
            "",
            """
            x = x.to(tl.float32)
            gelu = 0.5 * x * (1 + tl.erf(x * 0.70710678))
            tl.store(out_ptr + at, gelu, mask=live)
            tl.store(out_ptr + tl.num_programs(0) * n + at, libdevice.expm1(-tl.abs(x)), mask=live)
            """,
            """
            def run(x):
                return launch(x, x.new_empty(2, *x.shape)).unbind()
            """,
        ),
        "[torch.randn(16, 64).half()]",
        tanh_for_erf=(
            "tl.erf(x * 0.70710678)",
            "libdevice.tanh(0.79788456 * (x + 0.044715 * x * x * x))",
        ),
    ),
    "optional_weight": source(
        by_row(
            ", weight",
            """
            total = n * 1.0
            if weight is not None:
                w = tl.load(weight + i, mask=live, other=0)
                x, total = x * w, tl.sum(w)
            tl.store(out_ptr + row, tl.sum(x) / total)
            """,
            """
            def run(x, weight=None):
                return launch(x, x.new_empty(len(x)), weight)
            """,
        ),
        "[torch.randn(6, 40)]",
        weighs_twice=("x * w,", "x * w * w,"),
    ),
    "first_maximum": source(
        by_row(
            "",
            """
            x = tl.where(live, x, -float("inf"))
            tl.store(out_ptr + row, tl.min(tl.where(x == tl.max(x), i, n)))
            """,
            """
            def run(x):
                return launch(x, x.new_empty(len(x), dtype=torch.int32))
            """,
        ),
        "[torch.randn(3, 500)]",
        takes_the_last=("tl.min(tl.where(x == tl.max(x), i, n))", "tl.max((x == tl.max(x)) * i)"),
    ),
    "quantise": source(
        by_row(
            "",
            """
            scale = tl.maximum(tl.max(tl.abs(x)), 1e-8) / 127
            tl.store(out_ptr + at, libdevice.rint(x / scale).to(tl.int8), mask=live)
            """,
            """
            def run(x):
                return launch(x, torch.empty_like(x, dtype=torch.int8))
            """,
        ),
        "[torch.randn(6, 40)]",
        rounds_halves_up=("libdevice.rint(x / scale)", "tl.floor(x / scale + 0.5)"),
        adds_the_epsilon=("tl.maximum(tl.max(tl.abs(x)), 1e-8)", "(tl.max(tl.abs(x)) + 1e-8)"),
    ),
    "segments": source(
        """
        @triton.jit
        def kernel(x_ptr, offsets, out_ptr, n):
            start = tl.load(offsets + tl.program_id(0))
            end = tl.load(offsets + tl.program_id(0) + 1)
            total = tl.zeros((16,), tl.float32)
            for first in range(start, end, 16):
                at = first + tl.arange(0, 16)
                total += tl.load(x_ptr + at, mask=at < end, other=0)
            tl.store(out_ptr + tl.program_id(0), tl.sum(total))

        def run(x, offsets):
            out = x.new_empty(len(offsets) - 1)
            kernel[(len(out),)](x, offsets, out, len(x))
            return out
        """,
        "[torch.randn(90), torch.tensor([0, 20, 33, 70, 90], dtype=torch.int32)]",
        ends_with_the_array=(
            "    total = tl.zeros",
            "    end = tl.where(tl.program_id(0) == tl.num_programs(0) - 1, n, end)\n"
            "    total = tl.zeros",
        ),
        bounds_a_segment=("range(start, end, 16)", "range(start, tl.minimum(end, start + 64), 16)"),
    ),
    "padded_rows": source(
        """
        @triton.jit
        def kernel(x_ptr, w_ptr, lengths, out_ptr, n, N: tl.constexpr):
            row, i, j = tl.program_id(0), tl.arange(0, N), tl.arange(0, 16)
            live = i[:, None] < tl.load(lengths + row)
            w = tl.load(w_ptr + (row * n + i[:, None]) * 16 + j, mask=live, other=0)
            x = tl.load(x_ptr + j[:, None] * 16 + j)
            tl.store(out_ptr + row * 16 + j, tl.sum(tl.dot(w, x), 0))

        def run(x, cache, lengths):
            out, n = x.new_empty(len(cache), 16), cache.shape[1]
            kernel[(len(cache),)](x, cache, lengths, out, n, max(triton.next_power_of_2(n), 16))
            return out
        """,
        "[torch.randn(16, 16), torch.randn(3, 40, 16), torch.randint(1, 9, (3,))]",
        multiplies_by_the_mask=("mask=live, other=0)", "mask=i[:, None] < n, other=0) * live"),
    ),
    "cache_write": source(
        by_row(
            ", slots",
            """
            tl.store(out_ptr + tl.load(slots + row) * n + i, x * 2, mask=live)
            """,
            """
            def run(x, cache, slots):
                return launch(x, cache, slots)
            """,
        ),
        "[torch.randn(6, 40), torch.randn(9, 40), torch.arange(6)]",
        takes_the_slots_in_order=("tl.load(slots + row) * n", "(tl.load(slots) + row) * n"),
    ),
    "histogram": source(
        by_row(
            "",
            """
            tl.atomic_add(out_ptr + x, 1, mask=live)
            """,
            """
            def run(x, counts):
                return launch(x, counts)
            """,
        ),
        "[torch.randint(9, (6, 40)), torch.zeros(9, dtype=torch.int32)]",
        starts_from_zero=("launch(x, counts)", "launch(x, counts.zero_())"),
    ),
    "scaled_maximum": source(
        by_row(
            ", scale",
            """
            tl.store(out_ptr + row, tl.max(tl.where(live, x * scale, -float("inf"))))
            """,
            """
            def run(x, scale):
                return launch(x, x.new_empty(len(x)), scale)
            """,
        ),
        "[torch.randn(6, 40), 0.5]",
        scales_after_the_maximum=('x * scale, -float("inf")))', 'x, -float("inf"))) * scale'),
    ),
    "launcher_branch": source(
        by_row(
            ", scale",
            """
            tl.store(out_ptr + at, x * scale, mask=live)
            """,
            """
            def run(x):
                return launch(x, torch.empty_like(x), scale_for(x.shape[1]))

            def scale_for(n):
                if n <= 2048:
                    return 0.5
                return 0.25 if n <= 8192 else 0.125
            """,
        ),
        "[torch.randn(6, 40)]",
        skips_the_middle=("0.25 if n <= 8192 else 0.125", "0.125"),
        skips_the_last=("0.25 if n <= 8192 else 0.125", "0.25"),
    ),
}
