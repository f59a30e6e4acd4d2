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
        self.settle()

    def settle(self):
        """Waits until a page of ours has drawn the view that its address asks for."""
        ready = "document.readyState === 'complete' && found[0]?.ariaBusy !== 'true'"
        self._until(f"return {ready}", "main")

    def click(self, selector, text=""):
        """The first visible match that holds the text."""
        script = "const owner = found.find(each => each.innerText.includes(arguments[1]));"
        script += "owner?.scrollIntoView({block: 'center'}); return owner"
        self._until(script, selector, text).click()
        self.settle()

    def choose(self, selector, value):
        self.all(f"{selector} option[value='{value}']")[0].click()
        self.settle()

    def press(self, selector, *keys):
        self.all(selector)[0].send_keys(*keys)
        self.settle()

    def back(self):
        address = self.driver.current_url
        self.driver.back()
        self._until("return location.href !== arguments[1]", "main", address)
        self.settle()

    def emulate(self, width=1280, scheme="light"):
        """A phone lays a page without a viewport tag out at 980 px."""
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def _until(self, script, *arguments):
        """asv redraws its pages at times, so one script both finds and reads the elements."""
        from selenium.webdriver.support.wait import WebDriverWait

        found = "const found = [...document.querySelectorAll(arguments[0])]"
        found += ".filter(each => each.checkVisibility());"
        wait = WebDriverWait(self.driver, 30, poll_frequency=0.05)
        return wait.until(lambda driver: driver.execute_script(found + script, *arguments))

    def wait_for(self, selector):
        """The text of each visible match."""
        return self._until("return found.map(each => each.innerText)", selector)

    def tooltip(self, selector, text=""):
        """That of the first match which holds the text."""
        script = "const owner = found.find(each => each.innerText.includes(arguments[1]));"
        script += "return owner && $(owner).tooltip('show').data('bs.tooltip').tip().text()"
        return self._until(script, selector, text)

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
