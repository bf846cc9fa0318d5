"""The Jupyter server extension: views of saved profiles, and reports of them and of notebooks, for the labextension.

Files are read through the contents manager, under the same permission as any other read. A profile's view is built
by this module run as a process of its own, so that the server never loads torch.
"""

import asyncio
import base64
import json
import subprocess
import sys
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from jupyter_core.utils import ensure_async
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.services.contents.fileio import FileManagerMixin
from jupyter_server.utils import url_path_join
from tornado import web

from ..support.errors import InputError

MAX_PROFILE_BYTES = 200_000_000
TIMEOUT_SECONDS = 300
_REFUSED = 3  # The exit status of a process that has written a message in place of a view.


class _Handler(APIHandler):
    auth_resource = "contents"

    async def read(self, path: str, **options: Any) -> Any:
        return await ensure_async(self.contents_manager.get(path, **options))  # type: ignore[no-untyped-call]

    async def off_the_loop(self, work: Any, *arguments: Any) -> Any:
        try:
            return await asyncio.to_thread(work, *arguments)
        except InputError as error:
            self.refuse(str(error))

    def refuse(self, message: str) -> NoReturn:
        self.set_status(400)
        raise web.Finish(json.dumps({"message": message}))

    async def view_of_profile(self, form: str, path: str) -> Any:
        name = PurePosixPath(path).name
        if ((await self.read(path, content=False)).get("size") or 0) > MAX_PROFILE_BYTES:
            self.refuse(f"{name} is over {MAX_PROFILE_BYTES // 10**6} MB, too large to open here. Use rnnprof report.")
        content = base64.b64decode((await self.read(path, type="file", format="base64"))["content"])
        return await self.off_the_loop(_view, form, name, content)


class _DocumentHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, path: str) -> None:
        await self.finish(await self.view_of_profile("document", path))


class _ReportHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, path: str) -> None:
        is_profile = path.lower().endswith(".json")
        page = await (self.view_of_profile("page", path) if is_profile else self.page_of_notebook(path))
        self.set_attachment_header(f"{PurePosixPath(path).stem}.html")
        await self.finish(page, set_content_type="text/html; charset=utf-8")

    async def page_of_notebook(self, path: str) -> Any:
        notebook = (await self.read(path, type="notebook"))["content"]
        # Other contents managers have a root_dir too, but it is not a folder of this machine.
        root = Path(self.contents_manager.root_dir) if isinstance(self.contents_manager, FileManagerMixin) else None
        page, missing = await self.off_the_loop(_report, notebook, path.strip("/"), root, self.config)
        if missing:  # The page's head lists them all. A header has room for one.
            self.set_header("Rnnprof-Missing", json.dumps({"first": missing[0][:300], "more": len(missing) - 1}))
        return page


def _view(form: str, name: str, content: bytes) -> bytes:
    # -P keeps the working folder off the import path, where a file named like a module would be run.
    command = [sys.executable, "-P", "-m", __name__, form, name]
    try:
        done = subprocess.run(command, input=content, capture_output=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{name} took over {TIMEOUT_SECONDS} s to read. Use rnnprof report.") from None
    if done.returncode == _REFUSED:
        raise InputError(done.stdout.decode())
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise InputError(
            f"{name} cannot be shown, since the process that reads it failed ({cause}). Try rnnprof report."
        )
    return done.stdout


def _report(notebook: Any, path: str, root: Path | None, config: Any) -> tuple[str, list[str]]:
    from ..report.draft import warnings
    from ..report.exporter import export  # nbconvert would slow the server's start.

    exported = export(notebook, PurePosixPath(path).stem, root and (root / path).parent, root, config=config)
    return exported.page, warnings(exported.omissions, printed=False)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    base = url_path_join(server.base_url, "rnnprof")
    server.web_app.add_handlers(
        ".*$", [(f"{base}/document/(.+)", _DocumentHandler), (f"{base}/report/(.+)", _ReportHandler)]
    )


def _write_view(form: str, name: str) -> int:
    """Turn the profile on standard input into its document or its page, on standard output."""
    try:
        text, status = _drawn(form, sys.stdin.buffer.read(), name), 0
    except InputError as error:
        text, status = str(error), _REFUSED
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return status


def _drawn(form: str, content: bytes, name: str) -> str:
    from ..results import storage

    result = storage.decode(content, name)  # Before the views are imported, so that a refusal is quick.
    from ..views.document import html
    from ..views.document.stored import to_json
    from ..views.panel import sections

    document = sections.build(result)[0]
    return html.page(document) if form == "page" else json.dumps(to_json(document))


if __name__ == "__main__":
    sys.exit(_write_view(*sys.argv[1:]))
