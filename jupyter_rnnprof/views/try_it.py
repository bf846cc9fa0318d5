"""The Try it button: a trial of one of the verdict's options, from the panel."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..advice.option import Option
from ..advice.trial import Trial
from .document.blocks import Block, Choice, Control, Controls, Explorer, Stack, Text, Update, Values

Trier = Callable[[Option, Callable[[float], None]], Trial]

_BUTTON, _CHOICE, _FOUND = "try_it", "option", "trials"


class TryIt:
    """Answers its own button, and leaves all other controls to ``others``."""

    def __init__(self, options: Sequence[Option], trier: Trier, others: Explorer) -> None:
        self._options, self._trier, self._others = {option.name: option for option in options}, trier, others
        self._found: dict[str, Text] = {}

    def blocks(self) -> list[Block]:
        choices = [Choice(name, option.title) for name, option in self._options.items()]
        what = "Time the cell's own rows before and after this change, in another process. Your model stays as it is."
        controls = [
            Control(_CHOICE, "Option", "select", choices[0].value, choices, saved=()),
            Control(_BUTTON, "Try it", "button", help=what),
        ]
        return [Controls(controls), Text("", id=_FOUND)]

    def update(self, values: Values) -> Update:
        update = self._others.update(values)
        found = [Stack(list(self._found.values()), id=_FOUND)] if self._found else []
        return replace(update, blocks=[*update.blocks, *found])

    def act(self, name: str, values: Values, progress: Callable[[float, str], None]) -> None:
        if name != _BUTTON:
            self._others.act(name, values, progress)
            return
        option = self._options[str(values[_CHOICE])]
        trial = self._trier(option, lambda share: progress(share, "Running…"))
        self._found[option.name] = Text(trial.sentence, "warning" if trial.same_results is False else "note")
