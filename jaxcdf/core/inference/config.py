"""The tuned values of tests and contrasts. `benchmarks/inference.py` measures their effects."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class InferenceConfig:
    # A series is resampled in blocks this many times as long as its noise persists.
    lags_per_block: int = 8
    min_blocks: int = 10  # with fewer, no p-value is below 0.004

    max_cosines: int = 32  # along the tested columns together
    rows_per_cosine: int = 4
    # A direction that the null nearly spans is damped, since it holds mostly the null's own error.
    direction_ridge: float = 0.01
    # The other columns are adjusted for by this many components, times the root of the row count.
    components_per_root_row: float = 1.5
    max_components: int = 96
    # In standard deviations, for any score but the location's and for any direction but a line.
    penalty: float = 0.4

    # These two are relative to the value's frequency. A row's weight is bounded by the first.
    min_propensity: float = 0.02
    rare_propensity: float = 0.05
    max_rare_fraction: float = 0.1  # of the rows, above which the overlap gets a warning
    # Each probability has the further variance of this many rows, and the mean that of the second.
    pseudo_rows: tuple[float, float] = (2.0, 0.7)


INFERENCE = InferenceConfig()
