"""The collectives that a GPU uses. On CPUs the torch executor takes quicker ones."""

import pytest
from ranks import on_ranks
from twins import config, mlp, mlp_loss, pair, train_both


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("layout", ["flat", "tensor", "unpacked"])
@on_ranks(2)
def test_all_gather_and_reduce_scatter_follow_the_twin(stage, layout):
    engine, twin = pair(mlp, config("torch", stage, layout))
    wire = engine._parts.executor._wire
    assert wire._on_gloo == (engine.device.type == "cpu")
    wire._on_gloo = False
    train_both(engine, twin, mlp_loss)
