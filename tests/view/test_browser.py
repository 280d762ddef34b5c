"""The viewer as a user meets it, in headless Chromium."""

import re
import shlex
import threading
import time

import numpy as np
from click.testing import CliRunner
from playwright.sync_api import expect
from view.viewer_page import at_step, button, captions, card, eventually, ids, pictures, value
from view.viewer_stores import (
    CAMERAS,
    CUT_OFF,
    HOSTILE,
    damage,
    driving_episode,
    driving_store,
    hostile_store,
    many_episodes,
    robot_episode,
    robot_store,
    write_store,
)

from rolloutstore.cli.main import main
from rolloutstore.view import answers


def test_keys_scrub_and_frames_and_plots_follow(visit, tmp_path):
    page, obs = visit(driving_store(tmp_path / "s"), "#0?camera=obs&difference=1"), driving_episode(0)["obs"]
    at_step(page, 0, 11)
    for key in ("Shift+ArrowRight", "ArrowLeft", "ArrowLeft", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".plot .value")).to_have_text(["9", "-18", "9.0", "9.5", "False"])
    at_step(page, 9, 11)
    frame, following, difference = pictures(page)
    np.testing.assert_array_equal(frame, obs[9])
    np.testing.assert_array_equal(following, obs[10])
    np.testing.assert_array_equal(difference, np.minimum(3 * abs(obs[9].astype(int) - obs[10]), 255))
    expect(page.locator(".plot .name")).to_have_text(["action", "reward", "priority", "terminated"])
    eventually(
        lambda: page.locator(".cursor").evaluate_all("all => all.map(cursor => cursor.style.left)") == ["75%"] * 4
    )

    page.keyboard.press("End")
    at_step(page, 11, 11)
    np.testing.assert_array_equal(pictures(page)[1], obs[12])
    page.keyboard.press("ArrowDown")
    at_step(page, 0, 39)
    chart = page.locator(".chart").first
    chart.click(position={"x": chart.bounding_box()["width"] * 13 / 40, "y": 10})
    at_step(page, 13, 39)
    page.fill("#scrubber", "30")
    at_step(page, 30, 39)
    expect(page).to_have_url(re.compile(r"#1/30\?"))
    page.reload()
    at_step(page, 30, 39)


