"""Scheduling a step's graph, which makes a program of it."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from gradtx.backends.differentiable.kernels import DifferentiableKernels
from gradtx.backends.eager import TorchScalars
from gradtx.backends.foreach.launch import Foreach
from gradtx.backends.llvm.launch import LlvmKernels
from gradtx.backends.llvm.scalars import LlvmScalars
from gradtx.backends.table import Kernels, ScalarBackend
from gradtx.backends.triton.launch import TritonKernels
from gradtx.backends.triton.scalars import TritonScalars
from gradtx.core.cache import Cache
from gradtx.core.tensors.device import CPU
from gradtx.graph.tracer import building
from gradtx.program.batching import in_batches
from gradtx.program.choice import Backend, Target
from gradtx.program.cutting import early_values
from gradtx.program.layout import StateLayout, TableLayout
from gradtx.program.passes import Ending, Goal, Pass
from gradtx.program.program import DirectCall, Measuring, Program, Task
from gradtx.program.scalar_schedule import ScalarSchedule
from gradtx.recording import queries
from gradtx.recording.step_graph import LeafValues, OpaqueCall, Reduction, StepGraph
from gradtx.recording.temporaries import PATTERN, POSITIONS, RESULT, Temporary, fed_to, result_of
from gradtx.routing.route import Route
from gradtx.step import plan as p


def program_for(
    route: Route,
    graph: StepGraph,
    state: StateLayout,
    target: Target,
    ending: Ending,
    on_device: frozenset[Hashable] = frozenset(),
) -> Program:
    """The program of a graph, for steps at which the inputs `on_device` are tensors there."""

    def make() -> Program:
        with building():
            return _scheduled(graph, state, target, ending, on_device)

    programs: Cache[Program] = route.derived("programs", lambda: Cache(32))
    return programs.get((graph, state, target, ending, on_device), make)


def _backends(backend: Backend, device: torch.device) -> tuple[ScalarBackend, Kernels | None]:
    if backend == "llvm":
        on_cpu = LlvmScalars()
        return on_cpu, LlvmKernels(on_cpu.layout)
    if backend == "triton":
        on_gpu = TritonScalars(device)
        return on_gpu, TritonKernels(on_gpu.layout, device)
    return TorchScalars(device), DifferentiableKernels(device) if backend == "torch" else None


def _kept_on_device(plan: p.Plan, target: Target) -> set[Hashable]:
    """The state's scalars that live on the device, whatever they depend on.

    A CUDA graph's replays go on without the host. Triton does all scalar work in one launch, so the
    host keeps only what it has a use for: flags, and the steps of schedules that it evaluates.
    """
    found: set[Hashable] = set()
    for on in plan.stages.values():
        is_used = on.stage.opens or on.stage.branches_on or on.called or on.previews
        if target.capturable or (target.backend == "triton" and not is_used):
            found.update([p.Scalar(on.stage.name, stored.name, "held") for stored in on.stored])
    return found


def _table_layout(graph: StepGraph, state: StateLayout, ending: Ending) -> TableLayout:
    plan = graph.plan
    layout = TableLayout(len(plan.paths), state)
    if ending != "step":
        layout.add(RESULT, range(len(plan.paths)))
    for call in [one.call for one in graph.opaque_calls]:
        for key in fed_to(call):
            layout.add(Temporary(call.on.stage.name, key), call.on.places)
        if not call.measures:
            layout.add(result_of(call), call.on.places)
    for name, on in plan.stages.items():
        for tree in on.stage.inputs_of("tree"):
            layout.add(Temporary("", p.TreeInput(name, tree)), on.places)
        if ending != "step":
            for slot in on.slots:
                layout.add(Temporary("", p.Slot(name, slot)), on.places)
    with_reduced: dict[LeafValues, list[int]] = {}
    for i, pair in enumerate(graph.leaves):
        for values in [values for values in pair if values.shapes]:
            with_reduced.setdefault(values, []).append(i)
    for values, leaves in with_reduced.items():
        work, shape = graph.on_elements(values.values()), plan.forms[leaves[0]].real_shape
        early = [Temporary("", value) for value in early_values(work, values, shape)]
        for temporary in (*values.sums, *early):
            layout.add(temporary, leaves)
    return layout


def _by_rows(graph: StepGraph, ending: Ending) -> tuple[dict[int, bool], list[int]]:
    """See `Program.by_rows` and `positioned`."""
    leaves = sorted(queries.steps_by_rows(graph)) if ending != "update" else []
    kinds = {graph.leaves[i][True] for i in leaves}
    scaled = {kind for kind in kinds if ending == "step" and queries.only_scales(graph, kind)}
    positioned = {kind for kind in kinds if queries.reads_positions(graph, kind)}
    # A 16-bit parameter is not added to, since its update would be rounded twice.
    wide = {i for i in leaves if graph.plan.forms[i].dtype.to_real().itemsize >= 4}
    by_rows = {i: i in wide and graph.leaves[i][True] in scaled for i in leaves}
    return by_rows, [i for i in leaves if graph.leaves[i][True] in positioned]


def _scheduled(
    graph: StepGraph,
    state: StateLayout,
    target: Target,
    ending: Ending,
    on_device: frozenset[Hashable],
) -> Program:
    plan, layout = graph.plan, _table_layout(graph, state, ending)
    by_rows, positioned = _by_rows(graph, ending)
    patterned = [
        i for on in plan.stages.values() if p.PATTERN in on.tensors.values() for i in on.places
    ]
    layout.add(PATTERN, patterned)
    layout.add(POSITIONS, positioned)

    backend, kernels = _backends(target.backend, plan.device)
    differentiable = target.backend == "torch"
    host_backend = None if target.host is None else _backends(target.host, CPU)[0]
    on_device = on_device | _kept_on_device(plan, target)
    scalars = ScalarSchedule(graph, layout, backend, host_backend, on_device, target.reads_flags)
    # For wrap, users' code runs before the state is written, and addresses may change.
    by_torch = ending == "transform"
    host = scalars.host(by_torch, sends=target.backend == "triton")

    def pass_(goal: Goal, call: p.MethodCall | None, takes: Hashable = None) -> Pass:
        return Pass(goal, call, graph, layout, kernels, differentiable, takes)

    tasks: list[Task | None] = [scalars.work(0)]
    for n, node in enumerate(graph.barriers, 1):
        if isinstance(node.op, Reduction):
            tasks.append(Measuring(node.results, pass_("measure", node.op.call, node.op.key)))
        elif isinstance(node.op, OpaqueCall):
            call = node.op.call
            parts = node.results if call.measures else ()
            tasks.append(DirectCall(node.op, parts, pass_("feed", call, call.key)))
        else:
            tasks.append(node)
        tasks.append(scalars.work(n))
    arranged = in_batches(plan, [task for task in tasks if task is not None], pass_(ending, None))
    home = scalars.home(plan.device, by_torch)
    changed = [*home.changed, *(host.home.changed if host else ())]
    return Program(
        graph=graph,
        layout=layout,
        ending=ending,
        differentiable=differentiable,
        scalars=home,
        host=host,
        kernels=kernels,
        foreach=Foreach(plan.device, host.values if host else ()),
        tasks=arranged.tasks,
        batches=arranged.batches,
        last=arranged.last,
        calls=arranged.calls,
        patterned=patterned,
        by_rows=by_rows,
        positioned=set(positioned),
        written=queries.written_slots(graph),
        stored=[place for _, places in changed for place in places],
    )
