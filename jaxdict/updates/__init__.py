"""Update rules: each improves a dictionary, given signals coded over it."""
