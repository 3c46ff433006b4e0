"""FP8 linear layers. ``zeroshard.fp8`` has the public names."""
