"""Operate the viewer's page, and measure what it draws."""

import io
import json
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from molpath_platform.viewer.responses import build_packed_response

TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


class ViewerTab:
    """A browser tab on the viewer at `url`. `problems` lists script errors and CSP violations."""

    def __init__(self, context, url):
        self.url = url
        self.page = context.new_page()
        self.page.set_default_timeout(TIMEOUT_MS)
        self.problems = []
        self.page.on("pageerror", lambda error: self.problems.append(error.stack))
        self.page.on("console", self._record_message)
        self.page.goto(url)
        self.stage = self.page.locator(".stage")
        self.inspector = self.page.get_by_role("complementary", name="Inspector")

    def _record_message(self, message):
        # The page handles error responses, which Chromium logs nevertheless.
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.problems.append(message.text)

    def open(self, **query):
        """Show the view of a URL as the Back button does, which is cheaper than a page load."""
        self.page.evaluate(
            """url => {
                document.activeElement.blur();
                history.pushState(null, '', url);
                dispatchEvent(new PopStateEvent('popstate'));
            }""",
            f"?{urlencode(query)}",
        )

    def open_slide(self, **query):
        self.open(**query)
        self.wait_for_image()

    def wait_for_image(self):
        self.page.evaluate("new Promise(requestAnimationFrame)")
        expect(self.stage).to_have_attribute("aria-busy", "false")

    def refresh_status(self):
        """Poll the project's status now, as a tab does when it becomes visible."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def get_query(self):
        return dict(parse_qsl(urlsplit(self.page.url).query, keep_blank_values=True))

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def get_legend(self, layer):
        return self.page.locator(f".legend[data-layer={layer}]")

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def wait_until(self, condition):
        """Return the first true result of `condition`, while the browser's events are handled."""
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while not (result := condition()):
            assert time.monotonic() < deadline, f"Timeout at {self.page.url}"
            self.page.wait_for_timeout(50)
        return result

    def to_page_point(self, point, viewport):
        """Return where a level-0 `point` must appear, for the URL's `at` value `viewport`."""
        box = self.stage.bounding_box()
        centre = np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
        return (centre + (np.array(point) - viewport[:2]) / viewport[2]).tolist()

    def read_overlay_pixel(self, layer, point, viewport):
        """Return the RGB of a layer's canvas at a level-0 `point`, or None if it is transparent."""
        canvas = self.page.locator(f"canvas[data-layer={layer}]")
        expect(canvas).to_be_visible()
        *rgb, alpha = canvas.evaluate(
            """(canvas, [x, y]) => {
                const copy = new OffscreenCanvas(1, 1).getContext('2d');
                const { left, top } = canvas.getBoundingClientRect();
                copy.drawImage(canvas, Math.round(left - x), Math.round(top - y));
                return [...copy.getImageData(0, 0, 1, 1).data];
            }""",
            self.to_page_point(point, viewport),
        )
        return rgb if alpha else None

    def capture_centre(self, radius_px):
        """Return a screenshot of the square around the centre of the stage, in device pixels."""
        x, y = self.to_page_point((0, 0), (0, 0, 1))
        clip = {"x": x - radius_px, "y": y - radius_px}
        clip |= {"width": 2 * radius_px, "height": 2 * radius_px}
        return np.array(Image.open(io.BytesIO(self.page.screenshot(clip=clip))).convert("RGB"), int)

    def replace_packed_response(self, route_name, header, arrays):
        body = build_packed_response((header, arrays)).body
        self.page.route(f"**/api/{route_name}?*", lambda route: route.fulfill(body=body))

    def patch_response(self, route_name, patch):
        """Replace each JSON response of an API route by the result of `patch` on it."""

        def fulfil_route(route):
            body = json.dumps(patch(route.fetch().json()))
            route.fulfill(body=body, content_type="application/json")

        self.page.route(f"**/api/{route_name}?*", fulfil_route)


def format_viewport(viewport):
    return ",".join(map(str, viewport))
