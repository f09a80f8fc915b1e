"""Each route is a few lines around a function that the command line uses too."""
