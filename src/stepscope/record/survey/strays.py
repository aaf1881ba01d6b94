"""Finds tensors that the user's variables do not reach, and climbs to whatever keeps them.

Walking down from every module takes seconds. Climbing takes one scan of the heap for each link.
"""

from __future__ import annotations

import gc
import operator
import sys
import types
from collections import Counter
from itertools import compress, islice
from typing import Any

from stepscope.record.survey import tensors
from stepscope.record.survey.objects import class_name, is_a, is_module_dict
from stepscope.record.survey.roots import Root, module_root

_HIGHEST = 20
_WIDEST = 48

Objects = dict[int, Any]  # by id


def all_tensors() -> list[object]:
    kinds, pending = set(), [tensors.Tensor]
    while pending:
        kind = pending.pop()
        kinds.add(id(kind))
        pending += type.__subclasses__(kind)
    everything = gc.get_objects()
    return list(compress(everything, map(kinds.__contains__, map(id, map(type, everything)))))


def climb(ancestors: Objects, variables: set[int]) -> list[Root] | None:
    """Add to `ancestors` what refers to them, up to a module or one of the `variables`.

    Returns the modules that were reached; None if nothing named refers to any of them.
    The caller must keep these objects nowhere but in `ancestors`.
    """
    level = list(ancestors)
    for _ in range(_HIGHEST):
        if not variables.isdisjoint(level):
            return []
        above = gc.get_referrers(*map(ancestors.__getitem__, level))
        modules = [module_root(each) for each in above if is_module_dict(each)]
        if modules:
            return sorted(modules, key=operator.attrgetter("in_library"))
        new = {id(each): each for each in above if id(each) not in ancestors}
        new.pop(id(ancestors), None)
        level = _varied(new)
        ancestors.update({identity: new[identity] for identity in level})
        del above, new
        if not level:
            break
    return None


def _varied(candidates: Objects) -> list[int]:
    """A scan costs more with each object, so keep the rarest: the owner among its many children."""
    shapes = {
        identity: (id(type(each)), len(each) if type(each) is dict else 0)
        for identity, each in candidates.items()
    }
    counts = Counter(shapes.values())
    return sorted(shapes, key=lambda identity: counts[shapes[identity]])[:_WIDEST]


def garbage_roots(ancestors: Objects) -> list[Root]:
    """The cycles among `ancestors` that nothing else refers to.

    As in the collector: more references than can be seen means that C code or a running frame
    holds the object, and with it all that it refers to.
    """
    children = {
        identity: [id(c) for c in gc.get_referents(ancestors[identity]) if id(c) in ancestors]
        for identity in ancestors
    }
    seen = Counter(child for each in children.values() for child in each)
    alone = {0: object()}
    ours = sys.getrefcount(alone[0])
    held = [
        identity
        for identity in ancestors
        if sys.getrefcount(ancestors[identity]) - ours > seen[identity]
        and not is_a(ancestors[identity], tensors.Tensor)
    ]
    done = _below(held, children) | set(held)
    roots = []
    for identity in children:
        if identity in done or identity not in (below := _below([identity], children)):
            continue
        ring = {each for each in below if identity in _below([each], children)}
        done |= ring
        roots.append(_describe([ancestors[each] for each in children if each in ring]))
    return roots


def _below(starts: list[int], children: dict[int, list[int]]) -> set[int]:
    found: set[int] = set()
    pending = list(starts)
    while pending:
        new = set(children[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _describe(ring: list[Any]) -> Root:
    """Start the path at the member that the user is likeliest to know."""
    for member in ring:
        if type(member) is types.FrameType:
            name = member.f_code.co_name
            why = f"the frame of `{name}` and an exception that it keeps refer to each other"
            return Root({"<garbage>": member}, cycle=why)
    objects = [member for member in ring if not is_a(member, _PLUMBING)]
    if objects:
        names = sorted({class_name(type(member)) for member in objects})
        first = next(member for member in objects if class_name(type(member)) == names[0])
        listed = " and ".join(f"`{name}`" for name in islice(names, 3))
        why = "refers to itself" if len(objects) == 1 else "objects refer to each other"
        return Root({f"<{names[0]}>": first}, cycle=f"{listed} {why}")
    functions = [member for member in ring if type(member) is types.FunctionType]
    if functions:
        first = min(functions, key=operator.attrgetter("__name__"))
        why = f"the closure `{first.__name__}` refers to itself"
        return Root({first.__name__: first}, cycle=why)
    name = min(class_name(type(member)) for member in ring)
    first = next(member for member in ring if class_name(type(member)) == name)
    return Root({f"<{name}>": first}, cycle=f"a {name} contains itself")


_PLUMBING = (dict, list, tuple, set, types.CellType, types.FunctionType, types.MethodType)
