"""The measurements of docs/performance.md. Every timed run ends by checking its tables."""
