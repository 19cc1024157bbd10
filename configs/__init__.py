"""Settings as frozen dataclasses, with the presets and rubrics that fill them."""
