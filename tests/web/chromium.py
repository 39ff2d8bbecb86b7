"""Debian's Chromium, headless, on the same network as the user's console."""

import os
import shlex
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from testbed.install import apt
from tests.harness import PATIENCE_S

QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def chromium_page(bed, folder):
    """A script's error, or a breach of the content security policy, fails the test."""
    if not shutil.which("chromium"):
        apt("chromium")
    program = shutil.which("chromium")
    if bed:
        inside = ["nsenter", f"--target={bed.hosts[bed.pool.hostname]}", "--net", program]
        program = folder / "chromium"
        program.write_text(f'#!/bin/sh\nexec {shlex.join(inside)} "$@"\n')
        program.chmod(0o755)
    expect.set_options(timeout=PATIENCE_S * 500)
    faults = []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=program, args=QUIET, chromium_sandbox=os.geteuid() != 0
        ) as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_S * 500)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
    assert not faults


def click(page, role, name):
    """Click, and wait until any page that this leads to has its styles and its script."""
    page.wait_for_load_state()  # or the script's change of address may pass for the navigation
    page.get_by_role(role, name=name, exact=True).first.click()
    if role == "button":
        expect(page.locator("form[aria-busy]")).to_have_count(0)
    page.wait_for_load_state()


def fill(page, **fields):
    for label, text in fields.items():
        page.get_by_label(label, exact=True).fill(text)