def test_a_reconstruction_stands_beside_its_frame(visit, tmp_path):
    page, obs = visit(driving_store(tmp_path / "s")), driving_episode(0)["obs"]
    page.click("#difference")
    expect(captions(page)).to_have_text(["obs · step 0", "recon · step 0", "difference × 3"])
    frame, reconstruction, _ = pictures(page)
    np.testing.assert_array_equal(frame, obs[0])
    np.testing.assert_array_equal(reconstruction, obs[0] // 2 + 100)


def test_the_table_sorts_and_filters(visit, tmp_path):
    page = visit(driving_store(tmp_path / "s"))
    expect(page.locator("#rows tr").nth(1).locator("td")).to_have_text(
        ["", "1", "40", "-780", "0", "0", "0", "0", "pick up"]
    )
    page.get_by_role("button", name="return").click()
    expect(ids(page)).to_have_text(["1", "0", "2"])
    page.get_by_role("button", name="return").click()
    expect(ids(page)).to_have_text(["2", "0", "1"])
    page.keyboard.press("/")
    page.keyboard.type("task = reach length > 5")
    expect(ids(page)).to_have_text(["0"])
    expect(page.locator(".histogram figcaption")).to_have_text(["returnmean 66", "lengthmean 12"])
    page.fill("#filter", "lenght > 5")
    expect(page.locator("#filter-error")).to_contain_text("Did you mean 'length'?")
    page.fill("#filter", "nowhere")
    expect(page.locator("#matches")).to_have_text("No episodes")
    expect(page.locator("#filter-note")).to_contain_text("'nowhere' was searched for as text")
    page.fill("#filter", "length ≥ 40 or task = 'reach' AND return > 80")
    expect(ids(page)).to_have_text(["2", "1"])


def test_every_kind_of_frame_is_drawn(visit, tmp_path):
    ramp = np.add.outer(np.arange(32), np.arange(48)) / 78
    planes = np.stack([np.roll(ramp, 4 * shift, axis=1) for shift in range(12)])
    rows = {
        "grey": (ramp * 255).astype(np.uint8),
        "depth": np.where(ramp > 0.8, np.nan, ramp * 900 + 400),
        "channels first": planes[:3].astype(np.float16) * 2 - 1,
        "many": planes.transpose(1, 2, 0),
    }
    page = visit(write_store(tmp_path / "s", [{name: np.stack([row, row[::-1]]) for name, row in rows.items()}]))
    expect(captions(page)).to_have_text([f"{name} · step 0" for name in ("channels first", "grey", "depth", "many")])
    eventually(lambda: [picture.shape for picture in pictures(page)] == [(32, 48, 3)] * 3 + [(98, 195, 3)])
    page.click("#difference")
    page.keyboard.press("End")
    expect(page.locator("#panels")).to_contain_text("no final frame is stored")


def test_a_store_without_images(visit, tmp_path):
    wave = np.sin(np.arange(50_000)[:, None] / 3000 + np.arange(17))
    reward = np.where(np.arange(50_000) == 31_337, 5.0, 0.0)
    wave[20_001, 16], wave[40_001, 0] = -np.inf, np.nan
    columns = {"obs": wave, "reward": reward, "value": np.full(50_000, np.nan), "note": ["go left"] * 50_000}
    page = visit(write_store(tmp_path / "s", [columns]))
    at_step(page, 0, "49,999")
    expect(page.locator("#panels")).to_be_hidden()
    expect(page.locator(".plot .range")).to_have_text(
        ["0 to 5", "-1 to 1", "no finite values"]
    )  # the one spike is kept
    expect(page.locator(".plot").nth(1)).to_contain_text("16–16 of 17")
    for kind in ("nan", "infinite"):  # one value in 850,000, whether or not its element is drawn
        marks = card(page, "obs").locator(f".mark.{kind}")
        eventually(
            lambda marks=marks: (
                marks.evaluate_all("all => all.map(mark => mark.getBoundingClientRect().width >= 3)") == [True]
            )
        )
    expect(page.locator("#texts dd")).to_have_text("go left")


def test_an_empty_store_fills_by_itself(visit, tmp_path):
    page = visit(write_store(tmp_path / "s", []))
    expect(page.locator("#empty")).to_be_visible()
    driving_store(tmp_path / "s")
    at_step(page, 0, 11)


def test_a_hundred_thousand_episodes(visit, tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 30, 100_000)
    rewards = rng.normal(size=lengths.sum())
    returns = np.add.reduceat(rewards, np.cumsum(lengths) - lengths)
    page = visit(many_episodes(tmp_path / "s", lengths, rewards))
    expect(page.locator("#matches")).to_have_text("1–100 of 100,000")
    expect(page.locator("#progress")).to_have_text("Checked all 100,000 episodes")
    expect(page.locator(".histogram figcaption").first).to_contain_text(f"mean {returns.mean():.4g}")
    counts = page.locator(".histogram rect").evaluate_all("bars => bars.map(bar => Number(bar.dataset.count))")
    assert counts[:24] == np.histogram(returns, 24)[0].tolist()
    assert counts[24:] == np.bincount((lengths - 1) // 2).tolist()
    page.get_by_role("button", name="return").click()
    order = np.argsort(returns)
    expect(ids(page)).to_have_text([str(id) for id in order[:100]])
    ids(page).last.click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#episode")).to_have_text(f"Episode {order[100]}")
    page.fill("#filter", "length >= 20 return < 0")
    expect(page.locator("#matches")).to_have_text(f"1–100 of {((lengths >= 20) & (returns < 0)).sum():,}")
    page.goto(visit.viewer.url + "#77777")
    expect(page.locator("#matches")).to_have_text("77,701–77,800 of 100,000")
    expect(page.locator("tr[aria-current=true]")).to_contain_text("77777")
    expect(page.locator("tr[aria-current=true]")).to_be_in_viewport()


def test_names_and_text_stay_text(visit, tmp_path):
    page = visit(hostile_store(tmp_path / "<b>s"))
    button(page, "obs").click()
    expect(captions(page)).to_have_text([f"frame{HOSTILE} · step 0"])
    expect(page).to_have_url(re.compile("camera=frame"))
    page.reload()
    expect(captions(page)).to_have_text([f"frame{HOSTILE} · step 0"])
    eventually(lambda: (pictures(page)[0] == 200).all())
    expect(page.locator("#name")).to_have_text("<b>s")
    expect(page.locator(".plot .name")).to_have_text([f"plot{HOSTILE}", "__proto__"])
    expect(page.locator("#rows td")).to_have_text(["", "0", "3", "0", "0", "2", HOSTILE, HOSTILE])
    expect(page.locator("dd")).to_have_text([HOSTILE] * 3)
    page.locator("th button").nth(5).click()
    expect(page.locator("th").nth(6)).to_have_attribute("aria-sort", "ascending")
    assert page.evaluate("window.hacked") is None
    eventually(
        lambda: (page.locator("script").count(), page.locator("img").count(), page.locator("b").count()) == (1, 1, 0)
    )


def test_a_broken_recording_is_found_marked_and_deleted(visit, tmp_path):
    store = robot_store(tmp_path / "it's a $(store); \u00e9")
    page = visit(store)
    expect(page.locator("#trouble button")).to_have_text(
        ["nonfinite in 1", "outliers in 1", "frozen in 1", "idle in 1"]
    )
    button(page, "nonfinite in 1").click()
    expect(ids(page)).to_have_text(["1"])
    ids(page).click()
    findings = page.locator("#findings button")
    expect(findings).to_have_text(
        ["action[20] joint_u: 50 not finite from step 100", "obs[30]: 1 outlier, 1000000 at step 120"]
    )
    expect(card(page, "action").locator(".mark")).to_have_attribute("title", "NaN in steps 100 to 149")
    findings.nth(1).click()
    at_step(page, 120, 159)
    expect(value(page, "obs", "[30]")).to_have_text("1000000.0")
    expect(value(page, "action", "joint_u")).to_have_text("nan")
    expect(card(page, "obs").locator("path")).to_have_count(1)
    page.keyboard.press("m")

    button(page, "frozen in 1").click()
    expect(ids(page)).to_have_text(["2"])
    ids(page).click()
    expect(findings).to_have_text(
        [f"{CAMERAS[1]}: frozen for 40 steps from step 50", "action: idle for 29 steps from step 1"]
    )
    page.get_by_label("Mark episode 2").check()
    page.reload()
    expect(page.locator("#marked")).to_contain_text("2 episodes marked")
    command = shlex.split(page.locator("#command").text_content())
    assert command == ["rolloutstore", "delete", str(store.path), "1", "2"]
    assert len(store.refresh()) == 4
    assert CliRunner().invoke(main, command[1:], input="y").exit_code == 0
    expect(page.locator("#error")).to_have_text("No episode here has the id 2: it was deleted or evicted.")
    expect(page.locator("#marks")).to_be_hidden()
    expect(page.locator("#store-facts")).to_contain_text("2 episodes")


def test_every_value_can_be_reached_in_full(visit, robot):
    page, source = visit(robot, "#0/159"), robot_episode(0)
    at_step(page, 159, 159)
    expect(card(page, "reward").locator(".summary")).to_have_text("0.1constant to within 4e-16")
    eventually(
        lambda: set(re.findall(r" ([\d.]+)", card(page, "reward").locator("path").get_attribute("d"))) == {"0.5"}
    )
    expect(card(page, "timestamp").locator(".range")).to_have_text("1700000000 to 1700000019.875")
    expect(card(page, "timestamp").locator(".value")).to_have_text("1700000019.875")
    page.get_by_label("Element of action").fill("joint_x")
    expect(value(page, "action", "[23] joint_x")).to_have_text(str(source["action"][159, 23]))
    page.get_by_label("Element of obs").fill("39")
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#position")).to_have_text("final row")
    expect(value(page, "obs", "[39]")).to_have_text(repr(float(source["obs"][160, 39])))
    expect(card(page, "action").locator(".value")).to_have_count(0)
    page.fill("#scrubber", "-1")
    expect(value(page, "obs", "[39]")).to_have_text("0.5")
    card(page, "goal").get_by_label("Later elements").click()
    expect(value(page, "goal", "[3, 4]")).to_have_text(repr(19 / 7))

    page.keyboard.press("Home")
    at_step(page, 0, 159)
    screen = page.locator(".screen").nth(1)
    screen.click()
    expect(button(page, "Shrink")).to_be_visible()
    box = screen.bounding_box()
    pixel = box["height"] / 12
    screen.click(position={"x": box["width"] / 2 + 2.5 * pixel, "y": 3.5 * pixel})
    chosen = card(page, CAMERAS[1]).locator("[aria-pressed=true]")
    expect(chosen).to_have_text(f"[3, 10, 0]{source[CAMERAS[1]][0, 3, 10, 0]}")


def test_all_cameras_play_at_the_recorded_rate_with_the_task(visit, robot):
    page, source = visit(robot), robot_episode(0)
    expect(captions(page)).to_have_text([f"{name} · step 0" for name in CAMERAS])
    expect(page.locator("#task")).to_have_text("reach")
    expect(page.locator("#speed")).to_have_value("80")
    eventually(lambda: len({screen.bounding_box()["y"] for screen in page.locator(".screen").all()}) == 1)
    page.evaluate("""() => {
        window.seen = [];
        const note = () => seen.push([...document.querySelectorAll("#position, #panels figcaption")]
            .map((node) => node.textContent.match(/step (\\d+)/)[1]));
        new MutationObserver(note).observe(document.getElementById("position"), {childList: true});
    }""")
    began = time.monotonic()
    page.keyboard.press("Space")
    at_step(page, 159, 159)
    assert time.monotonic() - began >= 159 / 80  # a slow machine may only take longer
    seen = np.array(page.evaluate("seen"), int)
    assert len(seen) >= 10 and (seen == seen[:, :1]).all() and (np.diff(seen[:, 0]) >= 0).all()
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator("#task")).to_have_text("then lift")
    np.testing.assert_array_equal(pictures(page), [source[name][159] for name in CAMERAS])


def test_values_keep_their_names_when_the_store_is_edited(visit, tmp_path):
    store = write_store(tmp_path / "s", [{"speed": np.array([5, 77]), "done": np.zeros(2, bool)}])
    page = visit(store, "#0/1")
    expect(page.locator(".plot .value")).to_have_text(["77", "False"])
    store = store.add_columns(lambda x: {"reward": x * 0 + 0.123}, inputs=["speed"], progress=False)
    visit.viewer.answer("/api/store", {})  # as another tab would
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".plot .name")).to_have_text(["reward", "speed", "done"])
    expect(page.locator(".plot .value")).to_have_text(["0.123", "5", "False"])
    button(page, "return").click()
    store.rename_columns({"reward": "bonus"}).update(0, done=np.ones(2, bool)).set_values("robot", {0: "ur5"})
    expect(page.locator("#facts")).to_have_text("robotur5")
    expect(page.locator(".plot .name")).to_have_text(["speed", "bonus", "done"])
    expect(page.locator(".plot .value")).to_have_text(["5", "0.123", "True"])
    expect(page.locator("#rows td")).to_have_text(["", "0", "2", "0", "0", "ur5"])


