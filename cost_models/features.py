"""The columns of a candidate's feature matrix, which has one row per store.

Counts and sizes are stored as `log2(1 + x)`; shares and flags as they are. Any change to a name, to
the order or to a meaning takes a new version, because saved weights depend on all three.
"""

FEATURE_VERSION = 1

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
)
