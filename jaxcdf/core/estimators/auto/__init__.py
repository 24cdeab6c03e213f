"""The default estimator: a location, a scale and a shape, each as smooth as the data allow."""
