"""The delete command on the page names the episodes that the user meant, and no others."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect
from view.viewer_page import at_step, button, card, ids
from view.viewer_stores import driving_store, many_episodes, write_store

import rolloutstore as rs


def deletes(page, store, *marked):
    expect(page.locator("#command")).to_have_text(" ".join(map(str, ["rolloutstore delete", store.path, *marked])))


def test_after_a_click_on_any_control_the_keys_are_the_pages(visit, robot):
    page = visit(robot, "#1")
    expect(page.locator("#progress")).to_contain_text("Checked all")
    page.select_option("#speed", index=0)
    controls = [
        *map(page.locator, ("#mark", "#copy", "#difference", "#scrubber", "#findings button", "th button")),
        *map(page.locator, (".values button:enabled", ".pager button:enabled", "#panels button")),
        *map(page.get_by_label, ("Mark episode 3", "Mark this page")),
        button(page, "nonfinite in 1"),
    ]
    state = """() => [command.textContent, filter.value, speed.value, episode.textContent,
        ...[...document.querySelectorAll("#cameras button, th")].map((node) => node.ariaPressed ?? node.ariaSort)]"""
    for control in controls:
        control.first.click()
        page.wait_for_timeout(100)
        before = page.evaluate(state)
        for label in ("Pause", "Play"):
            page.keyboard.press("Space")
            expect(page.locator("#play")).to_have_text(label)
        assert page.evaluate(state) == before
    page.click("#mark")
    page.keyboard.press("Enter")
    deletes(page, robot, 0, 2, 3)


def test_a_click_takes_the_keys_from_a_field_and_tab_gives_them_to_a_control(visit, robot):
    page = visit(robot, "#1")
    page.click("#filter")
    card(page, "action").locator(".chart").click()
    page.keyboard.down("m")
    page.keyboard.down("m")  # as when it is held
    page.keyboard.up("m")
    deletes(page, robot, 1)
    expect(page.locator("#filter")).to_have_value("")
    page.click("#speed")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#episode, #speed :checked")).to_have_text(["1× · 80 /s", "Episode 2"])
    page.click("#mark")
    for key in ("Tab", "Shift+Tab", "Space"):
        page.keyboard.press(key)
    deletes(page, robot, 1)
    at_step(page, 0, 159)


def test_marks_stay_with_their_store_and_never_reach_a_copy(visit, tmp_path):
    store = driving_store(tmp_path / "s")
    copy = rs.open(shutil.copytree(store.path, tmp_path / "copy"))
    page = visit(store, "#1")
    page.click("#mark")
    for served in (copy, store):
        visit.stop()
        page.goto(visit.serve(served, visit.viewer.server_address[1]).url)
        at_step(page, 0, 11)
        expect(page.locator("#marks")).to_be_visible(visible=served is store)
    deletes(page, store, 1)
    driving_store(copy.path)
    store.path.rename(tmp_path / "old")
    copy.path.rename(store.path)
    expect(page.locator("#notices")).to_contain_text("now serves another store")
    expect(page.locator("#marks")).to_be_hidden()
    page.reload()
    expect(ids(page)).to_have_count(6)


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_row_stays_under_the_pointer_while_a_writer_appends(visit, tmp_path, is_edited):
    store = write_store(tmp_path / "s", [{"x": np.ones(3)}] * 3)
    page = visit(store, "#0?descending=1")
    expect(page.locator("#progress")).to_have_text("Checked all 3 episodes")
    box = page.get_by_label("Mark episode 1")
    box.hover()
    place = box.bounding_box()
    write_store(store.path, [{"x": np.full(3, np.nan)}] * 2, meta={"robot": "ur5"} if is_edited else {})
    expect(page.locator("#progress")).to_have_text("Checked all 5 episodes")
    expect(page.locator("#held")).to_contain_text("Move off the table")
    assert box.bounding_box() == place
    page.mouse.down()
    page.mouse.up()
    deletes(page, store, 1)
    page.hover("#episode")
    expect(ids(page)).to_have_text(["4", "3", "2", "1", "0"])
    expect(page.locator("#trouble")).to_have_text("nonfinite in 2")
    assert page.get_by_label("Mark episode 3").bounding_box() == place
    expect(box).to_be_checked()


def test_unticking_a_page_keeps_the_marks_that_were_there(visit, tmp_path):
    store = many_episodes(tmp_path / "s", np.full(103, 2), np.zeros(206))
    page = visit(store, "#7")
    whole = page.get_by_label("Mark this page")
    page.click("#mark")
    page.get_by_label("Next page").click()
    page.get_by_label("Mark episode 101").check()
    whole.check()
    deletes(page, store, 7, 100, 101, 102)
    page.reload()
    page.get_by_label("Next page").click()
    expect(ids(page)).to_have_count(3)
    whole.uncheck()
    deletes(page, store, 7, 101)
    page.fill("#filter", "id = 7")
    expect(ids(page)).to_have_text(["7"])
    expect(whole).to_be_disabled()


def test_the_rows_of_a_misread_filter_cannot_be_marked_as_a_page(visit, tmp_path):
    page = visit(driving_store(tmp_path / "s"))
    expect(ids(page)).to_have_count(3)
    page.fill("#filter", "task != pick up")
    expect(page.locator("#filter-error")).to_contain_text("Quote a value that has spaces")
    expect(page.get_by_label("Mark this page")).to_be_disabled()
