"""Multi-appliance state classification with power windows and the OPM (occurrences per million) threshold."""
