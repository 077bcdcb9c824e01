"""`rlhf sanity`: the algorithms against exact answers."""

import io
from itertools import chain, count
from pathlib import Path

import numpy as np

from rlhf import control
from rlhf.config.schema import SanitySettings
from rlhf.errors import UserError
from rlhf.runtime import garbage
from rlhf.runtime.console import Terminal
from rlhf.runtime.process import quiet_libraries, single_threaded
from rlhf.runtime.storage import writing
from rlhf.sanity_checks import classic, language, text_grid

_ROW = "{:<47}{:>15}{:>13}  {}"


def run_checks(settings: SanitySettings) -> None:
    quiet_libraries()
    garbage.resume()
    terminal, grid, seed = Terminal(), control.GridWorld(), settings.seed
    grid_curves: classic.Curves = {}
    cartpole_curves: classic.Curves = {}
    outcomes = chain(
        classic.solvers(),
        classic.advantages(),
        classic.grid_learners(seed, grid_curves),
        language.optima(seed),
        text_grid.checks(seed, full=settings.full),
        classic.cartpole(seed, cartpole_curves) if settings.full else (),
    )
    terminal.say(_ROW.format("Check", "Expected", "Measured", ""))
    missed = []
    with single_threaded():
        for outcome in outcomes:
            terminal.say(
                _ROW.format(outcome.name, outcome.expected, outcome.measured, "ok" if outcome.passed else "MISS")
            )
            missed += [] if outcome.passed else [outcome.name]

    q_values = control.q_value_iteration(grid.mdp, classic.DISCOUNT)
    actions: np.ndarray = control.greedy_policy(q_values)
    terminal.say(f"\nThe grid world's best policy:\n{grid.arrows(actions)}\n")
    if settings.out:
        figures = {"grid_values": control.plot_values(grid, control.greedy_values(q_values), actions)}
        for name, curves in {"grid_learning": grid_curves, "cartpole_learning": cartpole_curves}.items():
            figures |= {name: control.plot_learning_curves(curves)} if curves else {}
        with writing(out := Path(settings.out)):
            out.mkdir(parents=True, exist_ok=True)
            for name, figure in figures.items():
                figure.savefig(picture := io.BytesIO(), format="png")
                terminal.say(f"Plot: {_keep(picture.getvalue(), out / f'{name}.png')}")
    if missed:
        raise UserError(f"{len(missed)} checks missed: {'; '.join(missed)}")
    terminal.say("All checks passed.")


def _keep(content: bytes, path: Path) -> Path:
    """Saves it under a numbered name if another file has this one."""
    places = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    place = next(each for each in places if not each.exists() or (each.is_file() and each.read_bytes() == content))
    if not place.exists():
        place.write_bytes(content)
    return place
