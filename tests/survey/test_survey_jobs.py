import pytest
from support import record

pytestmark = pytest.mark.job


def test_short_loop_gets_its_holder_after_a_long_set_up(tmp_path):
    recording = record(
        tmp_path,
        """
        import torch
        shards = []
        for _ in range(30):
            shards.append([])
            for _ in range(50):
                shards[-1].append(torch.ones(64))
        net = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Tanh())
        def evaluate():
            scores = []
            for _ in range(8):
                scores.append(net(torch.ones(64, 64)).sum())
        evaluate()
        """,
    )

    held = recording.rows("select distinct path, cause from holders where scope = 'evaluate'")

    # The scalars themselves are kept, and their graphs keep the activations.
    assert {tuple(row) for row in held} == {("scores[*]", "kept"), ("scores[*]", "graph")}
    assert "scores[*]" in [finding["holder"] for finding in recording.findings("leak")]
