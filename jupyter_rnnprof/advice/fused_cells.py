"""The option to replace Python loops over RNN cells with fused layers."""

from ..predict.observed import Setting
from ..results.cell_fusion import CellFusion
from ..results.change import Change
from ..results.result import Result
from ..support.formatting import ratio
from . import snippets
from .option import Option, name_and_title

_FUSED = Change(fused_cells=True)


def fusing_options(result: Result, now: Setting) -> list[Option]:
    """None or one."""
    fusion = result.cell_fusion
    if fusion is None or (code := snippets.code_for(result, now, _FUSED)) is None:
        return []
    gains = fusion.gains
    option = Option(
        *name_and_title(result, _FUSED),
        gain=gains and gains[1],
        interval=gains and (gains[0], gains[2]),
        basis="unknown" if gains is None else "extrapolated" if fusion.extrapolated else "measured",
        flop_ceiling=1.0,
        cost=" ".join(filter(None, _costs(fusion))),
        code=code,
        harmful=fusion.same_results is False,
        waste=result.forward.waste,
        change=_FUSED,
    )
    return [option]


def _costs(fusion: CellFusion) -> list[str]:
    same = {True: "Outputs and gradients stay the same, to rounding.", False: "The fused layer gave other results."}
    costs = ["The loop has to be rewritten.", "" if fusion.same_results is None else same[fusion.same_results]]
    if fusion.other_work:
        costs.append("The gain takes the loop's other work to be done once, for the whole sequence.")
    if fusion.why_not_timed:
        costs.append(f"It could not be timed, because {fusion.why_not_timed}.")
    elif fusion.gains is None and fusion.loop_gains is not None:
        costs.append(f"The loop alone was measured at {ratio(fusion.loop_gains[1])} as fast.")
    return costs
