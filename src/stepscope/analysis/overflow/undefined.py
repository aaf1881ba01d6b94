"""Causes that a wider dtype would not cure: the result or its slope is undefined there."""

from __future__ import annotations

from stepscope.analysis.overflow.calls import NAN, POS_INF
from stepscope.analysis.overflow.case import HUGE, Case, Cause

_DIVISORS = ("other", "tensor2", "tensors2", "y", "1", "2")
_SLOPES = {
    "sqrt": Cause(
        "the slope of sqrt is infinite at 0, although its value is finite",
        "add eps under the root, sqrt(x + 1e-8) (1e-4 in float16); after it is too late",
    ),
    "pow": Cause(
        "the slope of x ** p is infinite at x = 0 when p < 1",
        "keep the base away from 0: (x + eps) ** p, or x.clamp_min(eps) ** p",
    ),
    "norm": Cause(
        "a norm has no finite slope where the vector or the distance is 0",
        "use sqrt((x * x).sum() + eps), or leave out the zero vectors",
    ),
    "deviation": Cause(
        "a standard deviation has no finite slope where all the values are equal",
        "use sqrt(x.var() + eps)",
    ),
    "arc": Cause(
        "the slope of this inverse function is infinite where its argument is 1 or -1",
        "clamp the argument just inside its domain, as in x.clamp(-1 + 1e-6, 1 - 1e-6)",
    ),
    "spectrum": Cause(
        "singular vectors and eigenvectors have no finite slope where two of the values are equal",
        "if only the values are needed, use svdvals or eigvalsh; else add a little noise to the "
        "matrix, so that they differ",
    ),
    "log": Cause(
        "the slope of log is 1 / x, and x is 0; a where() or a mask after it does not help",
        "clamp before the log, log(x.clamp_min(eps)), or use log_softmax or logsigmoid",
    ),
}


def singular_slope(case: Case) -> Cause | None:
    if not case.is_derivative or case.family not in _SLOPES or case.largest > HUGE:
        return None
    at_edge = case.family == "arc" and case.largest >= 1
    if not (case.shows_no_operands or at_edge or any(t.may_hold_zero for t in case.operands)):
        return None
    # The slope of a square is only multiplied out, and has no singular point.
    if case.family == "pow" and case.call.kind == "operator" and case.call.family != "pow":
        return None
    if case.family == "pow" and case.call.kind == "api" and min(case.call.scalars, default=0) >= 1:
        return None
    return _SLOPES[case.family]


def nothing_to_average(case: Case) -> Cause | None:
    if case.call.gave != {NAN} or case.is_derivative:
        return None
    if case.family == "cross entropy" and case.call.kind != "kernel":
        labels = [t for t in case.call.inputs if (t.dtype or "").startswith("int")]
        if labels and all(t.min == t.max for t in labels) and case.largest < HUGE:
            return Cause(
                "the loss is a mean over no labels, 0 / 0: each one is ignored or has weight 0",
                "skip such batches (did truncation cut the answer off?), or use "
                "reduction='sum' and divide by max(count, 1)",
            )
    if case.family in ("mean", "deviation", "loss") and any(t.elements == 0 for t in case.operands):
        return Cause(
            "it averages a tensor with no elements, 0 / 0",
            "handle the empty selection: skip it, or use x.sum() / max(x.numel(), 1)",
        )
    if case.family == "deviation" and case.operands and case.result:
        count = case.operands[0].elements
        if count is not None and count == case.result.elements:
            return Cause(
                "the unbiased variance of a single value divides by n - 1 = 0",
                "pass correction=0, or skip groups and last batches of one element",
            )
    return None


def no_alignment(case: Case) -> Cause | None:
    if case.family != "ctc" or POS_INF not in case.call.gave or case.largest > HUGE:
        return None
    return Cause(
        "a target has no alignment: its input has fewer frames than it has labels and repeats",
        "drop such samples or downsample less, or pass zero_infinity=True",
    )


def outside_domain(case: Case) -> Cause | None:
    family, call = case.call.family, case.call
    if case.shows_no_operands:
        return None
    negative = NAN in call.gave and (case.lowest is None or case.lowest < 0)
    if family == "log" and negative and "xlogy" in (call.operator or "").lower():
        return Cause(
            f"it takes the log of a negative number{_down_to(case)}; in kl_div that is the target",
            "give kl_div probabilities as its target, or log-probabilities with log_target=True",
        )
    if family == "log" and negative:
        return Cause(
            f"it takes the log of a negative number{_down_to(case)}",
            "find why the input is negative; if that is rounding, use x.clamp_min(eps)",
        )
    if family == "log" and not case.is_derivative and NAN not in call.gave:
        return Cause(
            "it takes the log of 0; a probability may have been rounded to 0 or to 1",
            "use log_softmax, logsigmoid or a loss that takes logits, or log(x.clamp_min(eps))",
        )
    is_root = family in ("sqrt", "pow") or "rsqrt" in (call.operator or "").lower()
    if is_root and negative:
        return Cause(
            f"it takes a root or a fractional power of a negative number{_down_to(case)}",
            "use x.clamp_min(eps) first; rounding can make a variance or a squared distance "
            "negative",
        )
    if family == "arc" and not case.is_derivative:
        return Cause(
            "its argument is outside the function's domain, or at its edge",
            "clamp the argument just inside the domain; rounding can push a cosine past 1",
        )
    return None


def _down_to(case: Case) -> str:
    return "" if case.lowest is None else f" (down to {case.lowest:.4g})"


def zero_divisor(case: Case) -> Cause | None:
    call = case.call
    if call.family == "divide" and not case.shows_no_operands:
        heads = [((t.slot or "").removeprefix("forward.").split(".")[0], t) for t in call.inputs]
        last = max((head for head, _ in heads if head in _DIVISORS), default=None)
        divisors = [tensor for head, tensor in heads if head == last]
        is_zero = any(t.may_hold_zero for t in divisors) if divisors else 0 in call.scalars
    elif call.family == "pow":
        is_zero = min(call.scalars, default=0) < 0 and any(t.may_hold_zero for t in case.operands)
    elif call.family in ("invert", "adam"):
        is_zero = any(tensor.may_hold_zero for tensor in case.operands)
    else:
        return None
    if not is_zero or (call.family == "adam" and case.dtype != "float16"):
        return None
    if case.dtype == "float16" and (call.phase == "optimizer" or call.family == "adam"):
        return Cause(
            "the optimizer divides by 0: in float16 an eps such as Adam's 1e-8 rounds to 0, "
            "and so does the square of a small gradient",
            "keep the parameters in float32 and use autocast, or use bfloat16, or set eps=1e-4",
        )
    what = "0 / 0" if NAN in call.gave else "a division by 0"
    if case.is_derivative:
        return Cause(
            f"its derivative has {what}; a where() or a mask after the operation does not help",
            "keep the divisor away from 0 before dividing: d.clamp_min(eps), or where(ok, d, 1)",
        )
    eps = "; in float16 an eps below 6e-8 is itself 0" if case.dtype == "float16" else ""
    return Cause(
        f"{what}: the divisor has zeros, as a count, a norm or a sum over nothing does",
        f"divide by d.clamp_min(eps) or d + eps{eps}",
    )
