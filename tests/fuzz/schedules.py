"""Random schedules: any sequence of primitives, and the default space's own samples and mutations."""

from math import prod

from ray_msched.schedule import IllegalStep, Schedule
from ray_msched.schedule.launch import demands
from ray_msched.schedule.primitives.zeros import padded_dims
from ray_msched.schedule.state import LoopKind
from ray_msched.space import TuneContext, defaults, rewrites
from tests.fuzz.standalone import Failure

_FACTORS = (1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17, 24)
PATTERN_KINDS = {"use_variant", "slide", "cache_edges", "cache_unconverted"}
GPU_KINDS = {"bind", "pipeline", "tensorize"}
_MAX_WORK = 1_000_000  # stores run; recomputing under inner loops multiplies them
_MAX_COPIES = 16  # keeps each compile short


def rewrites_for(target):
    """Blocks short enough for these computations, and other processors' dot products in portable form."""
    quads = [rewrites.QuadIntegers(unsigned) for unsigned in (False, True) if target.kind == "cpu"]
    return [*defaults(target).rewrites, rewrites.BlockSoftmax(8), *quads]


def from_space(dag, target, rng):
    context = TuneContext(dag, target, seed=rng.getrandbits(32), rewrites=rewrites_for(target))
    sch = context.sample() or context.sample() or Schedule(dag)
    for _ in range(rng.choice((0, 0, 1, 3))):
        if mutated := context.mutate(sch.trace):
            sch = mutated[0]
    if raised := [error for error in context.errors.values() if "IllegalStep" not in error]:
        raise Failure("\n".join(raised))
    return sch


def from_primitives(dag, rng, is_gpu=False, is_tiled=False, target=None):
    """With a target, it starts from one of the variants, and takes the steps that pipelines need."""
    variants = (
        [
            each
            for each in TuneContext(dag, target, rewrites=rewrites_for(target)).variants()
            if not each.fault
        ]
        if target
        else []
    )
    while True:
        walk = (_GpuWalk if is_gpu else _TilingWalk if is_tiled else _Walk)(dag, rng)
        if variants:
            walk.for_patterns(rng.choice(variants), is_gpu)
        sch = walk.run()
        state = sch.state
        work = max(
            (prod(each.extent for each in state.outer_loops(s) + s.loops) for s in state.stages), default=0
        )
        if work < _MAX_WORK and (
            not is_gpu or all(_is_small(each, work) for each in demands(state).values())
        ):
            return sch


def _is_small(demand, work):
    """Each thread may repeat what is outside the thread loops."""
    fits = demand.threads <= 256 and max(demand.shared_bytes, demand.private_bytes) < 40_000
    return fits and work * demand.threads < 4 * _MAX_WORK


