"""Finding things on the viewer's page."""

import base64
import io
import time

import numpy as np
from PIL import Image
from playwright.sync_api import expect


def eventually(holds):
    """For what `expect` cannot wait for. The page draws its plots again whenever the layout settles."""
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def card(page, name):
    return page.locator(".card").filter(has=page.locator(".name").get_by_text(name, exact=True))


def value(page, name, label):
    return card(page, name).locator(".values button").filter(has_text=label).locator(".value")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def captions(page):
    return page.locator("#panels figcaption > :first-child")


def pictures(page):
    urls = page.locator("#panels img").evaluate_all("images => images.map(image => image.src)")
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]


def at_step(page, step, last):
    expect(page.locator("#position")).to_have_text(f"step {step} / {last}")


def ids(page):
    return page.locator("#rows td:nth-child(2)")
