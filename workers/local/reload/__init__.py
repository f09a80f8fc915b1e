"""`projections up --reload`: a local stack that follows the edits to a team's modules."""
