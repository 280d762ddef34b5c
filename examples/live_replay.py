"""R2D2 in small: actors record CartPole into one store, while a recurrent learner replays it by priority.

Needs the `gym` extra. Run `python examples/live_replay.py`, or add --quick for a few seconds of it.
"""

import argparse
import copy
import itertools
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import rolloutstore as rs
from rolloutstore.gym import Recorder

HIDDEN, BURN_IN, LENGTH, N_STEPS = 64, 2, 8, 5


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(4, HIDDEN), nn.ReLU())
        self.memory = nn.GRUCell(HIDDEN, HIDDEN)
        self.head = nn.Sequential(nn.Linear(2 * HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Q-values [batch, time, 2] for observations [batch, time, 4], and the state after them."""
        features, states = self.embed(obs * obs.new_tensor([1, 1, 10, 1])), []
        for step in features.unbind(1):
            state = self.memory(step, state)
            states.append(state)
        return self.head(torch.cat([features, torch.stack(states, 1)], 2)), state


@torch.no_grad()
def act(path: Path, network: QNetwork, seed: int, epsilon: float, stop: Any) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    with Recorder(gymnasium.make("CartPole-v1"), path, capacity=20_000, meta={"actor": seed}) as env:
        while not stop.wait(0.2):  # leaves most of a small machine to the learner
            obs, _ = env.reset(seed=int(rng.integers(1 << 30)))
            state, over = torch.zeros(1, HIDDEN), False
            while not over:
                env.annotate(state=state[0])  # stored beside this step, for the learner to start from
                q, state = network(torch.from_numpy(obs)[None, None], state)
                action = int(rng.integers(2) if rng.random() < epsilon else q.argmax())
                obs, _, terminated, truncated, _ = env.step(action)
                over = terminated or truncated


def td_errors(network: QNetwork, target: QNetwork, batch: dict[str, Tensor]) -> Tensor:
    """Double Q-learning with n-step returns, for the learning rows: [batch, LENGTH]."""
    learned, state = slice(BURN_IN, BURN_IN + LENGTH), batch["state"][:, 0]
    q = network(batch["obs"], state)[0]
    with torch.no_grad():
        values = target(batch["obs"], state)[0].gather(2, q.argmax(2, keepdim=True))[..., 0]
        later = torch.arange(BURN_IN, BURN_IN + LENGTH) + batch["return/steps"][:, learned]
        wanted = batch["return"][:, learned] + batch["return/discount"][:, learned] * values.gather(1, later)
    taken = q.gather(2, batch["action"][..., None])[:, learned, 0]
    errors: Tensor = (wanted.float() - taken) * batch["_learn"][:, learned]
    return errors


def learn(path: Path, network: QNetwork, updates: int) -> None:
    fields: dict[str, Any] = {
        "obs": "obs",
        "action": "action",
        "state": rs.Field("state", rows=1),
        "return": rs.NStep("reward", n=N_STEPS, gamma=0.97),
    }
    store = rs.wait_for(path, steps=100, timeout=120)
    windows = rs.Windows(store, LENGTH, burn_in=BURN_IN, lookahead=N_STEPS, stride=4, pad=True, fields=fields)
    sampler = rs.Prioritized(alpha=0.9, beta=0.6)
    loader = rs.Loader(windows, batch_size=32, sampler=sampler)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2e-3)

    for update, batch in enumerate(itertools.islice(loader, updates), 1):
        errors = td_errors(network, target, batch)
        optimizer.zero_grad()
        (batch["_weight"][:, None] * errors**2).mean().backward()
        optimizer.step()
        sampler.update(batch, errors)
        if update % 25 == 0:
            loader.refresh()  # new windows enter, evicted ones leave, and the rest keep their priorities
            target.load_state_dict(network.state_dict())
        if update % (updates // 10) == 0:
            store = loader.windows.store
            recent = store[-20:].episodes["length"].to_numpy().mean()
            print(f"update {update:4}: {store.num_steps:6,} steps stored, recent episodes last {recent:.0f} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    torch.manual_seed(0)
    torch.set_num_threads(1)
    network, context = QNetwork().share_memory(), torch.multiprocessing.get_context("spawn")
    stop = context.Event()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replay.rollouts")
        actors = [
            context.Process(target=act, args=(path, network, seed, epsilon, stop))
            for seed, epsilon in enumerate([0.3, 0.1] if quick else [0.3, 0.1, 0.02])
        ]
        for actor in actors:
            actor.start()
        try:
            learn(path, network, 20 if quick else 600)
        finally:
            stop.set()
            for actor in actors:
                actor.join()
        print(rs.open(path))


if __name__ == "__main__":
    main()
