"""The methods of `Fit`, with a base class for each kind."""
