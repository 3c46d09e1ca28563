"""The annotations through which the built-in rules, mutators and postprocs speak to each other."""

PARALLEL = "parallel"  # iterations per thread to aim for in the outer loop; 0 for one thread
VECTORIZE = "vectorize"
UNROLL = "unroll"  # the most statements that unrolling reduction loops may make
PACK = "pack"  # a copy to be stored in its reader's order
IN_PARTS = "in_parts"  # a copy that is too large to be made whole
CUSTOM_RULE = "schedule_rule"  # the name of a function of ApplyCustomRule's
THREADS = "threads"  # marks the decision that shapes a GPU's block
FETCH = "fetch"  # a shared stage that all the threads of a block are to fill
TENSORIZE = "tensorize"
SLIDE = "slide"  # a stage of a pipeline, to be given a sliding window if its place allows
WIDEN = "widen"  # whether a narrow constant is packed in the type that the arithmetic takes
