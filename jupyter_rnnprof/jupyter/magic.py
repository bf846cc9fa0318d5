"""The ``%%rnnprof`` cell magic, and IPython's entry points for loading and unloading it."""

import ast
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand

from . import flags
from .cell import ProfiledCell
from .rewriting import Rewriter, plain_source

_HELP = f"""Profile the PyTorch models that this cell runs: FLOPs, padding waste, leaks, time, packed against dense.

The cell runs once, as it would without this line, and no model needs naming. Afterwards the models are
checked for leaks and timed in a child process, and the panel is shown. After an error or an interrupt you get
the profile up to that point.

{flags.manual()}
example:
  %%rnnprof -o run
  for ids, lengths, tags in loader:
      loss_fn(model(ids, lengths), tags).backward()

Then try run.forward.flops, run.leaks(), run.verdict(), run.what_if(lengths, batching="bucketed") or
run.save("run.json"). Outside IPython, use a block: with jupyter_rnnprof.profile() as run.
"""


@magics_class
class ProfileMagics(Magics):
    """Holds the magic, and the three methods that a rewritten cell calls."""

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.rewriter = Rewriter(shell)
        self._shell = shell
        self._values: list[Any] = []

    @no_var_expand
    @cell_magic
    def rnnprof(self, line: str, cell: str) -> Any:
        # A typed cell is rewritten and never comes here. This serves calls of `run_cell_magic`.
        __tracebackhide__ = True
        shell: Any = self._shell
        source = plain_source(shell, line, cell)
        name = shell.compile.cache(source, shell.displayhook.prompt_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, name))
        value = None
        for node in tree.body:
            if isinstance(node, ast.Expr):
                code = shell.compile(ast.Expression(node.value), name, "eval")
            else:
                code = shell.compile(ast.Module([node], []), name, "exec")
            value = eval(code, shell.user_global_ns, shell.user_ns)
        return value

    rnnprof.__doc__ = _HELP

    def watch(self, line: str) -> ProfiledCell:
        self._values.clear()  # An interrupt can come between keep and take.
        return ProfiledCell(self._shell, line)

    def keep(self, value: Any) -> None:
        self._values.append(value)

    def take(self) -> Any:
        return self._values.pop() if self._values else None


def load_ipython_extension(shell: InteractiveShell) -> None:
    """What ``%load_ext jupyter_rnnprof`` calls."""
    unload_ipython_extension(shell)
    magics = ProfileMagics(shell)
    shell.register_magics(magics)
    magics.rewriter.install()


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """What ``%unload_ext`` and ``%reload_ext`` call. It leaves nothing registered."""
    magics = shell.magics_manager.registry.pop(ProfileMagics.__name__, None)
    if magics is not None:
        magics.rewriter.remove()
        shell.magics_manager.magics["cell"].pop("rnnprof", None)
        if magics in shell.configurables:
            shell.configurables.remove(magics)
