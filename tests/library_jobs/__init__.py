"""Jobs as each library's users write them. Given no DeepSpeed config, one is its own twin.

A job takes the folder of the pretrained models, a folder of its own and a config, and returns
lists of numbers and state dicts by name. Nothing here mentions zeroshard.
"""
