"""The `anyhome` model: a small U-Net, trained on synthetic houses that are mixed from the training houses."""
