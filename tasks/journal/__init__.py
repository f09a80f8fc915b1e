"""The journal of accepted events. No other package names its tables."""
