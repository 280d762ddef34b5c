"""`read=`, `files=`, and a store with several sources or edits."""

import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from conversion.sources import (
    assert_holds,
    content,
    convert,
    convert_losing,
    joined,
    make_episodes,
    refusal,
    save_npzs,
    save_pickle,
    transitions,
)

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.ingest.compare import compare_with_source

EPISODES = make_episodes((9, 14, 11, 5, 8))
READER = """
import numpy as np
def episodes(path):
    rows = np.loadtxt(path)
    yield {"observations": rows[:, :2], "reward": rows[:, 2], "robot": path.stem}
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_function_gets_workers_options_and_resuming(src, out, small_segments):
    buffer = np.zeros((20, 4), "f4")

    def read(path):
        for episode in EPISODES[int(path.stem) : int(path.stem) + 2]:
            buffer[: len(episode["obs"])] = episode["obs"]
            yield {"states": buffer[: len(episode["obs"])], "reward": episode["reward"].tolist(), "task": "reach"}

    for name in ("0.trial", "2.trial", "notes.txt"):
        (src / name).write_text("x")
    options = {"read": read, "files": "*.trial", "dtypes": {"obs": "f8"}, "workers": 2}
    truth = [{"obs": e["obs"].astype("f8"), "reward": e["reward"]} for e in EPISODES]
    assert_holds(convert(src, out, **options), truth[:4])
    (src / "4.trial").write_text("x")
    refusal(src, "Give it again", error=rs.PathExistsError, dst=out)
    with ThreadPoolExecutor(1) as pool:
        assert_holds(store := convert(src, out, executor=pool, **options), truth)
    assert store[4].meta == {"task": "reach"}
    assert "5 episodes" in compare_with_source(out, src, read=read)


def test_a_function_on_the_command_line(src, out, tmp_path):
    (tmp_path / "my.py").write_text(READER)
    for number in (1, 2):
        np.savetxt(src / f"{number}.bag", np.arange(12.0).reshape(4, 3) * number)
    (tmp_path / "raw.xyz").write_bytes(bytes(range(256)))
    hint = CliRunner().invoke(main, ["convert", str(tmp_path / "raw.xyz"), str(out)]).output
    assert "def episodes(path):" in hint and "--read my.py:episodes" in hint
    read = ["--read", f"{tmp_path / 'my.py'}:episodes"]
    assert CliRunner().invoke(main, ["convert", str(src), str(out), *read, "--files", "*.bag"]).exit_code == 0
    assert rs.open(out)[1]["reward"][:].tolist() == [4, 10, 16, 22]
    verify = ["verify", str(out), "--source", str(src)]
    assert "--read" in CliRunner().invoke(main, verify).output
    assert "bit for bit" in CliRunner().invoke(main, [*verify, *read]).output
    (src / "3.bag").write_text("oops")
    failed = CliRunner().invoke(main, ["convert", str(src), str(out), *read]).output
    assert "3.bag: `read` raised ValueError in line 4 of my.py" in failed


def test_a_function_s_episodes_are_audited(src):
    (src / "a").write_text("x")
    refusal(src, "break off", read=lambda path: [joined(transitions())])
    assert_holds(convert(src, read=lambda path: joined(transitions()), boundaries="done"), transitions())
    refusal(src, "must yield a dict", read=lambda path: [np.ones(3)])


def test_files_chooses_among_the_data(src):
    save_npzs(src / "train", EPISODES[:3])
    save_npzs(src / "test", EPISODES[3:])
    assert_holds(convert(src, files="train/*"), EPISODES[:3])
    assert_holds(convert(src, files=["*_0.npz"]), [EPISODES[3], EPISODES[0]])
    refusal(src, "fits `files`", files="*.h5")


def test_a_second_source_appends_once_though_its_files_have_the_same_names(src, out, tmp_path):
    convert(save_npzs(src, EPISODES[:2]), out, dtypes={"reward": "f4"})
    more = save_npzs(tmp_path / "more", EPISODES[2:4])
    truth = [e | {"reward": e["reward"].astype("f4")} for e in EPISODES]
    refusal(more, "--append", error=rs.PathExistsError, dst=out)
    copy = shutil.copytree(more, tmp_path / "copy", copy_function=shutil.copyfile)
    for source in (more, more, copy, src):
        assert_holds(convert(source, out, append=True), truth[:4])
    assert_holds(convert(save_npzs(more, EPISODES[4:], 2), out), truth)
    assert "All 2 episodes" in compare_with_source(out, src) and "All 3 episodes" in compare_with_source(out, more)


def test_appending_to_a_writer_s_store_needs_its_columns(src, out):
    with rs.Writer(out) as writer:
        writer.add(EPISODES[0])
    before, other = content(out), {"x": EPISODES[1]["obs"], "action": EPISODES[1]["action"], "r": EPISODES[1]["reward"]}
    refusal(save_pickle(src / "a.pkl", other), "no column 'x'", "`rename`", dst=out, append=True)
    refusal(src, "lacks 'obs'", dst=out, append=True, drop="x")
    refusal(src, "`dtypes`", dst=out, append=True, rename={"x": "obs"}, dtypes={"x": "f8"})
    assert content(out) == before
    assert_holds(convert(src, out, append=True, rename={"x": "obs"}), EPISODES[:2])


def grow(path, stop):
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(EPISODES[:stop]):
            file.create_group(f"episode_{number}").update(episode | {"seed": number})
    return path


def test_converting_again_follows_the_store_s_edits(src, out):
    store = convert(grow(src / "a.h5", 3), out).delete([1]).drop_columns(["action", "seed"])
    store.rename_columns({"obs": "state"}).update(0, reward=np.zeros(9))
    store = convert(grow(src / "a.h5", 5), out)
    assert store.episodes["id"].to_pylist() == [0, 2, 3, 4]
    assert_holds(store, [{"state": EPISODES[i]["obs"]} for i in (0, 2, 3, 4)])
    assert list(store.schema) == ["state", "reward"] and store[3].meta == {} and not store[0]["reward"][:].any()
    assert len(convert(src / "a.h5", out, append=True)) == 4
    assert len(convert(save_npzs(src / "more", EPISODES[:1]), out, append=True)) == 5


def test_a_replaced_column_does_not_get_rows_on_the_old_scale(src, out):
    store = convert(save_npzs(src, EPISODES[:2]), out)
    store.add_columns(lambda reward: {"reward": reward / 10}, inputs=["reward"], replace=True)
    store = convert_losing(save_npzs(src, EPISODES[2:3], 2), "old scale", dst=out)
    assert ["reward" in episode for episode in store] == [True, True, False]


def test_a_further_source_leaves_out_what_was_replaced_in_a_written_store(src, tmp_path):
    with rs.Writer(tmp_path / "out") as writer:
        writer.add(EPISODES[0])
    rs.open(tmp_path / "out").add_columns(lambda reward: {"reward": reward / 10}, inputs=["reward"], replace=True)
    store = convert_losing(save_npzs(src, EPISODES[1:2]), "old scale", dst=tmp_path / "out", append=True)
    assert ["reward" in episode for episode in store] == [True, False]


def test_a_url_is_named_as_one_without_its_password(tmp_path):
    with pytest.raises(rs.SourceError, match="'https://localhost/runs' is a URL"):
        rs.convert("https://me:password@localhost/runs?secret=password", tmp_path / "out")


def test_a_recipe_path_that_does_not_work_is_named(src):
    save_npzs(src, EPISODES)
    refusal(src, "recipe", error=rs.ArgumentError, recipe=src)
    refusal(src, "cannot be saved", error=rs.ArgumentError, save_recipe=src / "missing/r.toml")


@pytest.mark.parametrize("files", ["b.tar", "b*.tar/*.npz", "episode_1.npz"])
def test_files_chooses_among_archives(src, tmp_path, files):
    save_npzs(tmp_path / "loose", EPISODES[:2])
    for index, name in enumerate("ab"):
        with tarfile.open(src / f"{name}.tar", "w") as tar:
            tar.add(tmp_path / f"loose/episode_{index}.npz", f"episode_{index}.npz")
    assert_holds(convert(src, files=files), EPISODES[1:2])


def test_a_link_that_leaves_an_archive_is_refused(src, tmp_path):
    link = tarfile.TarInfo("episode_1.npz")
    link.type, link.linkname = tarfile.SYMTYPE, "elsewhere"
    with tarfile.open(src / "a.tar", "w") as tar:
        tar.add(save_npzs(tmp_path / "loose", EPISODES[:1]) / "episode_0.npz", "episode_0.npz")
        tar.addfile(link)
    refusal(src, "a.tar/episode_1.npz", "not in the archive")
    assert_holds(convert(src, drop="episode_1.npz"), EPISODES[:1])
