"""A part of a leaf's work as a job: in which order to walk it, and how each tensor lies."""

from __future__ import annotations

from collections.abc import Hashable

from gradtx.backends.table import Job, ScalarEntry, Strided, dense_strides
from gradtx.graph.nodes import Port
from gradtx.graph.reductions import Shape
from gradtx.program.cutting import Part
from gradtx.program.layout import LeafLayout
from gradtx.recording.temporaries import Temporary
from gradtx.step import plan as p


def local_shape(whole: Shape, leaf: LeafLayout) -> Shape:
    """That of this rank's part of a reduced tensor."""
    return tuple([1 if n == 1 else own for n, own in zip(whole, leaf.shape, strict=True)])


def _laid_out_as(port: Port, whole: Shape | None) -> Hashable:
    """The key of the tensor whose strides a port has. A reduced next slot has the old one's."""
    if whole is not None and isinstance(port.key, Temporary) and isinstance(port.key.of, p.Slot):
        return port.key.of
    return port.key


def _checked(key: Hashable, shape: Shape, leaf: LeafLayout) -> Strided:
    """How a tensor lies that must have a shape, but for axes of length 1."""
    own = dict(leaf.unlike).get(key)  # type: ignore[call-overload]
    if own is None:
        like_leaf = isinstance(key, p.Slot) and shape == leaf.shape and key not in leaf.repeated
        return Strided(shape, dense_strides(shape, leaf.axes if like_leaf else None))
    return own.seen_as(shape)


def disorder(part: Part, leaf: LeafLayout, path: str) -> str | None:
    """Why a kernel cannot walk a part's tensors, if so."""
    for key, reason in leaf.obstacles:
        if key == p.PARAM:
            return f"{path!r} {reason}"
        if key in map(_laid_out_as, part.graph.ports, part.shapes):
            what = f"the slot {key} of" if isinstance(key, p.Slot) else "the gradient of"
            return f"{what} {path!r} {reason}"
    return None


def job_for(part: Part, leaf: LeafLayout, places: tuple[int | ScalarEntry | None, ...]) -> Job:
    """It goes in the parameter's order, unless it has int8 blocks, which are in row-major order."""
    ports, row_major = part.graph.ports, tuple(range(len(leaf.shape)))
    is_plain = part.over is None and part.shapes.count(None) == len(ports)
    if is_plain and leaf.axes == row_major and not leaf.unlike:
        return Job(part.graph, leaf.shape, row_major, places, (None,) * len(ports))
    if part.over is not None:
        shape, axes = local_shape(part.over, leaf), row_major
    else:
        shape = leaf.shape
        axes = row_major if any([port.access == "block" for port in ports]) else leaf.axes

    def strided(port: Port, whole: Shape | None) -> Strided | None:
        if whole is not None:
            return _checked(_laid_out_as(port, whole), local_shape(whole, leaf), leaf)
        if port.access == "position":
            return None if axes == row_major else Strided(shape, dense_strides(shape))
        if port.access != "element":
            return None
        if port.key in dict(leaf.unlike):
            return _checked(port.key, shape, leaf)
        return None if axes == leaf.axes else Strided(shape, dense_strides(shape, leaf.axes))

    return Job(part.graph, shape, axes, places, tuple(map(strided, ports, part.shapes)))
