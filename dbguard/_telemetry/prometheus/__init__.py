"""The Prometheus adapter, which exports a guard's metrics."""
