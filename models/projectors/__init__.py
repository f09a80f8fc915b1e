"""The built-in projectors. Their folds commute: sums, minima, maxima, sets, and "latest" kept with its stamp."""
