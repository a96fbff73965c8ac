"""Power disaggregation: estimating the watts of each appliance from the mains, on one task or a suite."""
