"""Gymnasium wrappers that record every episode into a store."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import DTypeLike

from rolloutstore.arguments import whole_number
from rolloutstore.errors import ArgumentError, missing_extra
from rolloutstore.format.casting import checked_cast
from rolloutstore.format.codec_choice import CodecArgument
from rolloutstore.writing.episode_input import flatten
from rolloutstore.writing.open_episode import OpenEpisode
from rolloutstore.writing.writer import Writer

try:
    import gymnasium
    from gymnasium import spaces
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
except ImportError as error:
    raise missing_extra("Recording Gymnasium environments", "gym") from error

__all__ = ["Recorder", "VectorRecorder"]

_Row = dict[str, Any]
_OWN_COLUMNS = ("obs", "action", "reward", "terminated", "truncated", "pixels")
_FIXED_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete, spaces.Text)


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records `obs`, `action`, `reward`, `terminated` and `truncated` into the store at `path`.

    Row t holds an observation and the action taken on it, and `obs` has the final observation too. An episode
    that `reset()` or `close()` cuts short is stored as truncated. `pixels` adds what `render()` shows.
    `capacity`, `codec` and `dtypes` are the Writer's.

    >>> import gymnasium
    >>> from rolloutstore.gym import Recorder
    >>> env = Recorder(gymnasium.make("CartPole-v1"), "cartpole.rollouts")
    >>> obs, info = env.reset(seed=0)
    >>> env.annotate(log_prob=-0.7)
    >>> obs, reward, terminated, truncated, info = env.step(0)
    >>> env.close()
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        path: str | os.PathLike[str],
        *,
        pixels: bool = False,
        meta: Mapping[str, Any] | None = None,
        commit_every: int = 1,
        capacity: int | None = None,
        codec: CodecArgument = "auto",
        dtypes: Mapping[str, DTypeLike] | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise ArgumentError(f"Recorder wraps a gymnasium.Env, not {env!r:.80}. For vectors, use VectorRecorder.")
        super().__init__(env)
        _check_recordable(env.observation_space, env.action_space, env.render_mode, pixels)
        self.meta = dict(meta or {})
        """Per-episode values. An episode takes a copy at its first step."""
        self._pixels, self._resets_itself = pixels, _has_autoreset(env)
        self._annotations: _Row = {}
        self._recordings = _Recordings(1, path, commit_every, capacity=capacity, codec=codec, dtypes=dtypes)

    def annotate(self, **columns: Any) -> None:
        """More columns for the next step, such as the policy's state. Call it before every step, or never."""
        self._annotations |= _as_annotations(columns)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Stores a running episode as truncated, and begins the next."""
        self._recordings.cut(0)
        obs, info = self.env.reset(seed=seed, options=options)
        self._recordings.begin(0, self._seen(obs))
        self._recordings.commit_if_due()
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Records the step, and stores the episode if it ends."""
        running = self._recordings.is_running(0)
        if not running and not self._resets_itself:
            raise ArgumentError("No episode is running, so this step cannot be recorded. Call reset() first.")
        # Copied first: an environment may clip the action in place.
        taken = _row("action", self.action_space, action) | self._annotations
        self._recordings.check(0, taken)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._annotations = {}
        if running:
            self._recordings.step(0, taken | _outcome(reward, terminated, truncated), self._seen(obs), self.meta)
        else:
            self._recordings.begin(0, self._seen(obs))
        self._recordings.commit_if_due()
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        """Stores a running episode as truncated, commits, and closes the environment."""
        try:
            self._recordings.close()
        finally:
            self.env.close()

    def _seen(self, obs: Any) -> _Row:
        frame = {"pixels": np.array(self.env.render())} if self._pixels else {}
        return _row("obs", self.observation_space, obs) | frame


