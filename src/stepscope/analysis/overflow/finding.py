"""Words an overflow for people, and lays it out for programs."""

from __future__ import annotations

import itertools
from dataclasses import asdict

from stepscope.analysis.findings import Finding
from stepscope.analysis.overflow.calls import NAN, NEG_INF, POS_INF, Call, Overflow, Tensor
from stepscope.analysis.overflow.causes import cause_of
from stepscope.analysis.overflow.places import Place, module_of, place_of
from stepscope.analysis.sites import line_of
from stepscope.store.run import Run

_MOST_TENSORS = 4
_MOST_HOPS = 7
_MOST_HARMS = 3
_MOST_PATH_DATA = 64
_READS = {"_local_scalar_dense": "item", "resolve_neg": "tolist or numpy"}
_REACHED = {
    "host": "a value that the program read",
    "decision": "an integer or boolean decision",
    "gradient": "a gradient",
    "parameter": "a parameter",
    "buffer": "a buffer",
    "optimizer state": "the optimizer's state",
    "result": "the result, which was clamped",
}


def finding_of(run: Run, overflow: Overflow) -> Finding:
    origin = overflow.origin
    place, module = place_of(run, origin), module_of(run, origin)
    why, fix = cause_of(overflow, is_derivative=place.is_derivative)
    is_inherited = overflow.source in ("earlier", "outside")
    details = {
        "seen" if is_inherited else "made": place.line.file and str(place.line),
        "for": place.forward and f"the backward pass of {place.forward}",
        "in": module and f"module {module}",
        "took": _tensors(origin.inputs),
        "gave": _tensors([t for t in origin.outputs if t.specials] or origin.outputs),
        "path" if overflow.is_followed else "then": _path(run, overflow),
        "harm": _harms(run, overflow),
        "also": overflow.others and f"{_some(overflow.others)} overflowed later by itself",
        "why": why,
        "fix": fix,
        "redo": _replay(run, overflow),
    }
    return Finding(
        kind="overflow",
        summary=_summary(overflow, place),
        device=origin.device,
        file=place.line.file,
        line=place.line.line,
        operator=origin.operator if overflow.is_followed else origin.title,
        steps=overflow.steps,
        details={label: text for label, text in details.items() if text},
        data={
            "origin": _call_data(origin, place) | {"module": module, "source": overflow.source},
            "tensors": [asdict(tensor) for tensor in origin.inputs + origin.outputs],
            "path": [_call_data(call, place_of(run, call)) for call in _ends(overflow.path)],
            "harms": [{"reached": h.reached, "target": h.target} for h in overflow.harms],
            "inputs_saved": overflow.is_saved,
        },
    )


def _words(specials: set[str]) -> str:
    return " and ".join(special for special in (NAN, POS_INF, NEG_INF) if special in specials)


def _summary(overflow: Overflow, place: Place) -> str:
    origin = overflow.origin
    dtype = next((tensor.dtype for tensor in origin.outputs if tensor.specials), None)
    if origin.saturated:
        text = f"{origin.title} overflowed and was clamped"
    elif overflow.source in ("earlier", "outside", "uninitialised"):
        text = f"{origin.title} received {_words(origin.took or origin.gave)}"
        text += {"earlier": " from an unrecorded origin", "outside": " from outside"}.get(
            overflow.source, " from uninitialised memory"
        )
    else:
        text = f"{origin.title} made {_words(origin.gave) or 'a non-finite value'}"
        text += f" in {dtype}" if dtype else ""
    if origin.phase == "optimizer":
        text += ", in the optimizer"
    elif origin.phase == "backward" and "backward" not in origin.title:
        text += ", going backward"
        text += f" through {origin.node}" if origin.node and place.is_derivative else ""
    if origin.device:
        text += f", on {origin.device}"
    if overflow.steps:
        first, last = overflow.steps
        text += f", step {first}" if first == last else f", steps {first}-{last}"
    return text


def _tensors(tensors: list[Tensor]) -> str:
    notable = sorted(tensors, key=lambda tensor: not tensor.specials)[:_MOST_TENSORS]
    lines = [_tensor(tensor) for tensor in tensors if tensor in notable]
    if len(tensors) > len(lines):
        lines.append(f"and {len(tensors) - len(lines):,} more")
    return "\n".join(lines)


