"""The small released models that the tests download."""

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
