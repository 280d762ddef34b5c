"""The recipe is inferred once, can be edited, and is all that later runs go by."""

import re

import numpy as np
import pytest
from click.testing import CliRunner
from conversion.sources import (
    assert_holds,
    convert,
    joined,
    make_episodes,
    refusal,
    save_npzs,
    save_pickle,
    segment_bytes,
    steps_of,
    transitions,
    with_flag,
)

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.ingest.compare import compare_with_source

EPISODES = make_episodes()
LOG = "action;reward;room;won\n1;0,5;007;y\n0;1,5;012;n\n"


def edited(source, old, new, **options):
    text = str(convert(source, dry_run=True, **options).recipe)
    assert old in text
    (path := source.parent / "edited.toml").write_text(text.replace(old, new))
    return path


def forbid_guesses(monkeypatch):
    for name in ("groups.find_series", "marks.guess_marks", "axes.guess_axes", "layout.guess_fields"):
        monkeypatch.setattr(f"rolloutstore.converters.guess.{name}", None)


def test_a_saved_recipe_gives_the_same_store_without_a_guess(src, tmp_path, monkeypatch):
    truth = transitions((9, 14, 11, 5, 6))
    np.savez(src / "1.npz", **joined(truth[:2]))
    save_pickle(src / "2.pkl", [tuple(step.values()) for step in steps_of(truth[2:3])])
    save_pickle(src / "3.pkl", truth[3:])
    arguments = ["convert", str(src), str(tmp_path / "out"), "--dtypes", "reward=float32"]
    assert CliRunner().invoke(main, [*arguments, "--dry-run", "--save-recipe", str(tmp_path / "r.toml")]).exit_code == 0
    inferred = convert(src, dtypes={"reward": "float32"})
    assert_holds(inferred, [{"obs": episode["obs"]} for episode in truth])
    assert convert(src, recipe=tmp_path / "r.toml", dry_run=True).guesses == []
    assert segment_bytes(convert(src, recipe=tmp_path / "r.toml")) == segment_bytes(inferred)
    assert "bit for bit" in compare_with_source(inferred.path, src)
    np.savez(src / "4.npz", **joined(truth[:2]))
    assert len(convert(src, inferred.path)) == 7


def test_a_container_s_guesses_are_in_the_recipe(src):
    (src / "a.csv").write_text(LOG, "utf-16")
    text = str(convert(src, dry_run=True).recipe)
    for line in ('encoding = "utf-16"', 'delimiter = ";"', 'reward = "decimal_comma"', 'won = "flag"'):
        assert line in text
    assert convert(src)[0]["room"][:].tolist() == [7, 12]
    store = convert(src, recipe=edited(src, 'room = "number"', 'room = "text"'))
    (src / "b.csv").write_text(LOG, "utf-16")
    assert [e["room"][:].tolist() for e in convert(src, store.path)] == [["007", "012"]] * 2


def test_files_saved_in_other_ways_keep_their_own_spelling(src, tmp_path):
    for number in range(3):
        (src / f"{number}.csv").write_text(LOG if number == 1 else LOG.replace(",", ".").replace(";", ","))
    assert_holds(convert(src, tmp_path / "out"), [{"reward": np.array([0.5, 1.5])}] * 3)
    (src / "3.csv").write_text(LOG.replace(";", "\t"))
    assert_holds(convert(src, tmp_path / "out"), [{"reward": np.array([0.5, 1.5])}] * 4)
    assert "4 episodes" in compare_with_source(tmp_path / "out", src)


def test_a_file_that_is_ambiguous_alone_is_read_like_the_others(src):
    parts = [make_episodes((4,) * count, count) for count in (3, 5, 40)]
    save_npzs(src, [{key: np.stack([e[key] for e in part]) for key in part[0]} for part in parts])
    for number in range(3):
        (src / f"episode_{number}.npz").rename(src / f"batch_{number}.npz")
    refusal(src / "batch_2.npz", "ambiguous")
    assert_holds(convert(src), [episode for part in parts for episode in part])


