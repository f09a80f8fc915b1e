"""What folds keys again: rebuild, retry, replay, and the checks of `verify`."""
