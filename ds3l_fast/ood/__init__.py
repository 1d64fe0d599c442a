"""Out-of-distribution (OOD) detection on embeddings: kNN graphs, label propagation, thresholds and metrics."""