def _tensor(tensor: Tensor) -> str:
    facts = []
    if tensor.specials:
        count = f" in {tensor.non_finite:,} of {tensor.elements:,}" if _counted(tensor) else ""
        facts.append(_words(tensor.specials) + count)
    if tensor.min is not None and tensor.max is not None:
        span = f"{tensor.min:.4g}" + (f" to {tensor.max:.4g}" if tensor.max != tensor.min else "")
        facts.append(f"otherwise {span}" if tensor.specials else span)
        if tensor.mean is not None and tensor.max != tensor.min:
            facts.append(f"mean {tensor.mean:.4g}")
    if tensor.zeros:
        facts.append(f"{tensor.zeros:,} zero" + ("s" if tensor.zeros > 1 else ""))
    if tensor.source:
        facts.append(f"source: {tensor.source}")
    if not facts:
        unmeasured = "finite" if tensor.is_measured else "not measured before the call"
        facts.append("no elements" if tensor.elements == 0 else unmeasured)
    return f"{tensor.slot}: {tensor.dtype}[{tensor.shape or ''}]   {', '.join(facts)}"


def _counted(tensor: Tensor) -> bool:
    return bool(tensor.non_finite and tensor.elements)


def _short(name: str) -> str:
    short = name.removeprefix("aten::").removeprefix("torch::autograd::")
    return _READS.get(short, short)


def _path(run: Run, overflow: Overflow) -> str:
    def hop(call: Call) -> str:
        name = _short(call.operator or call.title)
        return _short(call.node or f"{name} (backward)") if call.phase == "backward" else name

    hops = [name for name, _ in itertools.groupby(map(hop, overflow.path))]
    if len(hops) > _MOST_HOPS:
        hops[4:-2] = ["..."]
    lines = [" > ".join(hops)] if hops else []
    turned = next((call for call in overflow.path if NAN in call.gave), None)
    if turned and NAN not in overflow.origin.gave:
        line = place_of(run, turned).line
        node = f" of {turned.node}" if turned.node else ""
        lines.append(
            f"became NaN in {turned.title}{node}" + (f" at {line.place}" * bool(line.file))
        )
    return "\n".join(lines)


def _harms(run: Run, overflow: Overflow) -> str:
    first_of_kind = {harm.reached: harm for harm in reversed(overflow.harms)}
    lines = []
    for reached in [*dict.fromkeys(harm.reached for harm in overflow.harms)][:_MOST_HARMS]:
        harm = first_of_kind[reached]
        line = line_of(run, harm.stack)
        target = f" ({_short(harm.target)})" if harm.target else ""
        if reached == "parameter" and harm.target:
            target = f" of module {harm.target}"
        where = f" at {line.place}" if line.file else ""
        lines.append(f"reached {_REACHED.get(reached, reached)}{target}{where}")
    return "\n".join(lines)


def _some(calls: list[Call]) -> str:
    return calls[0].title + (f", like {len(calls) - 1:,} more," if len(calls) > 1 else "")


def _replay(run: Run, overflow: Overflow) -> str | None:
    origin = overflow.origin
    if overflow.source in ("earlier", "outside") or origin.kind not in ("operator", "api"):
        return None
    lacks_forward = origin.phase == "backward" and origin.arguments is None
    if lacks_forward or run.process.metadata.get("framework") == "mindspore":
        return None  # replay could not make the call again
    if overflow.is_saved:
        return "its inputs were saved: stepscope replay PATH"
    if any(tensor.elements and not tensor.is_measured for tensor in origin.inputs):
        return "its inputs were not saved: the call had overwritten one"
    return "its inputs were not saved"


def _ends(path: list[Call]) -> list[Call]:
    half = _MOST_PATH_DATA // 2
    return path if len(path) <= _MOST_PATH_DATA else path[:half] + path[-half:]


def _call_data(call: Call, place: Place) -> dict[str, object]:
    keys = ("call", "name", "operator", "kind", "phase", "node")
    return {
        **{key: getattr(call, key) for key in keys},
        **asdict(place.line),
        "values": sorted(call.gave),
    }
