"""The Jupyter server extension: views of saved profiles, and reports of notebooks, for the labextension.

Files are read through the contents manager, under the same permission as any other read. A profile's view is built
by this module run as a process of its own, so that the server never loads torch.
"""

import asyncio
import base64
import json
import subprocess
import sys
import tempfile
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


class _DocumentHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, path: str) -> None:
        if ((await self.read(path, content=False)).get("size") or 0) > MAX_PROFILE_BYTES:
            self.refuse(f"{path} is over {MAX_PROFILE_BYTES // 10**6} MB. Use rnnprof report.")
        content = base64.b64decode((await self.read(path, type="file", format="base64"))["content"])
        await self.finish(await self.off_the_loop(_document, PurePosixPath(path).name, content))


class _ReportHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, path: str) -> None:
        notebook = (await self.read(path, type="notebook"))["content"]
        # Other contents managers have a root_dir too, but it is not a folder of this machine.
        root = Path(self.contents_manager.root_dir) if isinstance(self.contents_manager, FileManagerMixin) else None
        page = await self.off_the_loop(_report, notebook, path.strip("/"), root, self.config)
        self.set_attachment_header(f"{PurePosixPath(path).stem}.html")
        await self.finish(page, set_content_type="text/html; charset=utf-8")


def _document(name: str, content: bytes) -> bytes:
    with tempfile.TemporaryDirectory(prefix="rnnprof-") as folder:
        Path(folder, name).write_bytes(content)
        # -P keeps the working folder off the import path, where a file named like a module would be run.
        command = [sys.executable, "-P", "-m", __name__, f"./{name}"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise InputError(f"{name} took over {TIMEOUT_SECONDS} s to read. Use rnnprof report.") from None
    if done.returncode:
        raise InputError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"{name} cannot be read.")
    return done.stdout


def _report(notebook: Any, path: str, root: Path | None, config: Any) -> str:
    from ..report.exporter import export  # nbconvert would slow the server's start.

    return export(notebook, PurePosixPath(path).stem, root and (root / path).parent, root, config=config)[0]


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    base = url_path_join(server.base_url, "rnnprof")
    server.web_app.add_handlers(
        ".*$", [(f"{base}/document/(.+)", _DocumentHandler), (f"{base}/report/(.+)", _ReportHandler)]
    )


def _print_document(path: str) -> None:
    from ..results import storage
    from ..views.document.stored import to_json
    from ..views.panel import sections

    try:
        print(json.dumps(to_json(sections.build(storage.read(path))[0])))
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _print_document(sys.argv[1])
