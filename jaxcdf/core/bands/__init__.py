"""Band methods: each puts edges around a pipeline's estimate."""