class VectorRecorder(VectorWrapper):
    """`Recorder` for a vector environment, in any autoreset mode. Episodes are stored in the order they end.

    >>> import gymnasium
    >>> from rolloutstore.gym import VectorRecorder
    >>> envs = VectorRecorder(gymnasium.make_vec("CartPole-v1", 2), "cartpole.rollouts")
    >>> obs, info = envs.reset(seed=0)
    >>> envs.annotate(log_prob=[-0.7, -0.7])
    >>> obs, rewards, terminated, truncated, info = envs.step(np.array([0, 1]))
    >>> envs.close()
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        path: str | os.PathLike[str],
        *,
        pixels: bool = False,
        meta: Mapping[str, Any] | None = None,
        commit_every: int = 1,
        capacity: int | None = None,
        codec: CodecArgument = "auto",
        dtypes: Mapping[str, DTypeLike] | None = None,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise ArgumentError(f"VectorRecorder wraps a VectorEnv, not {env!r:.80}. For one, use Recorder.")
        super().__init__(env)
        _check_recordable(env.single_observation_space, env.single_action_space, env.render_mode, pixels)
        self._mode = _autoreset_mode(env)
        # Without shared memory, reset() leaves a worker's autoreset pending, so its next step is another reset.
        unshared = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        self._autoreset_outlives_reset = unshared and self._mode == AutoresetMode.NEXT_STEP
        if pixels and self._mode == AutoresetMode.SAME_STEP:
            raise ArgumentError(
                "With same-step autoreset, an episode's last frame is gone before it can be rendered. Use another "
                "mode, or wrap each environment in gymnasium.wrappers.AddRenderObservation."
            )
        self.meta = dict(meta or {})
        """Per-episode values. An episode takes a copy at its first step."""
        self._pixels = pixels
        self._annotations: _Row = {}
        self._recordings = _Recordings(env.num_envs, path, commit_every, capacity=capacity, codec=codec, dtypes=dtypes)

    def annotate(self, **columns: Any) -> None:
        """More columns for the next step, each with a row for every environment."""
        batches = _as_annotations(columns)
        for name, batch in batches.items():
            if np.shape(batch)[:1] != (self.num_envs,):
                raise ArgumentError(f"{name!r} has shape {np.shape(batch)}. Give one row for each of {self.num_envs}.")
        self._annotations |= batches

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """As `Recorder.reset`, for every environment or those of `options["reset_mask"]`."""
        # Read first: Gymnasium takes the mask out of the options.
        chosen = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs))).tolist()
        obs, info = self.env.reset(seed=seed, options=options)
        seen = self._seen(obs)
        if self._autoreset_outlives_reset and self._recordings.begun:
            chosen = [i for i in chosen if self._recordings.is_running(i)]
        for i in chosen:
            self._recordings.cut(i)
            self._recordings.begin(i, seen[i])
        self._recordings.commit_if_due()
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Records each environment's step, unless that step only resets it."""
        lanes = range(self.num_envs)
        idle = [i for i in lanes if not self._recordings.is_running(i)]
        if idle and (self._mode != AutoresetMode.NEXT_STEP or not self._recordings.begun):
            raise ArgumentError(f"No episode is running in the environments {idle}. Call reset() first.")
        taken = {
            i: _row("action", self.single_action_space, actions, i) | {k: v[i] for k, v in self._annotations.items()}
            for i in lanes
            if i not in idle
        }
        for i, row in taken.items():
            self._recordings.check(i, row)
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self._annotations = {}
        for i, seen in enumerate(self._seen(obs)):
            ended = bool(terminated[i] or truncated[i])
            restarted = ended and self._mode == AutoresetMode.SAME_STEP
            if i in taken:
                after = self._final(info, i) if restarted else seen
                self._recordings.step(i, taken[i] | _outcome(rewards[i], terminated[i], truncated[i]), after, self.meta)
            if restarted or not (ended or i in taken):
                self._recordings.begin(i, seen)
        self._recordings.commit_if_due()
        return obs, rewards, terminated, truncated, info

    def close(self, **options: Any) -> None:
        """Stores the running episodes as truncated, commits, and closes the environments."""
        try:
            self._recordings.close()
        finally:
            self.env.close(**options)

    def _seen(self, obs: Any) -> list[_Row]:
        rows = [_row("obs", self.single_observation_space, obs, i) for i in range(self.num_envs)]
        if self._pixels:
            frames: Any = self.env.render()
            rows = [row | {"pixels": np.array(frame)} for row, frame in zip(rows, frames, strict=True)]
        return rows

    def _final(self, info: Mapping[str, Any], i: int) -> _Row:
        if "final_obs" not in info:
            raise ArgumentError("An episode ended, but info has no 'final_obs', which same-step autoreset promises.")
        return _row("obs", self.single_observation_space, info["final_obs"][i])


