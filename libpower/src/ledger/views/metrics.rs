//! What Prometheus is shown.