def test_a_stopped_viewer_is_reported_and_its_successor_has_the_marks(visit, robot):
    page = visit(robot, "#1/5")
    at_step(page, 5, 159)
    page.keyboard.press("m")
    visit.stop()
    expect(page.locator("#connection")).to_contain_text("The viewer does not answer")
    successor = visit.serve(robot, visit.viewer.server_address[1])
    expect(page.locator("#connection")).to_contain_text("Open the address that it printed")
    page.goto(successor.url)
    expect(page.locator("#command")).to_have_text(f"rolloutstore delete {robot.path} 1")
    expect(page.locator("#connection")).to_be_hidden()


def test_two_viewers_keep_their_tokens_to_themselves(visit, robot, tmp_path):
    page, other = visit(robot), visit.serve(driving_store(tmp_path / "other"))
    second, requests = page.context.new_page(), []
    page.context.on("request", lambda request: requests.append(request))
    second.goto(other.url)
    at_step(second, 0, 11)
    page.reload()
    for tab, last in ((page, 159), (second, 11)):
        at_step(tab, 0, last)
        tab.keyboard.press("End")
        at_step(tab, last, last)
    for request in requests:
        own, foreign = (other, visit.viewer) if request.frame.page == second else (visit.viewer, other)
        headers = dict(request.headers)
        assert not headers.get("referer") and foreign.token not in f"{request.url}{headers}"
        assert request.is_navigation_request() or own.token not in request.url
    assert not page.context.cookies()
    assert second.goto(other.url.replace(other.token, visit.viewer.token)).status == 403
    expect(second.locator("body")).to_contain_text("Open the whole address")


