"""Groups operators by what they compute, whichever framework spelt their names."""

from __future__ import annotations

import functools
import re

_MEMBERS = {
    "empty": r"(new)?empty(like|strided|permuted)?|resize(as)?",
    "fill": r"(new)?full(like)?|(masked|index)?fill(scalar|tensor|diagonal|v2)?|(as|new|scalar)?"
    r"tensor|fromnumpy",
    "move": r"view(as)?|reshape(as)?|(un)?(flatten|squeeze)|expand(as|dims)?|broadcastto|t|"
    r"transpose|permute|contiguous|clone|detach|(get|set)item|(con)?cat|stack|split|chunk|unbind|"
    r"narrow|(strided)?slice|select|where|index(select|put)?|gather|scatter|tri[ul]|repeat|tile|"
    r"roll|flip|pad|topk|sort|m(ax|in)(imum)?|clamp|identity|tensormove|assign|dropout|neg",
    "cast": r"to(copy)?|copy|cast|half|float|bfloat16|(as)?type(as)?",
    "collective": r"all(reduce|gather|toall).*|reducescatter.*|broadcast|i?recv|receive|"
    r"batchisendirecv",
    "matmul": r"(add|badd)?b?mm|(add)?mv|r?(batch)?matmul|linear|dense|einsum|v?dot|tensordot|"
    r"conv(olution|(transpose)?\dd)|mkldnnconvolution",
    "sum": r"(reduce|cum|nan)?(sum|prod)|addn",
    "mean": r"(reduce|nan)?mean",
    "arithmetic": r"[ir]?(add|sub|mul|multiply|subtract)|addcmul|biasadd|lerp|square",
    "exp": r"exp(2|m1)?|sinh|cosh",
    "log": r"log(2|10|1p|it)?|xlogy",
    "sqrt": r"sqrt",
    "pow": r"[ir]?pow(er)?(tensorscalar)?",
    "norm": r"(linalg)?(vector|lp|frobenius)?norm|[cp]dist|hypot",
    "deviation": r"(reduce)?(std|var)(mean)?",
    "arc": r"a(rc)?(cos|sin|cosh|tanh)",
    "divide": r"i?(true|real|floor)?div(ide|s)?|addcdiv|remainder|fmod",
    "invert": r"reciprocal|inv|rsqrt|r(true)?div",
    "softmax": r"(safe|log|masked)?softmax|.*attention.*",
    "cross entropy": r"nllloss(2d|nd)?(forward)?|(sparse)?(softmax)?crossentropy(loss|withlogits)?",
    "ctc": r"(cudnn|miopen)?ctcloss(v2)?",
    "spectrum": r"(linalg)?(svd|eigh?)",
    "loss": r".*loss|kldiv|binarycrossentropy.*",
    "normalise": r".*(layer|batch|group|instance|rms)norm.*|normalize",
    "adam": r"(fused|apply)?adam(w|weightdecay)?",
}
_DECORATION = re.compile(r"^(foreach|inplace|npu)|(ext|(backward(data)?|grad)\d*)$")


@functools.cache
def family_of(name: str) -> str | None:
    """`aten::_foreach_div_`, `Tensor.__truediv__`, `RealDiv` and `DivBackward0` all divide."""
    word = re.split(r"::|\.", name)[-1].replace("_", "").lower()
    word = _DECORATION.sub("", word)
    return next((f for f, members in _MEMBERS.items() if re.fullmatch(members, word)), None)
