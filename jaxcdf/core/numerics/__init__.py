"""Array operations, control flow and compilation. Only this package branches on the backend."""
