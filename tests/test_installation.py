import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "sealbook": "sealbook",
    "registry": "registry",
    "runners": "runners",
    "analyses": "analyses",
    "migrations": "registry/migrations",
}


def test_the_wheel_holds_every_file_and_runs_a_study_and_the_app_away_from_the_checkout(tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tree / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, tree)
    expected = {
        f"{target}/{path.relative_to(tree / package)}"
        for package, target in PACKAGES.items()
        for path in (tree / package).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tree]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    environment = os.environ | {"PYTHONPATH": str(site)}

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert run_python("-c", "import registry.migrations as m; print(m.__file__)").startswith(str(site))
    run_python("-m", "registry", "new", "demo")
    assert "confirmatory" in run_python("-m", "registry", "run", "demo", "--open")
    assert "layerdrop-digits" in run_python("-m", "registry", "studies")

    command = [sys.executable, "-m", "registry", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as app:
        try:
            url = next(line.strip() for line in app.stdout if line.startswith("http://127.0.0.1:"))
            with httpx.Client(base_url=url.partition("?")[0], trust_env=False, timeout=60) as client:
                assert client.get("/").status_code == 401
                assert client.get(url, follow_redirects=True).status_code == 200
                scripts = re.findall(r'(?:src|href)="(/static/[^"]+)"', client.get("/studies/demo/runs").text)
                assert any("bokeh" in script for script in scripts)
                assert {client.get(script).status_code for script in scripts} == {200}
                assert "confirmatory" in client.get("/").text
        finally:
            app.send_signal(signal.SIGINT)
    assert app.returncode == 0
