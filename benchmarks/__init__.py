"""The measurements of docs/explanation/performance.md. Every timed run ends by checking its tables."""
