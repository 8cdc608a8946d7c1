import shutil
from contextlib import contextmanager


@contextmanager
def browser_page(width, height):
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=quiet).new_page(
            viewport={"width": width, "height": height}
        )
