"""Why a call gave a NaN or an infinity, and what to change. The first rule that fits answers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from stepscope.analysis.overflow.calls import NAN, NEG_INF, POS_INF, Call, Overflow, Tensor
from stepscope.analysis.overflow.families import family_of

_HUGE = 1e12  # no healthy activation, weight or gradient comes near it
_DIVISORS = ("other", "tensor2", "tensors2", "y", "1", "2")


class Cause(NamedTuple):
    why: str
    fix: str


@dataclass(frozen=True)
class _Case:
    overflow: Overflow
    call: Call
    family: str | None  # in a derivative, of the operation that is differentiated
    is_derivative: bool
    operands: list[Tensor]  # the floating-point inputs
    result: Tensor | None  # the first non-finite output

    @property
    def dtype(self) -> str | None:
        return self.result.dtype if self.result else None

    @property
    def largest(self) -> float:
        return max((tensor.magnitude for tensor in self.operands), default=0)

    @property
    def lowest(self) -> float | None:
        return min((t.min for t in self.operands if t.min is not None), default=None)

    @property
    def shows_no_operands(self) -> bool:
        """A whole derivative's inputs are gradients, unless the forward call's were added."""
        forward = any((tensor.slot or "").startswith("forward.") for tensor in self.call.inputs)
        return self.is_derivative and self.call.kind in ("api", "module") and not forward


def cause_of(overflow: Overflow, *, is_derivative: bool) -> Cause:
    call = overflow.origin
    family = family_of(call.node) if is_derivative and call.node else None
    operands = [tensor for tensor in call.inputs if tensor.limit]
    result = next((tensor for tensor in call.outputs if tensor.specials), None)
    case = _Case(overflow, call, family or call.family, is_derivative, operands, result)
    rules = (
        _hidden, _inherited, _masked, _singular_slope, _nothing_to_average, _outside_domain,
        _exponential, _zero_divisor, _impossible, _out_of_range,
    )  # fmt: skip
    return next(filter(None, (rule(case) for rule in rules)), None) or _unknown(case)


def _hidden(case: _Case) -> Cause | None:
    if case.call.saturated:
        return Cause(
            "the device's overflow flag was set: in saturation mode a result that is too large "
            "is clamped, so it looks finite but is wrong",
            "run this call in float32 or bfloat16; where the chip allows it, "
            "INF_NAN_MODE_ENABLE=1 shows the values themselves",
        )
    if case.call.kind == "compiled" and not case.overflow.source:
        return Cause(
            "it was made inside a compiled region, whose operators cannot be seen",
            "run again with TORCHDYNAMO_DISABLE=1 to get the operator and its line",
        )
    return None


def _inherited(case: _Case) -> Cause | None:
    source = case.overflow.source
    if source == "earlier":
        return Cause(
            "only the spread was recorded: the value is older than the first record that has it",
            "record earlier steps and the other ranks, and check the data and the checkpoint; "
            "`stepscope run --overflow` also sees casts and the optimizer",
        )
    if source == "uninitialised":
        return Cause(
            "it read memory that was allocated, as by empty(), and never written",
            "allocate with zeros(), or write every element first; multiplying by 0 keeps a NaN",
        )
    if source != "outside":
        return None
    if case.call.family == "collective":
        return Cause(
            "it came from another rank, or the sum over ranks left the dtype's range",
            "open the files of all ranks together; if none made it, reduce in float32",
        )
    return Cause(
        "the input already held it, and no operator made it: it came with the data, a "
        "checkpoint or another process",
        "check isfinite() where the batch or the weights are loaded, and drop or repair the "
        "bad values there",
    )


def _masked(case: _Case) -> Cause | None:
    call = case.call
    if case.overflow.source != "literal":
        return None
    if NAN in call.took:
        return Cause(
            "a NaN that the program wrote as a placeholder was used in arithmetic",
            "select the valid elements first, or use nan_to_num(); multiplying by 0 keeps a NaN",
        )
    if case.family == "softmax" and NAN in call.gave and POS_INF not in call.took:
        return Cause(
            "a row is masked completely: softmax over nothing but -inf is 0 / 0",
            "keep one position of each row unmasked (look for sequences of only padding), or "
            "mask with finfo(dtype).min and zero those rows afterwards",
        )
    if case.family in ("cross entropy", "loss"):
        return Cause(
            "the loss reads a position that is masked with an infinity: a target points at it, "
            "or soft targets or label smoothing give it weight",
            "give masked targets the ignore_index, or mask with a large finite number",
        )
    if NAN in call.gave:
        return Cause(
            "an infinity from a mask or a constant met 0 * inf, inf - inf or inf / inf",
            "apply the mask with masked_fill() or where() after the arithmetic, or use a large "
            "finite number",
        )
    return Cause(
        "an infinity from a mask or a constant was used as a number",
        "leave the masked elements out first, or use a large finite number",
    )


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
    "log": Cause(
        "the slope of log is 1 / x, and x is 0; a where() or a mask after it does not help",
        "clamp before the log, log(x.clamp_min(eps)), or use log_softmax or logsigmoid",
    ),
}


def _singular_slope(case: _Case) -> Cause | None:
    if not case.is_derivative or case.family not in _SLOPES or case.largest > _HUGE:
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


def _nothing_to_average(case: _Case) -> Cause | None:
    if case.call.gave != {NAN} or case.is_derivative:
        return None
    if case.family == "cross entropy" and case.call.kind != "kernel":
        labels = [t for t in case.call.inputs if (t.dtype or "").startswith("int")]
        if labels and all(t.min == t.max for t in labels) and case.largest < _HUGE:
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


def _outside_domain(case: _Case) -> Cause | None:
    family, call = case.call.family, case.call
    if case.shows_no_operands:
        return None
    negative = NAN in call.gave and (case.lowest is None or case.lowest < 0)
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


def _down_to(case: _Case) -> str:
    return "" if case.lowest is None else f" (down to {case.lowest:.4g})"


def _exponential(case: _Case) -> Cause | None:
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
    reached = {harm.reached for harm in case.overflow.harms}
    met_in_backward = (call for call in case.overflow.path if NAN in call.gave)
    first_nan = next(met_in_backward, None)
    if first_nan and first_nan.phase == "backward" and reached and _is_discarded(case.overflow):
        return Cause(
            f"{why}. The forward pass discards the infinity, as where() or a clamp does, but "
            "its gradient is still 0 * inf",
            "clamp the input before exp, as in where(c, exp(x.clamp(max=0)), y), or use a "
            "built-in such as softplus, elu or sigmoid",
        )
    return Cause(
        why,
        "subtract the maximum first, use softmax, logsumexp or softplus, or clamp the input",
    )


def _is_discarded(overflow: Overflow) -> bool:
    """It never reached a scalar, such as the loss, going forward."""
    forward = (call for call in overflow.path if call.phase == "forward")
    return not any(t.specials and t.shape == "" for call in forward for t in call.outputs)


def _zero_divisor(case: _Case) -> Cause | None:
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


def _impossible(case: _Case) -> Cause | None:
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


def _out_of_range(case: _Case) -> Cause | None:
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
    if case.largest > _HUGE:
        return Cause(
            f"{why}, so values had exploded before this call",
            "lower the learning rate or warm it up, clip the gradients, and check the scale of "
            "the data and the initial weights",
        )
    if limit > _HUGE or (call.family == "cast" and not case.shows_no_operands and case.largest):
        return None
    if call.family in ("sum", "mean"):
        return Cause(why, _range_fix(case, "accumulate in float32: x.sum(dtype=float32)"))
    return Cause(why, _range_fix(case, "run this part in float32, or scale its inputs down"))


def _range_fix(case: _Case, fix: str) -> str:
    if case.is_derivative:
        return (
            "lower the loss scale, or use a dynamic scaler, which expects this and skips the "
            "step; or use bfloat16"
        )
    return f"use bfloat16, which has float32's range; or {fix}"


def _unknown(case: _Case) -> Cause:
    if case.call.kind == "module":
        return Cause(
            "it was made inside this module, whose operators were not recorded",
            "record single operators, as `stepscope run --overflow` does",
        )
    return Cause(
        "the statistics do not show the cause",
        "look for zeros, negative and very large values in the inputs; a replay shows whether "
        "a wider dtype or the CPU gives a finite result",
    )
