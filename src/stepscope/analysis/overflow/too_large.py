"""Causes where the true result is finite, and the question is whether its dtype holds it."""

from __future__ import annotations

import math

from stepscope.analysis.overflow.calls import NAN, NEG_INF, POS_INF
from stepscope.analysis.overflow.case import HUGE, Case, Cause
from stepscope.analysis.overflow.families import family_of


def exponential(case: Case) -> Cause | None:
    limit = case.result and case.result.limit
    if case.call.family != "exp" or case.is_derivative or not limit or NAN in case.call.gave:
        return None
    measured = any(tensor.is_measured for tensor in case.operands)
    if measured and case.largest < 0.99 * math.log(limit):
        return None
    is_base_two = (case.call.operator or "").rstrip("_").endswith("2")
    edge = math.log2(limit) if is_base_two else math.log(limit)
    why = f"the exponential leaves the range of {case.dtype} above about {edge:.3g}"
    if highest := max((tensor.max or 0 for tensor in case.operands), default=0):
        why += f", and the input reaches {highest:.4g}"
    first_nan = next((call for call in case.overflow.path if NAN in call.gave), None)
    if first_nan and family_of(first_nan.node or "") == "exp":
        return Cause(
            f"{why}. Its gradient is then 0 * inf, even if where() or a clamp discards the "
            "infinity going forward",
            "clamp the input before exp, as in where(c, exp(x.clamp(max=0)), y), or use a "
            "built-in such as softplus, elu or sigmoid",
        )
    return Cause(
        why,
        "subtract the maximum first, use softmax, logsumexp or softplus, or clamp the input",
    )


def impossible(case: Case) -> Cause | None:
    """Even if every product were the largest and they all added up, the result would fit."""
    call, limit = case.call, case.result and case.result.limit
    if call.family != "matmul" or call.kind == "module" or case.is_derivative or not limit:
        return None
    if len(case.operands) < 2 or any(t.min is None or not t.elements for t in case.operands):
        return None
    factors = [tensor.magnitude for tensor in case.operands] + [abs(n) for n in call.scalars]
    terms = max(tensor.elements or 0 for tensor in case.operands) + 1
    if math.prod(max(1, factor) for factor in factors) * terms >= limit:
        return None
    return Cause(
        f"inputs this small cannot overflow {case.dtype}: suspect the kernel, the device, or "
        "memory that something else overwrote",
        "replay the call to compare the device with the CPU",
    )


def out_of_range(case: Case) -> Cause | None:
    call, limit = case.call, case.result and case.result.limit
    grows = call.family in ("matmul", "sum", "mean", "arithmetic", "softmax", "normalise")
    if not limit or not (call.gave & {POS_INF, NEG_INF} or (grows and case.largest**0.5 > 10)):
        return None
    seen = f"; the inputs reach {case.largest:.4g}" if case.largest else ""
    why = f"the result exceeds {limit:.5g}, the largest {case.dtype}{seen}"
    if call.family in ("cast", "fill") and case.largest > limit:
        is_mask = call.gave == {NEG_INF}
        fix = "mask with finfo(dtype).min of the narrower dtype" if is_mask else None
        return Cause(why, fix or _range_fix(case, "scale or clamp the values before the cast"))
    if case.largest > HUGE:
        return Cause(
            f"{why}, so values had exploded before this call",
            "lower the learning rate or warm it up, clip the gradients, and check the scale of "
            "the data and the initial weights",
        )
    if limit > HUGE or (call.family == "cast" and not case.shows_no_operands and case.largest):
        return None
    if call.family in ("sum", "mean"):
        return Cause(why, _range_fix(case, "accumulate in float32: x.sum(dtype=float32)"))
    return Cause(why, _range_fix(case, "run this part in float32, or scale its inputs down"))


def _range_fix(case: Case, fix: str) -> str:
    if case.is_derivative:
        return (
            "lower the loss scale, or use a dynamic scaler, which expects this and skips the "
            "step; or use bfloat16"
        )
    return f"use bfloat16, which has float32's range; or {fix}"
