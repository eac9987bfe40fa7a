"""Build a report's interactive HTML widget (explorer) from asset files, and encode its images."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sealbook import Chart, Explorer


def build_explorer(name: str, title: str, data: Any, charts: Sequence[Chart]) -> Explorer:
    """Return an interactive report widget for `data` and `charts`, from the assets NAME.html and NAME.js."""
    assets = files("analyses.pages.assets")
    html, script, style = (
        assets.joinpath(file).read_text("utf-8") for file in (f"{name}.html", f"{name}.js", "explorers.css")
    )
    return Explorer(title, html, script, data, style, charts)


def encode_image_url(image: NDArray[Any], white: int) -> str:
    """Return the grayscale `image` as a PNG data URL, dark on light. `white` is its largest pixel value."""
    pixels = 255 - np.rint(image * (255 / int(white))).astype(np.uint8)
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
