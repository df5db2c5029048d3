"""Recipes: their model, their plan, and the Beam graph built from it."""
