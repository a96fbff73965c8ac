"""Appliance classification from images of the mains: frozen CNN backbones, trained heads and their ensembles."""
