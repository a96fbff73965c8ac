"""From a study's config to a finished sweep directory."""
