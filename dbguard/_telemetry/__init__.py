"""What the guard tells Prometheus, OpenTelemetry and pybreaker's listeners."""
