"""Pairs bundles of data files with frames, and lists the units of a source."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from rolloutstore.converters.folders import frames, words
from rolloutstore.converters.folders.bundles import bundles, whole_folder
from rolloutstore.converters.folders.clips import Shot
from rolloutstore.converters.folders.inventory import Key, take_inventory
from rolloutstore.converters.folders.named_frames import path_columns
from rolloutstore.converters.folders.unit import FileUnit

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import name_pattern, natural_key
from rolloutstore.ingest.protocol import Layout, Listing, Reading, Source

_PEEKS = 3


def find(source: Source, start: Path, destination: Path) -> Listing:
    found = take_inventory(source, source.root, start, destination)
    shots = found.shots
    if source.options.frames:
        elsewhere = Path(source.options.frames)
        other = take_inventory(source, elsewhere, elsewhere, destination)
        if not other.shots and not any(map(words.is_text, (p for paths in found.data.values() for p in paths))):
            raise SourceError(f"{elsewhere}: `frames` names a folder without frames or GIFs.")
        found.ignored += [shot.name for shot in shots.values() if not elsewhere.is_relative_to(source.root)]
        found.size += 0 if elsewhere.is_relative_to(source.root) else other.size
        shots = other.shots
    units, waiting = [], []
    for key, paths in found.data.items():
        if key in shots and (bundle := whole_folder(paths, shots[key].clips[0].count)):
            shot = shots.pop(key)
            units.append(FileUnit(bundle.name if bundle.name != "." or not key else shot.name, bundle, (shot,)))
            continue
        for bundle in bundles(paths):
            unit, own = FileUnit(bundle.name, bundle), (*key, bundle.stem)
            is_sibling = own in shots and not any(map(words.is_generic, shots[own].name.split("/")))
            if own in shots and (is_sibling or not bundle.stem.isdigit()):
                units.append(replace(unit, shots=(shots.pop(own),)))
            else:
                waiting.append((own, unit))
    pairing = _Pairing(source, shots)
    units += pairing.pair(sorted(waiting, key=lambda pair: natural_key(pair[1].name)))
    loose = [clip.place for shot in shots.values() for clip in shot.clips] if pairing.data_leads else []
    units += [] if pairing.data_leads else [FileUnit(shot.name, None, (shot,)) for shot in shots.values()]
    if found.litter:
        pairing.guesses.append(f"{found.litter:,} hidden or system files are ignored")
    units.sort(key=lambda unit: natural_key(unit.name))
    return Listing(_with_tasks(units), found.size, pairing.guesses, found.ignored, loose)


def _with_tasks(units: list[FileUnit]) -> list[FileUnit]:
    """A task is the number in its file's name, which stays as files are added, or else that name."""
    names = Counter(unit.name for unit in units)
    numbers = [words.numbers(words.stem(unit.name))[-1:] for unit in units]
    counts = Counter(numbers)
    numbered = all(counts[n] == 1 and isinstance(n[0], int) and n[0] < 2**63 for n in numbers if n)
    result = []
    for unit, number in zip(units, numbers, strict=True):
        name = unit.name if names[unit.name] == 1 or unit.bundle is None else unit.bundle.files[0][0]
        task = int(number[0]) if numbered and number else name.encode(errors="backslashreplace").decode()
        result.append(replace(unit, name=name, task=task))
    return result


@dataclass(frozen=True)
class _Peek:
    """What the first file of a series shows about the frames it expects."""

    episodes: int = 1
    has_steps: bool = True
    has_obs: bool = False
    names_frames: bool = False
    numbers_episodes: bool = False


