"""A Jupyter server on loopback, and a driver for its pages."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbformat.sign import NotebookNotary

ROOT = Path(__file__).parents[2]
WAIT_MS = 90_000
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}

IS_LIGHT = "document.body.dataset.jpThemeLight == 'true'"


@dataclass
class Server:
    url: str
    token: str
    folder: Path


@contextmanager
def serve(home):
    """Run JupyterLab and Notebook on a free port, with all their files under ``home``."""
    folder, token = home / "files", uuid.uuid4().hex
    folder.mkdir()
    for name, values in SETTINGS.items():
        path = home / "settings" / f"{name.replace(':', '/')}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    app = {"expose_app_in_browser": True, "extra_labextensions_path": [str(ROOT / "labextension" / "dist")]}
    config = {
        "ServerApp": {"ip": "127.0.0.1", "port": 0, "root_dir": str(folder), "allow_root": True},
        "IdentityProvider": {"token": token},
        "LabApp": {**app, "open_browser": False, "news_url": None, "extension_manager": "readonly"},
        "JupyterNotebookApp": app,
    }
    (home / "config.json").write_text(json.dumps(config))
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR"]
    env = {name: str(home / name.lower()) for name in names}
    env |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    log = home / "server.log"
    with log.open("w") as stream:
        command = [sys.executable, "-m", "jupyterlab", f"--config={home / 'config.json'}"]
        process = subprocess.Popen(command, env=os.environ | env, stdout=stream, stderr=stream)
    try:
        deadline = time.monotonic() + WAIT_MS / 1000
        while not (found := re.search(r"http://127\.0\.0\.1:[1-9]\d*(?=/)", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Server(found[0], token, folder)
    finally:
        process.terminate()
        process.wait(60)


class Lab:
    """Drives one page. ``open``, ``run_all`` and ``panel`` are enough for most tests."""

    def __init__(self, page, server):
        self.page, self.server = page, server
        self.panel = page.locator(".rnnprof")
        self._extension = True
        self._loaded = None  # The app on the page, and whether it has the extension.

    def write(self, *cells):
        """A new notebook of these cells (sources or nodes), and its path."""
        made = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        path = self.server.folder / f"{uuid.uuid4().hex[:8]}.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": kernel}), path)
        return path

    def set_extension(self, enabled):
        """Switch the labextension on or off for later pages, as ``jupyter labextension disable`` does."""
        path = self.server.folder.parent / "jupyter_config_dir" / "labconfig" / "page_config.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"disabledExtensions": {"jupyter_rnnprof": not enabled}}))
        self._extension = enabled

    def trust(self, path):
        """Sign a notebook, as ``jupyter trust`` does."""
        data = self.server.folder.parent / "jupyter_data_dir"
        data.mkdir(exist_ok=True)
        NotebookNotary(data_dir=str(data)).sign(nbformat.read(path, 4))

    def start(self):
        """JupyterLab with no document open. It is loaded only if the page does not have it already."""
        if self._loaded == ("lab", self._extension):
            self._close_documents()
        else:
            self._load("lab", f"lab/workspaces/{uuid.uuid4().hex}")

    def unload(self):
        """Leave the page, so that the next ``start`` or ``open`` loads it anew."""
        self._loaded = None
        self.page.goto("about:blank")

    def open(self, path, app="lab"):
        """JupyterLab, or Notebook 7, with this notebook open and its kernel ready."""
        if app == "lab":
            self.start()
            self.command("docmanager:open", path=path.name)
        else:
            self._load(app, f"notebooks/{path.name}")
        self.page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'")

    def command(self, name, **args):
        self.page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, args])

    def run_all(self):
        self.command("notebook:run-all-cells")

    def evaluate(self, expression):
        """The ``repr`` of a Python expression in the notebook's kernel."""
        request = json.dumps({"code": "", "user_expressions": {"it": expression}})
        reply = self.notebook(f"sessionContext.session.kernel.requestExecute({request}).done")
        result = reply["content"]["user_expressions"]["it"]
        assert result["status"] == "ok", result
        return result["data"]["text/plain"]

    def notebook(self, script):
        """The value of a property or a call on the current notebook."""
        return self.page.evaluate(f"jupyterapp.shell.currentWidget.{script}")

    def save(self):
        self.notebook("context.save()")

    def close(self):
        """Shut down every kernel, and put back the settings that a test may change."""
        self.set_extension(True)
        if self._loaded and self._loaded[0] == "lab" and self.page.evaluate(IS_LIGHT):
            self._close_documents()
        else:
            self.unload()
        for theme in self.server.folder.parent.glob("settings/*/apputils-extension/themes.*"):
            theme.unlink()
        api, headers = f"{self.server.url}/api/sessions", {"Authorization": f"token {self.server.token}"}
        for session in self.page.request.get(api, headers=headers).json():
            self.page.request.delete(f"{api}/{session['id']}", headers=headers)

    def _close_documents(self):
        """Unlike the Close command, this does not ask about unsaved changes."""
        self.page.evaluate(
            "[...jupyterapp.shell.widgets('main')].forEach(widget => widget.context && widget.dispose())"
        )

    def _load(self, app, address):
        self.page.goto(f"{self.server.url}/{address}?token={self.server.token}")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => {})")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self._loaded = app, self._extension
