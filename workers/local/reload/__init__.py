"""`projections up --reload`: a local stack that applies each edit to the user's modules."""
