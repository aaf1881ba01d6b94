"""Why a call gave a NaN or an infinity, and what to change. The first rule that fits answers."""

from __future__ import annotations

from stepscope.analysis.overflow.calls import NAN, POS_INF, Overflow
from stepscope.analysis.overflow.case import Case, Cause
from stepscope.analysis.overflow.families import family_of
from stepscope.analysis.overflow.too_large import exponential, impossible, out_of_range
from stepscope.analysis.overflow.undefined import (
    no_alignment,
    nothing_to_average,
    outside_domain,
    singular_slope,
    zero_divisor,
)


def cause_of(overflow: Overflow, *, is_derivative: bool) -> Cause:
    call = overflow.origin
    family = family_of(call.node) if is_derivative and call.node else None
    operands = [tensor for tensor in call.inputs if tensor.limit]
    result = next((tensor for tensor in call.outputs if tensor.specials), None)
    case = Case(overflow, call, family or call.family, is_derivative, operands, result)
    rules = (
        _hidden, _inherited, _masked, singular_slope, nothing_to_average, no_alignment,
        outside_domain, exponential, zero_divisor, impossible, out_of_range,
    )  # fmt: skip
    return next(filter(None, (rule(case) for rule in rules)), None) or _unknown(case)


def _hidden(case: Case) -> Cause | None:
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


def _inherited(case: Case) -> Cause | None:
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


def _masked(case: Case) -> Cause | None:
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
    if case.family in ("cross entropy", "ctc", "loss"):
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


def _unknown(case: Case) -> Cause:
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