def test_a_stalled_connection_is_reported_and_replaced(visit, robot):
    page = visit(robot)
    expect(page.locator("#progress")).to_contain_text("Checked all")
    at_step(page, 0, 159)
    answer, over = visit.viewer.answer, threading.Event()
    visit.viewer.answer = lambda route, query: over.wait() and answer(route, query)
    try:
        page.keyboard.press("End")
        expect(page.locator("#connection")).to_contain_text("stalled")
        visit.viewer.answer = answer  # the requests that hang stay so
        at_step(page, 159, 159)
        expect(page.locator("#connection")).to_be_hidden()
    finally:
        over.set()


def test_the_address_holds_the_step_and_cameras_and_back_returns(visit, robot):
    page = visit(robot, f"#2/77?camera={CAMERAS[2]}&camera={CAMERAS[0]}&sort=idle&descending=1")
    shown = [f"{name} · step 77" for name in (CAMERAS[2], CAMERAS[0])]
    expect(captions(page)).to_have_text(shown)
    expect(ids(page)).to_have_text(["2", "0", "1", "3"])
    page.keyboard.press("ArrowDown")
    expect(page.locator("#episode")).to_have_text("Episode 0")
    page.evaluate("history.back()")
    expect(captions(page)).to_have_text(shown)
    expect(page.locator("tr[aria-current=true] td").nth(1)).to_have_text("2")
    for address, message in {"x": "Cannot read", "1/160/2": "Cannot read", "1/161": "no step 161", "9": "id 9"}.items():
        page.evaluate(f"location.hash = '{address}'")
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#player")).to_be_hidden()
    page.evaluate("location.hash = '3?camera=gone'")
    expect(page.locator("#notices")).to_contain_text("no camera named gone")
    expect(captions(page)).to_have_count(3)