class _Walk:
    """Visits consumers first, in an order that lets most steps succeed, and strays from it at random."""

    def __init__(self, dag, rng):
        self.rng = rng
        self.sch = Schedule(dag, rng.getrandbits(32))
        self.state = self.sch.state
        self.plan = (
            (self.skip_zeros, 0.5),
            (self.cache_padding, 0.6),
            (self.skip_padding, 0.9),
            (self.compute_inline, 0.2),
            (self.compute_at, 0.55),
            (self.rewrite_layout, 0.25),
            (self.cache_write, 0.15),
            (self.cache_read, 0.25),
            (self.register_tile, 0.2),
            (self.fuse, 0.2),
            (self.split, 0.6),
            (self.split, 0.4),
            (self.reorder, 0.6),
            (self.rfactor, 0.15),
            (self.fuse, 0.25),
            (self.split, 0.2),
            (self.decompose_reduction, 0.25),
            (self.parallel, 0.4),
            (self.vectorize, 0.65),
            (self.unroll, 0.5),
            (self.unroll, 0.2),
            (self.reverse_compute_inline, 0.25),
            (self.reverse_compute_at, 0.7),
            (self.annotate, 0.03),
            (self.pad_storage, 0.2),
            (self.set_scope, 0.1),
        )

    def for_patterns(self, variant, is_gpu):
        if variant.dag is not self.sch.dag:
            self.sch.use_variant(variant.dag, variant.name)
        place = [step for step, _ in self.plan].index(self.compute_at)
        slides = [] if is_gpu else [(self.slide, 0.8)]
        plan = [
            (self.cache_edges, 0.3),
            (self.cache_unconverted, 0.1),
            *self.plan[:place],
            (self.under_a_row, 0.5),
        ]
        self.plan = [*plan, self.plan[place], *slides, *self.plan[place + 1 :], *slides]

    def under_a_row(self, stage):
        for reader in self.state.consumers(self.sch.get(stage))[:1]:
            self.sch.compute_at(
                stage,
                self.rng.choice(
                    self.sch.get_loops(self.sch.get_stage(self.state.root_of(reader)))[:2]
                    or [self.loop(stage)]
                ),
            )

    def slide(self, stage):
        self.sch.slide(stage)

    def cache_edges(self, stage):
        self.sch.cache_edges(stage, self.rng.randrange(2))

    def cache_unconverted(self, stage):
        self.sch.cache_unconverted(stage, 0, self.scope())

    def run(self):
        rng, visited = self.rng, set()
        deferred = {stage for stage in self.state.stages[1:] if not stage.is_reduction and rng.random() < 0.3}
        while len(visited) < 12 and (left := [s for s in self.state.stages if s not in visited]):
            stage = next((s for s in reversed(left) if s not in deferred), left[-1])
            visited.add(stage)
            for step, chance in self.plan:
                if rng.random() < chance and not stage.is_inlined:
                    self.attempt(step, stage)
                if rng.random() < 0.04:
                    self.attempt(rng.choice(self.plan)[0], rng.choice(self.state.created))
        return self.sch

    def attempt(self, step, stage):
        before = self.snapshot()
        try:
            step(self.sch.get_stage(stage))
        except IllegalStep as refusal:
            if self.snapshot() != before and step != self.register_tile:  # which is several steps
                raise Failure(f"a refused step changed the schedule: {refusal}") from None

    def snapshot(self):
        state = self.state
        fields = [
            (s.definition, *s.loops, s.point, s.guards, s.storage, s.scope, s.init_loop, s.is_transformed)
            for s in state.stages
        ]
        places = [state.attach_map.loop_of(stage) for stage in state.stages]
        return fields, places, dict(state.uses), dict(state.kinds), dict(state.owners)

    def loop(self, stage):
        loops = self.sch.get_loops(stage)
        if not loops:
            raise IllegalStep("it has no loops")
        return self.rng.choice(loops)

    def split(self, stage):
        rng, sch, loop = self.rng, self.sch, self.loop(stage)
        n, extent = rng.choice((2, 2, 2, 3)), sch.get(loop).extent
        factors = rng.choice(
            (
                lambda: [None, *rng.choices(_FACTORS, k=n - 1)],
                lambda: [None, sch.sample_categorical(rng.sample(_FACTORS, 3))],
                lambda: [rng.randint(1, 4), None],
                lambda: sch.sample_tile(loop, n),
                lambda: sch.sample_perfect_tile(loop, n, rng.choice((None, 8))),
                lambda: sch.sample_partitioned_tile(loop, n, 1, 2 - extent % 2),
            )
        )()
        sch.split(loop, factors)

    def fuse(self, stage):
        loops = self.sch.get_loops(stage)
        start = self.rng.randrange(max(len(loops) - 1, 1))
        self.sch.fuse(*loops[start : start + self.rng.choice((2, 2, 3))])

    def reorder(self, stage):
        rng, sch = self.rng, self.sch
        loops = sch.get_loops(stage)
        if rng.random() < 0.5:
            sch.reorder(*sch.sample_order([loop for loop in loops if rng.random() < 0.85]))
        else:  # a register tile: some spatial loops inside the reduction loops
            sch.reorder(*sorted(loops, key=lambda x: 1 if sch.get(x).is_reduction else rng.choice((0, 2))))

    def register_tile(self, stage):
        """Separate steps seldom make one, least of all one that is resumed under an outer reduction loop."""
        rng, sch = self.rng, self.sch
        every = sch.get_loops(stage)
        loops = [loop for loop in every if sch.get(loop).extent > 1]
        if not any(sch.get(loop).is_reduction for loop in loops):
            return
        outer, inner = [], []
        for loop in loops:
            pieces = sch.split(loop, [None, rng.randint(2, max(2, min(sch.get(loop).extent - 1, 21)))])
            outer.append(pieces[0])
            inner.append(pieces[1])
        lanes = inner.pop(rng.choice((-1, rng.randrange(len(inner)))))
        steps = [loop for loop in inner if sch.get(loop).is_reduction]
        rows = [loop for loop in inner if loop not in steps]
        rng.shuffle(outer)
        units = [loop for loop in every if loop not in loops]
        unrolled = rows[-1:] if rows and sch.get(rows[-1]).extent <= 6 else []
        sch.reorder(*units, *outer, *(row for row in rows if row not in unrolled), *steps, *unrolled, lanes)
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(lanes)

    def parallel(self, stage):
        self.sch.parallel(self.likely(stage, 0))

    def vectorize(self, stage):
        self.sch.vectorize(self.likely(stage, -1))

    def likely(self, stage, position):
        anywhere = self.loop(stage)
        return anywhere if self.rng.random() < 0.1 else self.sch.get_loops(stage)[position]

    def unroll(self, stage):
        sch, state = self.sch, self.state
        serial = [loop for loop in sch.get_loops(stage) if sch.get(loop) not in state.kinds]
        loop = serial[-1] if serial and self.rng.random() < 0.7 else self.loop(stage)
        copies = prod(each.extent for each, kind in state.kinds.items() if kind is LoopKind.UNROLLED)
        if copies * sch.get(loop).extent <= _MAX_COPIES:
            sch.unroll(loop)

    def compute_at(self, stage):
        rng, sch, state = self.rng, self.sch, self.state
        if rng.random() < 0.3:
            return sch.compute_at(stage, sch.sample_compute_location(stage))
        host = rng.choice(state.consumers(sch.get(stage)) or state.stages)
        if rng.random() < 0.4:
            host = state.root_of(host)
        return sch.compute_at(stage, self.loop(sch.get_stage(host)))

    def reverse_compute_at(self, producer):
        loop = self.loop(producer) if self.rng.random() < 0.7 else self.likely(producer, 0)
        self.sch.reverse_compute_at(self.consumer(producer), loop)

    def reverse_compute_inline(self, producer):
        self.sch.reverse_compute_inline(self.consumer(producer))

    def consumer(self, stage):
        return self.sch.get_stage(
            self.rng.choice(self.state.consumers(self.sch.get(stage)) or self.state.stages)
        )

    def skip_zeros(self, stage):
        self.sch.skip_zeros(stage)

    def skip_padding(self, stage):
        self.sch.skip_padding(stage, self.rng.choice([*padded_dims(self.state, self.sch.get(stage))] or [0]))

    def cache_padding(self, stage):
        self.sch.cache_padding(stage)

    def compute_inline(self, stage):
        self.sch.compute_inline(stage)

    def cache_read(self, stage):
        count = len(self.sch.get(stage).definition.sources)
        self.sch.cache_read(stage, self.rng.randrange(max(count, 1)), self.scope())

    def cache_write(self, stage):
        self.sch.cache_write(stage, self.scope())

    def scope(self):
        return self.rng.choice(("register", "register", "stack", "global"))

    def rewrite_layout(self, stage):
        self.sch.rewrite_layout(stage)

    def rfactor(self, stage):
        loops = [loop for loop in self.sch.get_loops(stage) if self.sch.get(loop).is_reduction]
        self.sch.rfactor(self.rng.choice(loops) if loops else self.loop(stage))

    def decompose_reduction(self, stage):
        self.sch.decompose_reduction(stage, self.loop(stage))

    def annotate(self, stage):
        self.sch.annotate(stage, self.rng.choice((4, "l0", 'a "note"\n')), key="note")

    def pad_storage(self, stage):
        self.sch.pad_storage(stage, self.rng.choice((1, 4, 8)))

    def set_scope(self, stage):
        self.sch.set_scope(stage, self.scope())


