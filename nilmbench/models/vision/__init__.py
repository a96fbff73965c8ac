"""Images of the mains, frozen backbones, and the heads that are trained on their features."""
