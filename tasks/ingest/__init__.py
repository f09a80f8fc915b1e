"""The append: validation, duplicates, inline folds and the quarantine of rejected messages."""
