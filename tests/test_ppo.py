"""The PPO example: its physics against the equations of motion, and a short run."""

import math

import pytest
import torch

from examples import ppo


def test_the_cart_and_the_pole_obey_their_equations():
    """Those of a rod of length 1 and mass 0.1, hinged to a cart of mass 1 that a force pushes."""
    x = torch.tensor([[0.3, -0.2, 0.1, 0.5], [0.0, 0.4, -0.05, -0.3]], dtype=torch.float64)
    after, age, done = ppo.env_step(x, torch.zeros(2), torch.tensor([1.0, 0.0]), x * 0)
    _, _, angle, spin = x.T
    speed, push, turning, turn = ((after - x) / 0.02).T
    force = 1.1 * push + 0.05 * (turn * angle.cos() - spin**2 * angle.sin())
    torch.testing.assert_close(force, torch.tensor([10.0, -10.0]).double())
    torch.testing.assert_close(2 / 3 * turn + push * angle.cos(), 9.8 * angle.sin())
    torch.testing.assert_close((speed, turning), (x[:, 1], spin))
    assert (age.tolist(), done.tolist()) == ([1, 1], [False, False])


@pytest.mark.parametrize(
    ("x", "age"), [([2.4, 1, 0, 0], 0), ([0, 0, math.pi / 15, 1], 0), ([0] * 4, 499)]
)
def test_an_episode_ends_and_begins_again(x, age):
    fresh = torch.full((4,), 0.01)
    after, age, done = ppo.env_step(torch.tensor(x).float(), torch.tensor(age), 1.0, fresh)
    assert done
    assert age == 0
    assert torch.equal(after, fresh)


def test_each_seed_learns(tmp_path):
    returns = ppo.main(["--seeds", "2", "--updates", "60", "--out", str(tmp_path)])
    assert returns[0].max() < 150 < returns[-1].min()
    assert (tmp_path / "returns.png").stat().st_size > 1000
