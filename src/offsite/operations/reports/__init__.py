"""What `show`, `gpus` and `doctor` say."""
