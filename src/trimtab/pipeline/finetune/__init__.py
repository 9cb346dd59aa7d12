"""The path of `train`. It shares the main path's records, gate and publishing, and trains in place of compressing."""
