"""The passes that take a launch to Mosaic GPU, in order."""

from dataclasses import replace

from max_evol.compiler.backends.mosaic_gpu.accumulators import (
    mark_accumulating_loops,
    scope_accumulators,
)
from max_evol.compiler.backends.mosaic_gpu.alignment import align_copies
from max_evol.compiler.backends.mosaic_gpu.assign_layouts import assign_layouts
from max_evol.compiler.backends.mosaic_gpu.async_products import (
    scope_split_products,
    split_products,
)
from max_evol.compiler.backends.mosaic_gpu.block_mapping import map_programs_to_blocks
from max_evol.compiler.backends.mosaic_gpu.clusters import (
    expose_tile_axes,
    find_shared_tiles,
    form_clusters,
)
from max_evol.compiler.backends.mosaic_gpu.early_loads import hoist_small_loads
from max_evol.compiler.backends.mosaic_gpu.flat_refs import choose_flat_refs, flatten_refs
from max_evol.compiler.backends.mosaic_gpu.hazards import order_accesses
from max_evol.compiler.backends.mosaic_gpu.overlap import overlap_products
from max_evol.compiler.backends.mosaic_gpu.pipeline import (
    drop_unused_buffers,
    init_row_barriers,
    mark_conditional_buffers,
    pipeline_loads,
)
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel, GpuOptions
from max_evol.compiler.backends.mosaic_gpu.strategies import STRATEGIES, lower_other
from max_evol.compiler.backends.mosaic_gpu.support import refuse_missing_operations
from max_evol.compiler.backends.mosaic_gpu.tma_stores import drain_stores
from max_evol.compiler.backends.mosaic_gpu.turning import turn_small_arrays
from max_evol.compiler.backends.mosaic_gpu.vector_lengths import choose_vector_lengths
from max_evol.compiler.backends.mosaic_gpu.warp_specialize import (
    branch_on_role,
    split_off_producer,
    take_turns,
)
from max_evol.compiler.backends.mosaic_gpu.wgmma import fuse_accumulators, refuse_old_ptxas
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.passes.accesses import choose_strategies, lower_accesses, name_tile_starts
from max_evol.compiler.passes.annotations import mark_nan_propagation
from max_evol.compiler.passes.argmax import expand_argmax
from max_evol.compiler.passes.branches import inline_decided_branches
from max_evol.compiler.passes.cleanup import (
    fold_constants,
    hoist_program_ids,
    remove_dead_code,
    share_subexpressions,
)
from max_evol.compiler.passes.coarsening import coarsen_loops
from max_evol.compiler.passes.fills import drop_fills
from max_evol.compiler.passes.integer_widths import require_32_bits
from max_evol.compiler.passes.mask_skipping import skip_true_masks
from max_evol.compiler.passes.program_mapping import BANDED
from max_evol.compiler.passes.redundant_loads import share_loads
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.passes.scales import fold_scales
from max_evol.compiler.passes.wrapped_indices import mask_wrapped_indices


def run_passes(launch: Launch, options: GpuOptions, run: PassRunner) -> GpuKernel:
    launch = run(inline_decided_branches, launch)
    if options.multicast and (exposed := run(expose_tile_axes, launch)) is not launch:
        # Bands keep the reuse in the L2 cache that the source's swizzle was for.
        launch, options = exposed, replace(options, grid_order=options.grid_order or BANDED)
    launch = run(expand_argmax, launch)
    launch = run(mask_wrapped_indices, launch)
    launch = run(share_loads, launch)
    if options.drop_fill:
        launch = run(drop_fills, launch)
    if options.coarsening > 1:
        launch = run(coarsen_loops, launch, options.coarsening)
    if options.fold_scales:
        launch = run(fold_scales, launch)

    kernel = run(GpuKernel, launch, options)
    body = kernel.body
    run(turn_small_arrays, kernel)
    run(choose_flat_refs, kernel)
    run(name_tile_starts, kernel)
    run(mark_nan_propagation, kernel)
    if not kernel.has_matrices:
        run(choose_vector_lengths, kernel)
    run(refuse_missing_operations, kernel)
    run(order_accesses, kernel)
    run(flatten_refs, kernel)
    run(choose_strategies, kernel, STRATEGIES)
    run(lower_accesses, kernel, lower_other)
    if options.skip_masks:
        run(skip_true_masks, body, kernel.builder)
    run(fuse_accumulators, body)
    run(require_32_bits, kernel, "the Mosaic GPU target has no 64-bit arithmetic")

    run(assign_layouts, kernel)
    run(align_copies, kernel)
    run(hoist_program_ids, body, kernel.names)
    run(find_shared_tiles, kernel)
    if options.multicast:
        run(form_clusters, kernel)
    run(map_programs_to_blocks, kernel)
    run(share_subexpressions, body)
    run(remove_dead_code, body)

    run(hoist_small_loads, kernel)
    run(mark_conditional_buffers, kernel)
    run(mark_accumulating_loops, kernel)
    if options.async_products:
        run(split_products, kernel)
    if options.warpgroups == 1:
        run(pipeline_loads, kernel)
    else:
        producer = run(split_off_producer, kernel)
        if options.overlap_products:
            run(overlap_products, kernel)
        if options.take_turns and options.computing == 2 and kernel.is_interpretable:
            run(take_turns, kernel)
    run(scope_accumulators, kernel)
    if options.async_products:
        run(scope_split_products, kernel)
    run(drain_stores, kernel)
    if options.warpgroups > 1:
        run(branch_on_role, kernel, producer)
    run(init_row_barriers, kernel)
    run(refuse_old_ptxas, kernel)
    run(fold_constants, body)
    run(remove_dead_code, body)
    run(drop_unused_buffers, kernel)
    return kernel