def test_a_focused_control_keeps_its_keys(visit, robot):
    page = visit(robot)
    at_step(page, 0, 159)
    page.focus("#speed")
    for speed in ("160", "320"):
        page.keyboard.press("ArrowDown")
        expect(page.locator("#speed")).to_have_value(speed)
    page.focus("#mark")
    page.keyboard.press("Space")
    expect(page.locator("#mark")).to_have_text("Marked")
    page.get_by_label("Mark episode 3").focus()
    page.keyboard.press("Space")
    expect(page.locator("#command")).to_have_text(re.compile(" 0 3$"))
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator("#episode")).to_have_text("Episode 0")
    at_step(page, 0, 159)
    page.focus("#play")
    page.keyboard.press("Space")
    at_step(page, 159, 159)


def test_play_is_the_first_stop_of_tab_and_rows_are_none(visit, tmp_path):
    page = visit(many_episodes(tmp_path / "s", np.full(150, 2), np.zeros(300)))
    at_step(page, 0, 1)
    page.keyboard.press("Tab")
    expect(page.locator("#play")).to_be_focused()
    page.locator("th button").last.focus()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Next page")).to_be_focused()


def test_difference_gives_the_chosen_cameras_back(visit, robot):
    page = visit(robot)
    left, right, wrist = (f"{name} · step 0" for name in CAMERAS)
    button(page, CAMERAS[0].rpartition(".")[2]).click()
    for shown in ([right, wrist, "difference × 3"], [right, wrist]):
        page.click("#difference")
        expect(captions(page)).to_have_text(shown)
    button(page, CAMERAS[0].rpartition(".")[2]).click()
    page.click("#difference")
    expect(captions(page)).to_have_text([left, f"{CAMERAS[0]} · step 1", "difference × 3"])
    button(page, CAMERAS[2].rpartition(".")[2]).click()
    expect(page).to_have_url(re.compile("compare=.*wrist"))
    page.reload()
    for shown in ([left, wrist, "difference × 3"], [left, right, wrist], [left, wrist, "difference × 3"]):
        expect(captions(page)).to_have_text(shown)
        page.click("#difference")


