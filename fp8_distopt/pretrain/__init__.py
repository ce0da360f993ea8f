"""The GPT trainer behind `fp8-distopt train`."""
