"""The columns of a candidate's feature matrix, which has one row per store.

Counts and sizes are stored as `log2(1 + x)`; shares and flags as they are. Saved weights depend on
each column's place and meaning, so a new version only adds columns at the end.
"""

FEATURE_VERSION = 3

# The first operands by traffic, zero-padded. The buffer that is written comes first.
BUFFER_SLOTS = 3
_PER_BUFFER = ("bytes", "accesses", "vector_stride", "run_bytes", "l1_traffic", "l2_traffic")

FEATURE_NAMES: tuple[str, ...] = (
    # A roofline estimate of this store's share of one call, in cycles of wall time.
    "compute_cycles",
    "memory_cycles",
    "overhead_cycles",
    # Work
    "iterations",
    "arithmetic_ops",
    "costly_ops",
    "conditions",
    "recomputation",
    "is_reduction",
    # The innermost tile
    "vector_extent",
    "lane_use",
    "tile_rows",
    "tile_vectors",
    "tile_loads",
    "tile_gathers",
    "accumulators",
    "accumulation_length",
    "unrolled_statements",
    "inner_loop_extent",
    "tails",
    "tail_waste",
    # The nest
    "loop_count",
    "outer_iterations",
    "parallel_extent",
    "thread_use",
    "allocation_bytes",
    "l1_footprint",
    "l2_footprint",
    *(f"buffer{slot}_{name}" for slot in range(BUFFER_SLOTS) for name in _PER_BUFFER),
    # The hardware
    "threads",
    "vector_bytes",
    "vector_registers",
    "l1_bytes",
    "l2_bytes",
    # Version 2 begins here.
    "edge_slowdown",
    "unrolled_steps",
    "misaligned_loads",
    "is_resumed",
    "exchanged_bytes",
    "shared_lines",
    # A GPU; all zero on a processor. There, "threads" above counts multiprocessors.
    "is_gpu",
    "blocks",
    "block_threads",
    "virtual_threads",
    "reducing_threads",
    "thread_registers",
    "shared_bytes",
    "resident_warps",
    "waves",
    "pipeline_depth",
    "shared_wavefronts",
    "bank_conflicts",
    "global_sectors",
    "coalescing",
    "uses_tensor_cores",
    # Version 3 begins here. All are zero on a GPU.
    "lanes",
    "narrowest_item",
    "statement_cycles",
    "reads",
    "conversions",
    "indirect_reads",
    "spills",
    "foreign_bytes",
    "set_conflicts",
    "step_bytes",
    "tile_stores",
    "parallel_loops",
    "code_size",
    "step_cycles",
    "divided_lanes",
    "divided_rows",
    "tested_lanes",
    "tested_rows",
    "tested_share",
    "stores",
    "input_bytes",
    "uses_dot_products",
    "folds_lanes",
    "is_output",
    "is_attached",
    "is_sliding",
    "is_sequential",
    "is_cold",
)

# Shares and flags, which are stored as they are.
PLAIN_FEATURES = (
    "is_reduction",
    "lane_use",
    "tail_waste",
    "thread_use",
    "edge_slowdown",
    "is_resumed",
    "is_gpu",
    "coalescing",
    "uses_tensor_cores",
    "tested_share",
    *FEATURE_NAMES[FEATURE_NAMES.index("uses_dot_products") :],
)
COLUMNS_BY_VERSION = {
    1: FEATURE_NAMES.index("edge_slowdown"),
    2: FEATURE_NAMES.index("lanes"),
    3: len(FEATURE_NAMES),
}