def test_the_address_holds_the_chosen_elements(visit, robot):
    page = visit(robot, "#1/7")
    page.get_by_label("Element of action").fill("joint_c")
    page.locator("#findings button").last.click()
    card(page, "goal").get_by_label("Later elements").click()
    expect(page).to_have_url(re.compile(r"#1/120\?element=action%3A2&element=obs%3A30&page=goal%3A16$"))
    page.reload()
    expect(page.locator(".values [aria-pressed=true] .label")).to_have_text(["[2] joint_c", "[30]"])
    expect(card(page, "obs").locator("path")).to_have_count(1)
    expect(card(page, "goal")).to_contain_text("16–19 of 20")
    value(page, "obs", "[30]").click()
    page.keyboard.press("ArrowDown")
    expect(page).to_have_url(re.compile(r"#2/0\?element=action%3A2&page=obs%3A16&"))
    page.evaluate("location.hash = '0?element=obs:39'")
    expect(page.locator(".values [aria-pressed=true] .label")).to_have_text(["[39]"])


def test_healthy_racing_has_no_outliers_and_a_spike_ranks_first(visit, tmp_path):
    rng = np.random.default_rng(0)
    # CarRacing's reward is the difference of a running total, so its -0.1 wobbles.
    totals = np.cumsum(-0.1 + 3.1 * (rng.random((12, 301)) < 0.03), axis=1)
    episodes = [
        {"next.reward": np.diff(total), "state": rng.normal(size=(300, 4)), "map": rng.random((300, 32, 64), "f4")}
        for total in totals
    ]
    store = write_store(tmp_path / "s", episodes)
    page = visit(store)
    expect(page.locator("#progress")).to_have_text("Checked all 12 episodes")
    expect(page.locator("#rows td:nth-child(4)")).to_have_text([f"{total[-1] - total[0]:.6g}" for total in totals])
    expect(page.locator("#rows td:nth-child(6)")).to_have_text(["0"] * 12)
    expect(page.locator("#trouble")).to_be_hidden()

    episodes[3]["next.reward"][9], episodes[5]["state"][9, 2], episodes[8]["map"][70, 20, 30] = 1e6, -2e6, 3e6
    episodes[1]["state"] *= 57.3
    for id in (1, 3, 5, 8):
        store = store.update(id, episodes[id])
    button(page, "outliers in 4").click()
    expect(ids(page)).to_have_text(["8", "5", "3", "1"])
    ids(page).first.click()
    button(page, "map[20, 30]: 1 outlier, 3000000 at step 70").click()
    expect(page).to_have_url(re.compile(r"#8/70\?.*element=map%3A1310"))
    page.reload()
    expect(card(page, "map").locator("[aria-pressed=true]")).to_have_text(f"[20, 30]{np.float32(3e6)!s}")
    assert (
        "Would delete 4 of 12"
        in CliRunner().invoke(main, ["delete", str(store.path), "--where", "outliers > 0", "--dry-run"]).output
    )


