"""Trial records, per-query results and weights, in a local directory or on S3."""
