"""The calibrated band, from the posterior of the default fit. docs/method.md has the equations."""