def test_findings_name_the_worst_and_count_the_rest(visit, tmp_path):
    rows, goal = np.zeros((40, 30)), np.zeros(20)
    for element in range(22, 30):
        rows[:element, element] = np.nan
    goal[18] = np.inf
    store = write_store(tmp_path / "s", [{"x": rows}, {"x": rows[30:]}, {"x": rows[30:]}])
    page = visit(store.set_values("score", {0: 1.0, 1: np.nan}).set_values("goal", {1: goal}), "#0?page=x:0")
    named = [f"x[{element}]: {element} not finite from step 0" for element in range(29, 24, -1)]
    expect(page.locator("#findings button")).to_have_text([*named[:4], f"{named[4]}, and 3 more elements"])
    expect(card(page, "x").locator(".chips button").last).to_have_text("[25] is not finite, and 4 more elements")
    expect(page.locator("#rows td:nth-child(4)")).to_have_text([str(sum(range(22, 30))), "2", "0"])
    page.keyboard.press("ArrowDown")
    expect(page.locator("#findings button")).to_have_text(["score: not finite", "goal[18]: not finite"])
    page.locator("#findings button").last.click()
    expect(card(page, "goal").locator("[aria-pressed=true]")).to_have_text("[18]inf")


def test_nothing_is_cut_off_in_a_narrow_window(visit, robot):
    page = visit(robot, "#1/120")
    expect(page.locator("#findings button")).to_have_count(2)
    page.keyboard.press("m")
    for width in (900, 390):
        page.set_viewport_size({"width": width, "height": 800})
        eventually(lambda: page.evaluate(CUT_OFF) == [])


def test_a_large_frame_is_smoothed_and_can_be_enlarged(visit, tmp_path):
    frames = {"large": np.full((2, 480, 640, 3), 99, np.uint8), "small": np.full((2, 16, 16, 3), 99, np.uint8)}
    page = visit(write_store(tmp_path / "s", [frames]))
    large, small = page.locator("#panels img").first, page.locator("#panels img").last
    expect(large).to_have_css("image-rendering", "auto")
    expect(small).to_have_css("image-rendering", "pixelated")
    eventually(lambda: large.bounding_box()["height"] < 300)
    button(page, "Enlarge").first.click()
    expect(small).to_be_hidden()
    eventually(lambda: large.bounding_box()["height"] >= 480)
    page.keyboard.press("Escape")
    expect(small).to_be_visible()


def test_a_costly_check_waits_for_the_user_and_says_how_far_it_is(visit, robot, monkeypatch):
    monkeypatch.setattr(answers, "_UNASKED_BYTES", 1e6)
    page = visit(robot, "#0?filter=frozen>9")
    expect(page.locator("#progress span")).to_have_text(["frames: 0 of 4 checked, 1.1 MB to go"])
    expect(page.locator("#filter-note")).to_contain_text("4 episodes left out")
    button(page, "Check").click()
    expect(page.locator("#progress")).to_have_text("Checked all 4 episodes")
    expect(ids(page)).to_have_text(["2"])


def test_damage_hides_only_what_it_holds(visit, tmp_path):
    for _ in range(2):
        store = robot_store(tmp_path / "s", 1)
    store = store.update(1, {CAMERAS[0]: store[1][CAMERAS[0]][:]})  # gives it a file of its own
    damage(store[0])
    damage(store[1], CAMERAS[0])
    page = visit(store)
    expect(page.locator("#notices")).to_contain_text("which holds episode 0, is damaged")
    expect(ids(page)).to_have_text(["1"])
    expect(page.locator("#trouble")).to_have_text("damaged in 1")
    expect(page.locator("#panels")).to_contain_text("is damaged")
    eventually(lambda: len(pictures(page)) == 2)
    expect(value(page, "action", "joint_a")).to_have_text(str(robot_episode(0)["action"][0, 0]))
