"""Adapters from estimators, users' code and NILMTK disaggregators to the model protocol."""
