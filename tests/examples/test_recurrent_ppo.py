import re

import jax
import pytest

from examples import recurrent_ppo


@pytest.mark.slow
def test_both_agents_learn_to_remember(capsys, monkeypatch):
    monkeypatch.setattr(recurrent_ppo, "SEEDS", 2)
    with jax.numpy_rank_promotion("allow"):
        recurrent_ppo.main()
    shares = re.findall(r"(\d+)% at first, (\d+)% at the end", capsys.readouterr().out)
    assert [(int(first) < 65, int(last) > 90) for first, last in shares] == [(True, True)] * 2