class _Pairing:
    def __init__(self, source: Source, shots: dict[Key, Shot]) -> None:
        self.source, self.shots = source, shots  # shots leave as they are paired
        self.guesses: list[str] = []
        self.data_leads = False  # whether frames that are left over lack their rows, rather than stand alone

    def pair(self, waiting: list[tuple[Key, FileUnit]]) -> list[FileUnit]:
        by_series = defaultdict(list)
        for key, unit in waiting:
            by_series[name_pattern(unit.name)].append((key, unit))
        numbered = [members for pattern, members in by_series.items() if "#" in pattern]
        unnumbered = defaultdict(list)  # such as push.pkl and reach.pkl
        for key, unit in (m for pattern, members in by_series.items() if "#" not in pattern for m in members):
            unnumbered[(key[:-1], Path(unit.name).suffix, unit.incidental and unit.name)].append((key, unit))
        groups = sorted([*numbered, *unnumbered.values()], key=lambda m: (m[0][1].incidental, -len(m)))
        return [unit for members in groups for unit in self._pair_series(members)]

    def _peek(self, units: list[FileUnit]) -> _Peek:
        for unit in units[:_PEEKS]:
            reading = Reading(self.source)
            try:
                episodes = [episode for episode in unit.rows(reading) if episode.length]
            except SourceError:
                continue  # reported when it is surveyed
            if episodes:
                first, roles = episodes[0], set(reading.roles(episodes[0].values).values())
                has_id = frames.episode_id(first, reading) is not None
                is_log = has_id and any(episode.length > 1 for episode in episodes)
                return _Peek(
                    len(episodes),
                    is_log or bool({"obs", "action"} & roles) or len(units) > 1,
                    "obs" in roles,
                    bool(path_columns(first, reading)),
                    is_log and (len(episodes) > 1 or frames.frame_counter(first) is not None),
                )
        return _Peek(has_steps=len(units) > 1 or (not units[0].incidental and self._is_unreadable(units[0])))

    def _is_unreadable(self, unit: FileUnit) -> bool:
        try:
            self.source.load(self.source.root / unit.name)
        except SourceError:
            return True
        return False

    def _pair_series(self, members: list[tuple[Key, FileUnit]]) -> list[FileUnit]:
        units = [unit for _, unit in members]
        if not self.shots:
            return units
        peek = self._peek(units)
        if not (peek.has_steps or peek.names_frames):
            return units
        self.data_leads = True
        if peek.names_frames:
            return units
        if peek.numbers_episodes and (by_id := self._by_id()):
            return [replace(unit, by_id=by_id) for unit in units]
        shots = sorted(self.shots.values(), key=lambda shot: natural_key(shot.name))
        folders = defaultdict(list)
        for shot in shots:
            folders[shot.key[:-1]].append(shot)
        singles = {shot.key: [shot] for shot in shots}
        is_gif = shots[0].clips[0].is_gif
        choices = [folders] if peek.episodes > 1 and len(shots) > len(units) else [singles, folders]
        for groups in choices:
            is_task = groups is folders and any(groups)
            sizes = Counter(map(len, groups.values()))
            if groups is folders and peek.has_obs and not sizes[peek.episodes] and not (is_gif and len(units) > 1):
                continue
            if (paired := self._match(members, groups, peek, is_task)) is not None:
                return paired
        if not peek.has_obs or self.source.options.frames:
            raise SourceError(
                f"{self.source.root / units[0].name}: its series has {len(units)} files, and there are frames of "
                f"{len(shots)} episodes in {len(folders)} folders, such as {shots[0].name}. Neither their numbers "
                "nor their counts match. Name the frames' folder with `frames`, or number both alike."
            )
        return units

    def _by_id(self) -> dict[str, Shot]:
        names = [(shot.key[-1], shot) for shot in self.shots.values() if shot.key]
        numbers = [(str(found[-1]), shot) for name, shot in names if (found := words.numbers(name))]
        return dict(names) | dict(numbers) if len(dict(numbers)) == len(numbers) else {}

    def _match(
        self, members: list[tuple[Key, FileUnit]], groups: dict[Key, list[Shot]], peek: _Peek, is_task: bool
    ) -> list[FileUnit] | None:
        """By the numbers in their names where those agree, else the i-th with the i-th."""
        for depth in (None, -1):
            by_number = {words.numbers(*key)[depth:]: key for key in groups}
            wanted = [words.numbers(*key)[depth:] for key, _ in members]
            is_unique = len(by_number) == len(groups) and len(set(wanted)) == len(wanted) and all(wanted)
            hits = sum(number in by_number for number in wanted) if is_unique else 0
            if hits == len(members) or (hits * 2 >= len(members) and len(groups) != len(members)):
                keys, how = [by_number.get(number) for number in wanted], "the same number"
                break
        else:
            if len(groups) != len(members):
                return None
            keys, how = list(groups), "the same place in natural order"
        looks_like_plots = (
            peek.has_obs
            and not is_task
            and all(
                clip.count < 2 and not clip.is_gif for key in keys if key is not None for clip in groups[key][0].clips
            )
        )
        if looks_like_plots:
            return None
        self.guesses.append(f"each data file goes with the frames that have {how}")
        paired = []
        for (_, unit), key in zip(members, keys, strict=True):
            if key is None:
                paired.append(replace(unit, fault="it has no frames, though the files like it have."))
            else:
                shots = tuple(self.shots.pop(shot.key) for shot in groups[key])
                paired.append(replace(unit, shots=shots, is_task=is_task))
        return paired


LAYOUT = Layout(find)
