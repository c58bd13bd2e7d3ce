"""Headless Chromium, and what a person does in the page."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.support.ui import Select

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=1300,800"
)


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def find(page, selector):
    return page.find_elements("css selector", selector)


def text_of(page, selector):
    return "".join(one.get_attribute("textContent") for one in find(page, selector))


def click(page, selector):
    page.execute_script("arguments[0].click()", find(page, selector)[0])


def fill(page, **fields):
    for name, text in fields.items():
        (field,) = find(page, f"#{name}")
        field.clear()
        field.send_keys(text)


def search(page, client, strategy, scorer=None, **fields):
    page.get(client.url)
    Select(find(page, "#strategy")[0]).select_by_visible_text(strategy)
    if scorer:
        Select(find(page, "#scorer")[0]).select_by_visible_text(scorer)
    fill(page, problem="?", **fields)
    click(page, "#search")
