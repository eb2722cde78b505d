"""A real Chromium. It is started on a machine of the lab, from which there is no route out."""

import os
import shutil
from pathlib import Path

from selenium import webdriver

QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


def open_page(file, width=1200, height=800):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ["--headless", "--disable-gpu", "--disable-dev-shm-usage", f"--window-size={width},{height}"]:
        options.add_argument(flag)
    for flag in [*QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # With the driver's path given, Selenium downloads nothing.
    browser = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
    browser.get(Path(file).resolve().as_uri())
    return browser
