"""Ways of asking how sure a model is: judges, trained heads and tags."""
