"""Running everything on one machine: the stack, the demo and the simulated learners."""
