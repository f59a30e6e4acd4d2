"""A site on loopback, in a headless Chromium that can resolve no other host."""

import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--disable-dev-shm-usage", "--window-size=1280,900"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Browser:
    def __init__(self, driver, address):
        self.driver, self.address = driver, address

    def open(self, page):
        self.driver.get("about:blank")
        self.driver.get(f"{self.address}/{page}")

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def wait_for(self, selector):
        from selenium.webdriver.support.wait import WebDriverWait

        return WebDriverWait(self.driver, 30).until(lambda _: self.all(selector))

    def errors(self):
        return [
            each["message"] for each in self.driver.get_log("browser") if each["level"] == "SEVERE"
        ]


@contextmanager
def browsing(folder):
    webdriver = pytest.importorskip("selenium.webdriver")
    programs = map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))
    program, driver_program = next(filter(None, programs), None), shutil.which("chromedriver")
    if not (program and driver_program):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    # Chromium refuses to start as root with its sandbox.
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
                yield Browser(driver, f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
