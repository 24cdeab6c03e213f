"""The tuned values of the calibrated band. docs/method.md has the equations that use them.

The effects are on the joint coverage and the width of 95% bands in `benchmarks/bands.py`, from 20
to 40 samples of each model, and so are rough. A value without one was set by its reason alone.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class CurveConfig:
    # The smoothest spline's window, as a fraction of x. It covers a signal too weak to detect.
    max_window: float
    max_cosines: int
    # The log evidence by which a break must beat every smooth curve. A jump has more positions.
    jump_penalty: float
    kink_penalty: float


@dataclasses.dataclass(frozen=True)
class BandConfig:
    curves: tuple[CurveConfig, CurveConfig] = (
        # The location. With a kink's penalty at 2.5, its coverage at n = 500 is about 0.8.
        CurveConfig(0.13, 160, 4.7, 0.5),
        # The scale's working response is skewed, so its breaks need more evidence.
        CurveConfig(0.3, 20, 6.5, 3.0),
    )
    min_break_gain: float = 2.0  # in log likelihood; at 4, `hinge` covers 0.75 at n = 2,000
    rival_evidence: float = 4.0  # a position stays plausible within this of the best one nearby
    break_radius: float = 0.05  # as a fraction of x, over which an allowance fades
    # The allowance at a node is at most this many standard errors beyond its rows' mean. Without
    # that, the band at the last dose of a dilution series is four times its t interval.
    node_errors: float = 2.0
    covered_deviations: float = 0.6  # of a break's error; at one, `spike` covers 0.87 at n = 500

    # The posterior allows for rougher errors than the fit makes, so a joint critical value is
    # scaled down, and more so at a lower level. Without these, 80% bands cover 0.95 on average.
    joint_factor: float = 0.94
    level_exponent: float = 0.12  # at 0.24 they cover 0.86, but 70% bands of some models only 0.6
    # These two lack the slack of a level's error. At one, the mean covers 0.956 at n = 500, and
    # the slope of `weak_signal` about 0.7.
    mean_factor: float = 1.08
    slope_factor: float = 1.3

    # The smoothed residuals move the band by this fraction, and their square adds to the variance.
    shift_fraction: float = 0.8
    shift_variance: float = 0.1
    misfit_factor: float = 0.35  # without it, `changing_shape` covers 0.5 to 0.7 at n = 2,000
    unresolved_z: float = 1.8  # by which adjacent rows must be alike, for detail to be allowed for
    # Gaps and sparse tails are widened by up to the first over the curve's degrees of freedom plus
    # the second. The more degrees it has, the better its prior is known.
    sparse_inflation: float = 600.0
    sparse_degrees: float = 10.0
    # The scale may be smaller by this power of one plus the location's variance. This and the
    # inflation above raise the coverage of `sparse` at n = 100 from about 0.75 to 0.85.
    scale_excess: float = 2.0
    # The least variances of a Gaussian process, in rows, and its least inverse squared lengths,
    # relative to their prior means. At 0.15, an irrelevant column widens a band by half.
    min_signal: float = 250.0
    min_inverse_length: float = 0.03

    # A row's information on the log scale is shrunk, by this many rows, towards the second value.
    # Without that, the mean's band from 15 rows can be several times as wide.
    scale_information_prior: tuple[float, float] = (20.0, 1.8)
    min_unexplained: float = 0.15  # of a pooled level's variance, beyond the location and scale
    level_length: float = 1.0  # in normal scores, over which the errors of levels are correlated
    # The least margin of a CDF, from the shape's variance and from the location's error. Without
    # them, uniform noise covers about 0.65 at n = 2,000.
    edge_rows: float = 0.3
    edge_mass_factor: float = 0.08
    tail_shape: float = 0.3  # of the generalised Pareto tail that is allowed past the rows


BAND = BandConfig()