class _Recordings:
    """The running episode of each environment, and the Writer that they go to."""

    def __init__(self, count: int, path: str | os.PathLike[str], commit_every: int, **options: Any) -> None:
        self._commit_every = whole_number("commit_every", commit_every, 1)
        self._writer = Writer(path, alignment="obs_first", **options)
        self._seen: list[_Row | None] = [None] * count
        # The latest step is held back, since a reset or close may yet make it a truncated one.
        self._held: dict[int, tuple[OpenEpisode, _Row]] = {}
        self._ended = 0
        self.begun = False

    def is_running(self, lane: int) -> bool:
        return self._seen[lane] is not None

    def begin(self, lane: int, seen: _Row) -> None:
        self._seen[lane], self.begun = seen, True

    def check(self, lane: int, taken: _Row) -> None:
        """Refuses a step before the environment takes it."""
        if lane in self._held:
            before, now = (
                {name: np.shape(value) for name, value in row.items() if name.partition("/")[0] not in _OWN_COLUMNS}
                for row in (self._held[lane][1], taken)
            )
            if before != now:
                raise ArgumentError(f"This step is annotated with {now}, and the last with {before}. Keep them alike.")

    def step(self, lane: int, taken: _Row, after: _Row, meta: Mapping[str, Any]) -> None:
        # Taken out first, so that after an error no later step can continue an episode with a gap in it.
        seen, self._seen[lane] = self._seen[lane], None
        episode, held = self._held.pop(lane, None) or (self._writer.episode(meta=meta), None)
        if held:
            episode.step(held)
        self._held[lane], self._seen[lane] = (episode, (seen or {}) | taken), after
        if taken["terminated"] or taken["truncated"]:
            self.cut(lane)

    def cut(self, lane: int) -> None:
        final, self._seen[lane] = self._seen[lane], None
        if lane in self._held:
            episode, last = self._held.pop(lane)
            with episode:
                episode.step(last | {"truncated": last["truncated"] | ~last["terminated"]})
                episode.end(final)
            self._ended += 1

    def commit_if_due(self) -> None:
        if self._ended >= self._commit_every:
            self._ended = 0
            self._writer.commit()

    def close(self) -> None:
        with self._writer:
            for lane in sorted(self._held):
                self.cut(lane)


def _leaves(name: str, space: spaces.Space[Any], keys: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Each column of a space: its name, its own space, and the keys that lead to its value."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(f"{name}/{key}", part, (*keys, key))
    else:
        yield name, space, keys


def _row(root: str, space: spaces.Space[Any], tree: Any, lane: int | None = None) -> _Row:
    """A copy of a value, or of one environment's in a batch, in its space's dtypes and shapes."""
    row = {}
    for name, leaf, keys in _leaves(root, space):
        value = tree
        for key in keys if lane is None else (*keys, lane):
            value = value[key]
        if not isinstance(leaf, spaces.Text):
            value = np.array(flatten({name: value})[name])
            if value.squeeze().shape != tuple(n for n in leaf.shape if n != 1):
                raise ArgumentError(f"{name!r} has shape {value.shape}, but its space {leaf} has {leaf.shape}.")
            value = checked_cast(value.reshape(leaf.shape), leaf.dtype, repr(name))
        row[name] = value
    return row


def _outcome(reward: Any, terminated: Any, truncated: Any) -> _Row:
    flags = {"terminated": np.bool_(bool(terminated)), "truncated": np.bool_(bool(truncated))}
    return {"reward": np.array(flatten({"reward": reward})["reward"], np.float64), **flags}


def _as_annotations(columns: _Row) -> _Row:
    for name in columns:
        if name.partition("/")[0] in _OWN_COLUMNS:
            raise ArgumentError(f"{name!r} is a column of the recorder's own. Annotate under another name.")
    return copy.deepcopy(flatten(columns))


def _check_recordable(obs: spaces.Space[Any], action: spaces.Space[Any], render_mode: str | None, pixels: bool) -> None:
    for name, space, _ in (*_leaves("obs", obs), *_leaves("action", action)):
        if not isinstance(space, _FIXED_SPACES):
            raise ArgumentError(f"{name!r} has the space {space}, of no fixed shape. Pad it in a wrapper first.")
    if pixels and render_mode != "rgb_array":
        raise ArgumentError(f"pixels=True needs an environment made with render_mode='rgb_array', not {render_mode!r}.")


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    return isinstance(env, gymnasium.wrappers.Autoreset) or (
        isinstance(env, gymnasium.Wrapper) and _has_autoreset(env.env)
    )


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first: vector environments of one class share, and overwrite, one metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ArgumentError(
            f"The environment's autoreset mode is {mode!r}, so its episodes cannot be told apart. "
            "Set env.metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None