def test_marks_roles_and_axes_can_be_edited(src):
    np.savez(src / "a.npz", **joined(with_flag(EPISODES)), level=np.arange(34) // 20)
    assert [*map(len, convert(src, recipe=edited(src, 'done = "ends"', 'level = "ids"')))] == [20, 14]
    assert "terminated" in convert(src, recipe=edited(src, 'done = "done"', 'done = "terminated"')).schema
    refusal(src, "'dune'", error=rs.ArgumentError, recipe=edited(src, 'done = "ends"', 'dune = "ends"'))
    np.savez(src / "a.npz", obs=np.arange(60.0).reshape(4, 5, 3))
    assert len(convert(src, recipe=edited(src, '"flat"', '"stacked"'))) == 4


@pytest.mark.parametrize(
    ("old", "new", "word"),
    [
        ('"flat"', '"round"', "stacked"),
        ("trim =", "trin =", "trin"),
        ("axes =", "axes", "line"),
        ("version = 2", "version = 0", "version"),
    ],
)
def test_a_wrong_recipe_is_named(src, old, new, word):
    refusal(save_npzs(src, EPISODES), "edited.toml", word, error=rs.ArgumentError, recipe=edited(src, old, new))


def test_a_refusal_still_saves_the_recipe_that_settles_it(src, tmp_path):
    order = np.argsort(np.concatenate([np.arange(len(e["obs"])) for e in EPISODES]), kind="stable")
    flat = joined([e | {"episode": np.full(len(e["obs"]), i)} for i, e in enumerate(EPISODES)])
    np.savez(src / "a.npz", **{key: rows[order] for key, rows in flat.items()})
    line = re.search(r'lanes = "\w+"', refusal(src, "mixed", save_recipe=tmp_path / "r.toml"))[0]
    (tmp_path / "r.toml").write_text((tmp_path / "r.toml").read_text() + f"{line}\n")
    assert_holds(convert(src, recipe=tmp_path / "r.toml"), EPISODES)


def test_a_store_refuses_a_recipe_that_reads_its_files_differently(src, tmp_path):
    np.savez(src / "a.npz", **joined(with_flag(EPISODES)), level=np.arange(34) // 20)
    convert(src, tmp_path / "out")
    assert len(convert(src, tmp_path / "out", recipe=convert(src, dry_run=True).recipe)) == 3
    refusal(src, "read differently", dst=tmp_path / "out", recipe=edited(src, 'done = "ends"', 'level = "ids"'))


@pytest.mark.parametrize(
    ("saved", "passed", "flags"),
    [
        ({"codec": "jpeg"}, {"codec": "auto"}, ["--codec", "auto"]),
        ({"gray": True}, {"gray": False}, ["--no-gray"]),
        ({"min_length": 7}, {"min_length": 1}, ["--min-length", "1"]),
        ({"resize": 8}, {"resize": None}, None),
        ({"drop": "obs"}, {"drop": None}, None),
        ({"boundaries": 2}, {"boundaries": None}, None),
    ],
)
def test_an_option_at_its_default_overrides_a_recipe(src, tmp_path, saved, passed, flags):
    rng, recipe = np.random.default_rng(0), tmp_path / "r.toml"
    truth = [{"obs": rng.integers(0, 256, (n, 32, 32, 3), "u1"), "reward": np.ones(n)} for n in (6, 8)]
    rs.convert(save_npzs(src, truth), tmp_path / "first", save_recipe=recipe, workers=1, **saved)
    assert_holds(convert(src, recipe=recipe, **passed), truth)
    refusal(src, "other options", error=rs.PathExistsError, dst=tmp_path / "first", **passed)
    if flags:
        CliRunner().invoke(main, ["convert", str(src), str(tmp_path / "out"), "--recipe", str(recipe), *flags])
        assert_holds(rs.open(tmp_path / "out"), truth)


def test_clock_and_folder_override_the_recipe(src):
    for name in ("leader", "follower"):
        np.savez(src / f"{name}.npz", obs=np.ones((100, 2)), action=np.ones((100, 2)), time=np.arange(100) / 50)
    assert [*map(len, convert(src, recipe='layout = [{clock = "none"}]', clock=10))] == [20, 20]
    recipe = convert(src, dry_run=True, boundaries="file").recipe
    assert "leader/obs" in convert(src, recipe=recipe, boundaries="folder").schema
