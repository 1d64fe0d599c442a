"""`ds3l bench` and the GPU check. The one-off measurements are in `studies`, which is not packaged."""