class _TilingWalk(_Walk):
    def __init__(self, dag, rng):
        super().__init__(dag, rng)
        self.plan = ((self.register_tile, 1), (self.decompose_reduction, 0.2), (self.parallel, 0.3))


class _GpuWalk(_Walk):
    def __init__(self, dag, rng):
        super().__init__(dag, rng)
        marks = [step for step, _ in self.plan].index(self.parallel)
        binds = [
            (self.split_off_lanes, 0.4),
            *[(self.bind, 0.75)] * 3,
            (self.bind_lanes, 0.5),
            (self.pipeline, 0.7),
        ]
        plan = ((self.set_scope, 0.7), *self.plan[:marks], *binds, *self.plan[marks:])
        self.plan = [(step, chance) for step, chance in plan if step != self.register_tile]

    def scope(self):
        return self.rng.choice(("shared", "shared", "shared", "register"))

    def bind(self, stage):
        self.sch.bind(self.loop(stage), self.rng.choice(("block", "thread", "thread", "vthread")))

    def split_off_lanes(self, stage):
        self.sch.split(self.likely(stage, -1), [None, self.rng.choice((2, 8, 32, 64))])

    def bind_lanes(self, stage):
        self.sch.bind(self.likely(stage, -1), "thread")

    def pipeline(self, stage):
        self.sch.pipeline(self.loop(stage), self.rng.choice((2, 2, 3)))

    def compute_at(self, stage):
        """Random places seldom fall on a pipelined loop."""
        nests = [
            self.state.outer_loops(each) + each.loops for each in self.state.consumers(self.sch.get(stage))
        ]
        for loop in (loop for nest in nests for loop in nest if loop in self.state.depths):
            if self.rng.random() < 0.7:
                host = self.state.owner(loop)
                return self.sch.compute_at(
                    stage, self.sch.get_loops(self.sch.get_stage(host))[host.loops.index(loop)]
                )
        return super().compute_at(stage)
