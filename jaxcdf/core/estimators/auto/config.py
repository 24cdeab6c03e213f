"""The tuned values of the default estimator. docs/method.md has the equations that use them.

A figure in brackets, such as [1.12, jump], is the factor by which the squared error of seven
centiles rises when the value is neutral or its step is off, and the benchmark model that suffers
most. It is over 16 samples of 500 rows. `benchmarks/estimates.py constants` varies the values.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SupportConfig:
    """These define the kinds of y in docs/estimators.md, and are not tuned for error."""

    # What the user stated. None means that it is inferred.
    bounds: tuple[float, float] | None = None
    discrete: bool | None = None

    max_lattice_atoms: int = 12  # a lattice with more values gains from a location and a scale
    max_atoms: int = 48
    min_atom_fraction: float = 0.04
    min_boundary_atom_fraction: float = 0.005  # at zero or at an end of the range
    min_atom_ratio: int = 4  # an atom's row count, and its mass over that of adjacent values
    max_quartile_steps: int = 500  # a finer lattice is ignored, so that its heaps are spread
    # A lattice is coarse if this fraction of the rows have a value of this conditional mass, which
    # is that of the mode when the standard deviation is six steps.
    material_fraction: float = 0.05
    material_mass: float = 0.07
    # Data crowd against a bound if its distance from the outer 2% of the rows is at most this
    # multiple of the distance from there to the outer 20%. Zero is a likelier bound than 1 or 100.
    rows_per_outer_row: int = 50
    crowding_ratios: tuple[float, float] = (1.5, 0.5)
    upper_bounds: tuple[float, ...] = (1.0, 100.0)  # of y that is never negative


@dataclasses.dataclass(frozen=True)
class WeightConfig:
    rows_per_squared_bin: float = 8.0  # 15 bins at 2,000 rows
    max_bins: int = 64  # with one, the error on a generated truth is up to 115 times as high
    max_random_ratio: float = 2.0  # of a bin's factor to the median one


@dataclasses.dataclass(frozen=True)
class SplineConfig:
    # Prior odds of the default warp: x itself for the location, the most uniform for the scale.
    default_warp_odds: float = 4.0  # [1.12, jump]
    # Prior odds of a constant, which keep noise from looking like a trend.
    constant_odds: float = 7.0  # [1.21, independent]
    # Log odds lost for each window that fits in the range, so that detail needs clear evidence.
    detail_penalty: float = 0.2  # [1.20, wiggly]
    # The location pays that penalty only beyond this many windows, and so finds weak signals.
    free_window_count: float = 14.0  # [1.33, weak_signal]
    # Log odds lost for each peak of the profile of a jump, which noise alone can produce.
    jump_penalty: float = 6.0
    # The same for the profile of the curvature.
    curvature_penalty: float = 2.0  # [2.21, spike] without both penalties
    # The minimum prior variance of a curve, as a fraction of the noise's.
    min_signal: float = 0.05  # [1.11, weak_signal]
    jump_radius: float = 0.06  # a jump's profile is relative to the maximum slope this nearby
    curvature_radius: float = 0.15  # the curvature is averaged over this fraction of the range


@dataclasses.dataclass(frozen=True)
class LocationScaleConfig:
    # The minimum scale in each round. It falls by steps, so that y without noise is not tied to the
    # initial location.
    min_scales: tuple[float, ...] = (1e-2, 5e-4, 3e-5, 1e-5)  # [1.39, threshold] with three
    # The bound on one residual's influence on the location, in standard deviations.
    residual_clip: float = 4.0  # [1.07, lognormal]
    # The ridge, in rows, that keeps the location's score normal until the data show otherwise.
    location_ridge: float = 12.0  # [2.01, threshold] if the score is always normal
    # The same for the scale.
    scale_ridge: float = 30.0  # [1.05, heavy]
    # The bound on the leverage that turns a residual into a leave-one-out residual.
    max_leverage: float = 0.7  # [1.16, sigmoid]
    min_tie_groups: int = 30  # with fewer distinct x, what tied rows share counts as signal
    subsample_rows: int = 2**15  # of a much larger sample, for all but the last round


@dataclasses.dataclass(frozen=True)
class RoundConfig:
    tuning_rows: int
    steps: int  # of Rprop
    step_size: float
    max_inducing_points: int


@dataclasses.dataclass(frozen=True)
class GaussianProcessConfig:
    # Every model has two early rounds, and only the best has the final one. That halves the time.
    early_round: RoundConfig = RoundConfig(256, 2, 0.25, 192)
    final_round: RoundConfig = RoundConfig(512, 6, 0.35, 768)
    initial_steps: int = 14  # more gain under 1% on the concrete data, for a fifth more time
    # A process can nearly interpolate. With a bound of 0.7, 90% intervals from 100 rows and 20
    # columns held 10% in two of 12 samples.
    max_leverage: float = 0.99
    # The log evidence that tuning gains from noise. At zero, the error on three irrelevant columns
    # is 2.6 times as high. The second lowers the loss on 60 rows and 20 such columns by 3%.
    tuning_penalty: float = 1.5
    tuning_penalty_per_column: float = 0.3
    # These two lower the loss on 300 rows with twenty irrelevant columns by 3% to 7%.
    hyperprior_scale: float = 1.7  # of each hyperparameter's logarithm
    determinant_penalty: float = 4.0  # times the columns per tuning row
    # Each round has this many inducing points for each degree of freedom of the previous one.
    inducing_points_per_degree: float = 7.0  # with four, the loss on kin8nm is 4% higher
    min_inducing_points: int = 160
    # An inducing point has only the bins of a row, unless that many rows share its x. That lowers
    # the loss on ten tables by 0.7%, but widens the concrete data's bands by 19% (with 8, by 65%).
    inducing_bins: int = 16
    min_shared_rows: int = 5
    large_sample_rows: int = 2**15
    large_sample_inducing_points: int = 512  # to save time
    max_scale_columns: int = 8  # in the additive scale, whose time is cubic in them
    scale_prior_deviations: tuple[float, ...] = (0.1, 0.4)  # of a term of the log scale
    # The shape's nodes extend at least this many deviations of y from the centre. Finer nodes would
    # fit the noise of a nearly constant location.
    min_index_radius: float = 1.0


@dataclasses.dataclass(frozen=True)
class TreeConfig:
    bin_count: int  # a power of two, up to 128
    depth: int
    learning_rate: float
    smooth_fraction: float  # of the smooth curve, from which they start; zero loses 1% to 2%


@dataclasses.dataclass(frozen=True)
class BoostingConfig:
    """Effects here are on the pinball loss of the tables in docs/estimators.md."""

    # The trees of a large sample would raise the loss on houses by 2%. With 16 bins, that on power
    # is 6% higher.
    trees: TreeConfig = TreeConfig(32, 5, 0.12, 0.5)
    large_sample_trees: TreeConfig = TreeConfig(64, 6, 0.2, 0.7)
    large_sample_rows: int = 4096
    fold_count: int = 5  # eight gain 1%, in proportionally more time
    time_block_count: int = 20  # of a series, dealt to the folds in turn
    ridge: float = 5.0  # in rows, of each leaf; from 1 to 20 the loss changes by under 1%
    block_rounds: int = 8  # between two looks at the held-out loss
    max_blocks: int = 48
    # It stops once this fraction of the blocks has lowered that loss by less than the other one.
    idle_fraction: float = 0.25
    min_improvement: float = 1e-3
    max_columns: int = 8  # offered in a round; with four, the loss on houses is 3% higher
    share_exponent: float = 1.5  # of a column's last gain, in its odds of being offered
    max_split_rows: int = 2**16  # splits from half of the rows raise the loss on power by 8%
    # In mean absolute residuals. At 1.3 the trees follow the median's steps between two modes.
    huber_limit: float = 2.5
    min_z: float = 1.3  # of the held-out gain, below which the trees are unused
    # The rows at which each column is hidden: at least the first, and the second over all columns.
    measured_rows: tuple[int, int] = (96, 3072)

    def for_rows(self, row_count: int) -> "BoostingConfig":
        is_large = row_count > self.large_sample_rows
        return dataclasses.replace(self, trees=self.large_sample_trees) if is_large else self


@dataclasses.dataclass(frozen=True)
class ShapeConfig:
    # Prior standard deviations of the linear, quadratic and first cosine term of log Q'.
    skew_deviations: tuple[float, ...] = (0.01, 0.3)
    kurtosis_deviations: tuple[float, ...] = (0.003, 0.1)
    cosine_deviations: tuple[float, ...] = (0.03, 0.12, 0.5, 2.0)  # [1.10, skewed]
    # For how many units of normal score past the data a growing or a shrinking log Q' continues.
    tail_growth_range: float = 2.0
    tail_decay_range: float = 0.5  # [1.11, heavy_tailed] without both, at the 0.2% tails
    # A dip in the density by more than this factor separates two modes.
    valley_ratio: float = 1.5  # [2.76, bimodal]
    max_valley_stretch: float = 12.0
    valley_bandwidth: float = 2.5  # in classes, of the kernel that corrects the masses there
    # Prior standard deviations of the linear and the first cosine term of the change along x.
    linear_change_deviations: tuple[float, ...] = (0.01, 0.3, 1.5, 8.0)
    cosine_change_deviations: tuple[float, ...] = (0.003, 0.15, 0.5, 1.7, 6.0, 20.0, 80.0)
    # Prior log odds that the shape is the same at every x.
    constant_log_odds: float = 2.5  # [1.05, independent]
    # Log odds lost for each larger entry of `cosine_change_deviations`.
    change_penalty: float = 0.8  # [1.07, modes]


@dataclasses.dataclass(frozen=True)
class MixtureConfig:
    # Box-Cox powers; the first stands for the logarithm.
    powers: tuple[float, ...] = (1e-4, 0.25, 0.5)  # [1.54, engel]
    # The log likelihood charged for each degree of freedom of a component's shape.
    complexity_penalty: float = 1.5  # [1.94, gap]
    # Charged per row to the unadjusted component, whose likelihood also gains from heaping in y.
    unadjusted_penalty: float = 0.02  # [1.08, weak_signal]
    # Charged once to the identity link: where rows are sparse, a power extrapolates better.
    identity_penalty: float = 1.5  # [1.06, engel]
    # The last two only save time. The unadjusted component is skipped if y spreads this many times
    # as wide as the noise, and a component of less weight is dropped.
    max_unadjusted_spread: float = 3.0
    min_weight: float = 0.05


@dataclasses.dataclass(frozen=True)
class OptimismConfig:
    """Held-out residuals are too small where the tuning has seen them, so the scale is inflated.

    Without that, one 90% interval in ten from 30 rows and ten columns holds under 70%.
    """

    per_column: float = 0.5  # added to the log scale over the row count, for each further column
    # Added at this many rows or fewer. It falls with the square of the row count.
    small_sample: tuple[int, float] = (30, 0.2)
    maximum: float = 0.7


@dataclasses.dataclass(frozen=True)
class ImputationConfig:
    """The benchmark models of the estimator have no censored rows, so these are not measured."""

    hazard_deviations: tuple[float, ...] = (0.01, 0.1, 0.3, 1.0)  # of the log ratio's first term
    late_event_fraction: float = 0.15  # the events whose hazard continues past the follow-up
    min_late_hazard: float = 0.5  # per standard deviation, so that every imputed time is finite
    min_lattice_ties: int = 3  # events per distinct time, from which no other time is possible


@dataclasses.dataclass(frozen=True)
class CorrectionConfig:
    """Effects here are on the squared error in F, on 49 generated truths with 30,000 rows."""

    # Without any stage it is 1.42 times as high, and up to 9 times. With one, 1.02 and 1.6.
    stage_count: int = 3
    max_paired_columns: int = 6  # of more, those are paired that predict best on their own
    # Nodes along each of a stage's two coordinates.
    univariate_shape: tuple[int, int] = (128, 1)
    multivariate_shape: tuple[int, int] = (64, 32)
    screening_shape: tuple[int, int] = (16, 16)
    # Standard deviations of the normal kernel, as fractions of a coordinate's range.
    windows: tuple[float, ...] = (10.0, 0.25, 0.12, 0.06, 0.03, 0.015, 0.008, 0.004)
    second_windows: tuple[float, ...] = (10.0, 0.25, 0.08, 0.025)
    screening_windows: tuple[float, ...] = (10.0, 0.12)
    class_widths: tuple[float, ...] = (0.3, 0.7, 1.2, 2.0, 3.5)  # of the kernel in u, in classes
    ridge: float = 3.0  # in rows; it returns to the pilot where there are none
    # The held-out evidence below which a stage is unused, and its rise with the pairs searched.
    min_z: float = 3.0
    z_per_log_pair: float = 0.5


@dataclasses.dataclass(frozen=True)
class AutoConfig:
    support: SupportConfig = SupportConfig()
    weights: WeightConfig = WeightConfig()
    spline: SplineConfig = SplineConfig()
    location_scale: LocationScaleConfig = LocationScaleConfig()
    gaussian_process: GaussianProcessConfig = GaussianProcessConfig()
    boosting: BoostingConfig = BoostingConfig()
    shape: ShapeConfig = ShapeConfig()
    mixture: MixtureConfig = MixtureConfig()
    optimism: OptimismConfig = OptimismConfig()
    imputation: ImputationConfig = ImputationConfig()
    correction: CorrectionConfig = CorrectionConfig()


DEFAULT_CONFIG = AutoConfig()
PREADJUSTED_CONFIG = AutoConfig(mixture=MixtureConfig(max_unadjusted_spread=0.0))
