"""What the default estimator chose, as lines of the summary."""

import numpy as np
from jax import Array

from jaxcdf.core.grid import WARPS

from .correction import Correction
from .pilot import ATOMS, IDENTITY, POWER, UNADJUSTED, Pilot
from .spline import Spline
from .support import Support
from .surfaces import MultivariatePredictor

# The summary's words for degrees of freedom below these are "constant", "fixed" and "normal".
_CONSTANT_CURVE, _FIXED_SHAPE, _NORMAL_SHAPE = 1.6, 1.5, 3.5


def _describe_curve(pilot: Pilot, model: int, curve: int) -> str:
    fits = pilot.location_scales
    if (degrees := float(fits.degrees_of_freedom[model, curve])) < _CONSTANT_CURVE:
        return "nearly constant"
    text = f"changes with x, by {degrees:.1f} degrees of freedom"
    warp = fits.curves.warp[model, curve] if isinstance(fits.curves, Spline) else 0
    return text if not warp or degrees < 3 else f"{text} on a {WARPS[warp]} scale of x"


def _describe_components(pilot: Pilot) -> dict[str, str]:
    main, power = int(np.argmax(pilot.weights)), float(pilot.links.power[POWER])
    roots = {0.0: "log", 0.25: "the fourth root of", 0.5: "the square root of"}
    base = "the odds of y" if pilot.links.inverse_span[POWER] else "y"
    root = f"{roots.get(round(power, 2), 'a power of')} {base}".replace("log the", "the log")
    names = "y, shifted and scaled", f"{root}, shifted and scaled", "y as it is"
    used = [(name, w) for name, w in zip(names, pilot.weights, strict=True) if w]
    lines = {"model": "; ".join(f"{name} ({w:.0%})" if w < 1 else name for name, w in used)}
    if main != UNADJUSTED:
        lines["location"], lines["spread"] = (_describe_curve(pilot, main, k) for k in (0, 1))
        counts = [f"{count:,.0f}" for count in pilot.cycles.counts[main] if count]
        if counts:
            lines["cycles"] = f"{' and '.join(counts)} across the range of x, added to the location"
    marginal, change = pilot.shapes.degrees_of_freedom[main]
    form = "close to normal" if marginal < _NORMAL_SHAPE else "not normal"
    fixed = f"{form}, and much the same at every x"
    return lines | {"shape": "changes with x" if change > _FIXED_SHAPE else fixed}


def _describe_support(support: Support, change: str) -> dict[str, str]:
    count, unit = int(np.isfinite(support.atoms).sum()), float(support.unit)
    if support.is_discrete:
        return {"y": f"discrete, with {count} values whose probabilities {change}"}
    step = float(support.lattice.step) / unit
    lines = {"y": f"discrete, in steps of {step:g}" if step else "continuous"}
    pairs = zip(("at least", "at most"), np.asarray(support.bounds) / unit, strict=True)
    if limits := [f"{words} {bound + 0:g}" for words, bound in pairs if np.isfinite(bound)]:
        lines["bounds"] = " and ".join(limits)
    if count:
        lines["atoms"] = (
            f"at {count} value{'s' * (count > 1)} of y, with probabilities that {change}"
        )
    return lines


def get_column_gains(pilot: Pilot) -> Array | None:
    """Return those of the model that the trees refine."""
    predictor = pilot.predictor
    if not isinstance(predictor, MultivariatePredictor) or predictor.column_effects is None:
        return None
    model = next(k for k in (IDENTITY, POWER, ATOMS) if predictor.refined_mask[k])
    return predictor.column_effects.score_gains[model]


def _describe_trees(predictor: MultivariatePredictor) -> dict[str, str]:
    rounds = predictor.ensembles.block_count * predictor.ensembles.trees.leaves.shape[2]
    pairs = zip(rounds, ("location", "spread"), strict=True)
    parts = [f"{count} rounds on the {curve}" for count, curve in pairs if count]
    return {"trees": f"{' and '.join(parts)}, beyond the smooth surface"} if parts else {}


def describe_fit(pilot: Pilot, correction: Correction) -> dict[str, str]:
    is_changing = pilot.shapes.degrees_of_freedom[pilot.atom_model, 1] > _FIXED_SHAPE
    lines = _describe_support(
        pilot.support, "change with x" if is_changing else "hardly change with x"
    )
    if not pilot.support.is_discrete:
        lines |= _describe_components(pilot)
    if isinstance(pilot.predictor, MultivariatePredictor):
        lines |= _describe_trees(pilot.predictor)
    if (effect := float(pilot.location_scales.design_effects[IDENTITY, 0])) > 1.1:
        lines["ties in x"] = f"rows that share an x are alike, so {effect:.1f} count as one"
    if degrees := float(correction.stages.degrees_of_freedom.sum()):
        lines["correction"] = f"used, with {degrees:.0f} degrees of freedom along x"
    return lines
