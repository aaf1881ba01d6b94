import pytest
from support import MiB, record

pytestmark = pytest.mark.job


def test_memory_limit_raises_the_allocators_own_error(tmp_path, route):
    job = record(
        tmp_path,
        """
        import os, stepscope, torch
        KIND = os.environ["DEVICE_KIND"]
        backend = getattr(torch, KIND)
        kept = [torch.empty(20 << 20, dtype=torch.uint8, device=f"{KIND}:0")]
        with stepscope.watch(kept[0]):
            kept[0].view(4, -1)
        try:
            torch.empty(100 << 20, dtype=torch.uint8, device=f"{KIND}:0")  # culprit
        except RuntimeError as error:
            print("out of memory" in str(error), backend.current_device())
        print(stepscope.take_snapshot()[0].allocated_bytes == backend.memory_allocated(0))
        """,
        "--memory-limit",
        "64MiB",
        env=route.environment(),
    )

    assert job.stdout.split() == ["True", "0", "True"], job.stderr
    (oom,) = job.findings("oom")
    assert (oom["line"], oom["bytes"] // MiB) == (job.line(), 100)
    assert job.findings("corruption") == []
