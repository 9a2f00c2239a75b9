"""Serve the viewer in a test, and decode its answers."""

import json
import threading
from contextlib import contextmanager

import numpy as np
import simplejpeg
import tifffile
from starlette.testclient import TestClient

from molpath_platform.defs.pages import create_page_server, open_listener
from molpath_platform.viewer.app import build_app


@contextmanager
def serve_viewer(root):
    """Serve the project at `root` on a free port in a thread, and yield the viewer's URL."""
    server = create_page_server(build_app(root))
    with open_listener(0, "--port") as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/viewer/"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def write_leica_slide(path, rgb, origin):
    """Write a Leica SCN at 0.5 µm/px whose scan starts at `origin`, with a black macro image."""
    height, width = rgb.shape[:2]
    collection_nm = ((origin[0] + width + 256) * 500, (origin[1] + height + 256) * 500)

    def describe_image(index, size_px, size_nm, offset_nm):
        return (
            f'<image name="{index}"><creationDate>2020-01-01T00:00:00Z</creationDate>'
            f'<device model="m" version="1"/><pixels sizeX="{size_px[0]}" sizeY="{size_px[1]}">'
            f'<dimension sizeX="{size_px[0]}" sizeY="{size_px[1]}" r="0" ifd="{index}"/></pixels>'
            f'<view sizeX="{size_nm[0]}" sizeY="{size_nm[1]}" offsetX="{offset_nm[0]}" '
            f'offsetY="{offset_nm[1]}"/><scanSettings><objectiveSettings><objective>20</objective>'
            "</objectiveSettings><illuminationSettings><numericalAperture>0.4</numericalAperture>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings>"
            "</scanSettings></image>"
        )

    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{collection_nm[0]}" sizeY="{collection_nm[1]}">'
        + describe_image(0, (128, 128), collection_nm, (0, 0))
        + describe_image(1, (width, height), (width * 500, height * 500), np.multiply(origin, 500))
        + "</collection></scn>"
    )
    options = {"tile": (128, 128), "photometric": "rgb", "metadata": None, "compression": "zlib"}
    with tifffile.TiffWriter(path) as writer:
        writer.write(np.zeros((128, 128, 3), np.uint8), description=description, **options)
        writer.write(rgb, resolution=(20_000, 20_000), resolutionunit="CENTIMETER", **options)
    return path


def unpack_arrays(content):
    """Return the header of a packed answer, with each array under its name."""
    header = json.loads(content[4 : 4 + int.from_bytes(content[:4], "little")])
    for name, entry in header.pop("arrays").items():
        assert entry["offset"] % 8 == 0
        header[name] = np.ndarray(entry["shape"], entry["dtype"], content, entry["offset"])
    return header


class ApiClient:
    """Calls the API of the project at `root` in this process."""

    def __init__(self, root):
        self.http = TestClient(build_app(root), "http://127.0.0.1:9999")

    def get(self, route, status=200, **parameters):
        response = self.http.get(f"/viewer/api/{route}", params=parameters)
        return _decode_response(response, status)

    def post(self, route, status, **body):
        headers = {"X-MolPath-Request": "1"}
        response = self.http.post(f"/viewer/api/{route}", json=body, headers=headers)
        return _decode_response(response, status)

    def find_neighbours(self, **parameters):
        """Return the answer of `similar`, once the index is complete."""
        while (
            response := self.http.get("/viewer/api/similar", params=parameters)
        ).status_code == 202:
            pass
        return _decode_response(response, 200)

    def get_rows(self, route, **parameters):
        """Return the rows of a columnar answer by slide id."""
        columns = self.get(route, **parameters)["columns"]
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return {row["slide_id"]: row for row in rows}


def _decode_response(response, status):
    assert response.status_code == status, response.text
    match response.headers["Content-Type"]:
        case "image/jpeg":
            return simplejpeg.decode_jpeg(response.content)
        case "application/octet-stream":
            return unpack_arrays(response.content)
    return response.json()["error"] if status >= 400 else response.json()
