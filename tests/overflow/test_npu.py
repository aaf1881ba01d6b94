"""The check on an accelerator: real torch_npu, over the stand-in runtime."""

import pytest
from harness.npu import npu_environment
from support import record

pytestmark = pytest.mark.job


def test_values_are_followed_on_the_device_with_few_waits(tmp_path):
    recording = record(
        tmp_path,
        """
        import torch, torch_npu
        from npu_arithmetic import host_reads
        from torch import nn

        x = torch.ones(4, device="npu")
        before = len(host_reads)
        for _ in range(2000):
            x = x * x
        print(len(host_reads) - before)

        scores = x.masked_fill(torch.arange(4).npu() > 1, float("-inf"))
        print(scores.softmax(0).cpu().tolist(), scores.cpu().tolist())

        weight = nn.Parameter(torch.zeros(3, device="npu"))
        weight.sqrt().sum().backward()  # backward

        big = torch.full((2, 8), 200.0, dtype=torch.float16).npu()
        product = big @ big.T  # forward
        print((product - product).sum().item())

        for size in (100.0, 200.0):
            huge = torch.full((3 << 20,), size).npu().exp().sum()  # freed
            print(huge.cpu().numpy())
        """,
        "--overflow",
        env=npu_environment(),
    )

    assert recording.returncode == 0, recording.stderr
    assert 0 < int(recording.stdout.split()[0]) < 2000 / 100
    assert [(f["operator"], f["line"], f["device"]) for f in recording.findings("overflow")] == [
        ("aten::div", recording.line("# backward"), "npu:0"),
        ("aten::matmul", recording.line("# forward"), "npu:0"),
        ("aten::exp", recording.line("# freed"), "npu:0"),
    ]
    inputs = recording.rows(
        """SELECT max, file IS NOT NULL AS saved FROM overflow_tensors JOIN overflow_calls
        USING (call) WHERE operator = 'aten::exp' AND NOT is_output ORDER BY call"""
    )
    assert inputs == [(100, False), (200, True)]


# Makes the stand-in clamp its products and keep a flag, as a chip in saturation mode does.
SATURATING = """
import torch, torch_npu
from npu_arithmetic import kernel_for, host_view, overrides

torch_npu._C._npu_is_support_inf_nan = lambda: False
flag = []
torch_npu.npu_get_float_status = lambda status: torch.full((8,), float(len(flag))).npu()
torch_npu.npu_clear_float_status = lambda status: flag.clear()

def clamping(kernel):
    def run(*args, **kwargs):
        result = kernel(*args, **kwargs)
        values = host_view(result)
        if not values.isfinite().all():
            flag.append(1)
            values.nan_to_num_()
        return result
    return run

library = torch.library.Library("aten", "IMPL")
for name in ("mul", "add"):
    library.impl(f"{name}.Tensor", clamping(kernel_for(name, "Tensor")), "PrivateUse1",
                 allow_override=True)
overflowed = torch_npu.npu.utils.npu_check_overflow
"""


def test_in_saturation_mode_the_flag_is_read_and_the_job_still_sees_it(tmp_path):
    program = """
lowest = torch.full((2,), -65504.0).half().npu()
mask = lowest + lowest
print(overflowed(mask), overflowed(mask))

weight = torch.ones(2).half().npu().requires_grad_()
factor = torch.full((2,), 100.0).half().npu()
(weight * factor).backward(torch.full((2,), 1000.0).half().npu())
print(overflowed(weight.grad))  # as a loss scaler asks

product = factor * factor * factor  # culprit
product + 0
print(overflowed(product), overflowed(product))
"""
    recording = record(tmp_path, SATURATING + program, "--overflow", env=npu_environment())

    assert recording.stdout.split() == ["True", "False", "True", "True", "False"], recording.stderr
    (finding,) = recording.findings("overflow")
    assert (finding["operator"], finding["line"]) == ("aten::mul", recording.line())
