"""The routings' tuned forms. Each `route` computes what its namesake's equations do."""
