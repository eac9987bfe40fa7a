"""The explorers' styles and scripts."""

import re
from importlib.resources import files


def test_every_colour_is_one_that_the_theme_gives_for_light_and_for_dark():
    assets = [
        file for file in files("analyses.pages.assets").iterdir() if file.name.endswith((".css", ".js"))
    ]
    text = "".join(file.read_text("utf-8") for file in assets)
    theme = files("registry.report.assets").joinpath("theme.css").read_text("utf-8")
    used, defined = (set(re.findall(pattern, text)) for pattern in (r"var\((--[\w-]+)", r"(--[\w-]+):"))
    assert set() < used - defined <= set(re.findall(r"(--[\w-]+): light-dark", theme))
    assert not re.findall(r"#[0-9a-f]{3,8}\b|\b(?:rgb|hsl)a?\(", text, re.IGNORECASE)
    assert "color-scheme: inherit" in text
